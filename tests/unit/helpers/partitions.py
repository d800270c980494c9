"""Giving a module seeded shardings, and checking its partition against the whole."""

import random

import numpy as np
from support import assert_same

import hlo_dialect as hlo
from hlo_dialect.computations import entry, root, set_attribute
from hlo_dialect.interpreters.arguments import leaves, packed
from hlo_dialect.interpreters.random_inputs import random_arguments
from hlo_dialect.ops import HloOp
from hlo_dialect.passes.spmd.collectives import collectives_of
from hlo_dialect.passes.spmd.tiles.axes import primes_of
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.values.sharding import Sharding
from hlo_dialect.xdsl_private import nested_ops

BOTH_PASSES = "sharding-propagation,spmd-partitioning"


def random_sharding(pick, shape, count):
    if shape.is_tuple:
        return Sharding.tuple_of(*(random_sharding(pick, x, count) for x in shape.leaves()))
    counts = [1] * (shape.rank + 1)
    for prime in primes_of(count):
        is_cut = shape.rank and pick.random() < 0.85
        counts[pick.randrange(shape.rank) if is_cut else -1] *= prime
    if counts[-1] == count:
        return Sharding.replicated()
    devices = pick.sample(range(count), count) if pick.random() < 0.25 else range(count)
    return Sharding.tiled(np.reshape(devices, counts), ("replicated",))


def with_random_shardings(module, seed, counts=(2, 3, 4, 4, 6, 8)):
    """A copy with shardings on its parameters, its root, and some instructions anywhere."""
    pick = random.Random(seed)
    count, share = pick.choice(counts), pick.choice([0, 0.15, 0.5])
    heading, rest = hlo.to_hlo_text(module).split("\n", 1)
    module = hlo.parse(f"{heading}, num_partitions={count}\n{rest}")
    inner = [op.result for op in nested_ops(module) if isinstance(op, HloOp)]
    chosen = [value for value in inner if pick.random() < share and shape_of(value).leaves()]
    for value in (*entry(module).args, root(entry(module)), *chosen):
        set_attribute(value, "sharding", random_sharding(pick, shape_of(value), count))
    return module


def _tiles(sharding, dims, count):
    """Each device with the part of the array that it has."""
    sharding = sharding.without_mesh()
    if not sharding.grid:
        return [(device, ()) for device in range(count) if sharding.device in (None, device)]
    sizes = [-(-size // parts) for size, parts in zip(dims, sharding.tile_counts, strict=True)]
    return [
        (device, tuple(slice(n * size, (n + 1) * size) for n, size in zip(at, sizes, strict=False)))
        for at, device in np.ndenumerate(sharding.grid.to_array())
    ]


def _leaf_shardings(value):
    sharding = hlo.get_attribute(value, "sharding")
    return sharding.elements or [sharding] * len(shape_of(value).leaves())


def _cut(parameter, argument, count):
    """What lies past the end is NaN or -1, so that it shows if it is used."""
    stacks, shape = [], shape_of(parameter)
    for array, tile, sharding in zip(
        leaves(argument), shape.leaves(), _leaf_shardings(parameter), strict=True
    ):
        junk = np.array(np.nan if tile.element.is_inexact else -1).astype(array.dtype)
        stacks.append(np.full((count, *tile.dims), junk))
        for device, part in _tiles(sharding, array.shape, count):
            stacks[-1][(device, *map(slice, array[part].shape))] = array[part]
    return packed(shape, iter(stacks))


def partitioned(module, pipeline=BOTH_PASSES):
    """By way of its text, as that is what XLA gets."""
    copy = hlo.parse(hlo.to_hlo_text(module))
    hlo.run_passes(copy, pipeline)
    copy.verify()
    return hlo.parse(hlo.to_hlo_text(copy))


def checked_partition(module, arguments=None, expected=None, *, pipeline=BOTH_PASSES, tolerance=0):
    """The partitioned module. Every device's tile of every result is checked."""
    arguments = random_arguments(module) if arguments is None else arguments
    expected = hlo.evaluate(module, *arguments) if expected is None else expected
    found = partitioned(module, pipeline)
    count, block = int(found.attributes["hlo.num_partitions"].spelling), entry(found)
    stacked = [_cut(*each, count) for each in zip(block.args, arguments, strict=True)]
    results = leaves(hlo.evaluate(found, *stacked, devices=count))
    shardings = _leaf_shardings(root(block))
    for stack, whole, sharding in zip(results, leaves(expected), shardings, strict=True):
        for device, part in _tiles(sharding, np.shape(whole), count):
            wanted = np.asarray(np.asarray(whole)[part])
            assert_same(stack[(device, *map(slice, wanted.shape), ...)], wanted, tolerance)
    return found


def traffic(module):
    """For each opcode, the bytes that a device receives by it."""
    totals = {}
    for each in collectives_of(module):
        totals[each.op.opcode] = totals.get(each.op.opcode, 0) + each.total_bytes
    return totals
