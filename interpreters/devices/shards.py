"""Which part of a value each device holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block

from hlo_dialect.analysis.devices import Spread
from hlo_dialect.computations import get_attribute
from hlo_dialect.errors import HloError, require
from hlo_dialect.interpreters.arguments import (
    checked_arguments,
    checked_value,
    describe_parameter,
    describe_value,
    leaves,
    packed,
)
from hlo_dialect.interpreters.random_inputs import random_value
from hlo_dialect.rounding import ceil_div
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.shapes import Shape, shape_of
from hlo_dialect.values.sharding import Sharding


def _tiles(sharding: Sharding, dims: Sequence[int]) -> dict[int, tuple[slice, ...]]:
    """Which tile of an array each device holds. The last tiles may reach beyond its end."""
    assert sharding.grid is not None
    sizes = [ceil_div(dim, count) for dim, count in zip(dims, sharding.tile_counts, strict=True)]
    return {
        int(device): tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, sizes, strict=False))
        for index, device in np.ndenumerate(sharding.grid.to_array())
    }


def cut(array: Array, sharding: Sharding | None, partitions: int) -> list[Array]:
    """The piece of `array` for each partition, padded with zeros where tiles are uneven."""
    if not (sharding and sharding.grid and array.ndim == len(sharding.tile_counts)):
        return [array] * partitions
    tiles = _tiles(sharding, array.shape)
    require(
        sorted(tiles) == list(range(partitions)),
        "the sharding {} does not cover {} partitions",
        sharding,
        partitions,
    )
    missing = [-dim % count for dim, count in zip(array.shape, sharding.tile_counts, strict=True)]
    padded = np.pad(array, [(0, n) for n in missing]) if any(missing) else array
    return [np.asarray(padded[tiles[device]]) for device in range(partitions)]


def assembled(pieces: Sequence[Array], sharding: Sharding | None, dims: Sequence[int]) -> Array:
    """The inverse of `cut`."""
    if not (sharding and sharding.grid):
        return pieces[(sharding and sharding.device) or 0]
    whole = np.empty(dims, pieces[0].dtype)
    for device, tile in _tiles(sharding, dims).items():
        whole[tile] = pieces[device][tuple(map(slice, whole[tile].shape))]
    return whole


def _leaf_shardings(parameter: Any, spread: Spread) -> list[Sharding | None]:
    """In a partitioned module, a parameter keeps the sharding of the whole that it is part of."""
    count = len(shape_of(parameter).leaves())
    sharding = get_attribute(parameter, "sharding")
    if sharding is None or spread.partitioner or spread.replicas > 1:
        return [None] * count
    sharding = sharding.without_mesh()
    return list(sharding.elements[:count]) or [sharding] * count


def _whole_shape(piece: Shape, sharding: Sharding) -> Shape:
    if not sharding.grid:
        return piece
    return piece.with_dims(d * n for d, n in zip(piece.dims, sharding.tile_counts, strict=False))


def arguments_by_copy(block: Block, arguments: Sequence[Any], spread: Spread) -> list[list[Array]]:
    """For each leaf of the parameters, its value in each copy of the module.

    Where there are several copies, a leaf may be given once for all, with a leading dimension
    that has one for each, or as the whole that the parameter's sharding cuts up.
    """
    if spread.copies == 1 or len(arguments) != len(block.args):
        return [[leaf] for leaf in leaves(checked_arguments(block, arguments))]
    by_copy = []
    for parameter, argument in zip(block.args, arguments, strict=True):
        what, shapes = describe_parameter(block, parameter.index), shape_of(parameter).leaves()
        if len(given := leaves(argument)) != len(shapes):
            raise HloError(f"{what} must be {shape_of(parameter)}, not {describe_value(argument)}")
        for leaf, shape, sharding in zip(
            given, shapes, _leaf_shardings(parameter, spread), strict=True
        ):
            pieces = _pieces(leaf, shape, sharding, spread.copies, what)
            by_copy.append([leaves(checked_value(each, shape, what))[0] for each in pieces])
    return by_copy


def _pieces(leaf: Any, shape: Shape, sharding: Sharding | None, copies: int, what: str) -> Any:
    stacked = shape.with_dims((copies, *shape.dims))
    if not shape.is_array or np.shape(leaf) == shape.dims:
        return [leaf] * copies
    if np.shape(leaf) == stacked.dims:
        return leaf
    if sharding and (pieces := cut(np.asarray(leaf), sharding, copies))[0].shape == shape.dims:
        return pieces
    forms = f"{shape} for all devices or {stacked} for each"
    if sharding and sharding.grid:
        forms += f", or the whole {_whole_shape(shape, sharding)}"
    raise HloError(f"{what} must be {forms}, not {describe_value(np.asarray(leaf))}")


def random_arguments_by_copy(block: Block, spread: Spread, seed: int) -> list[Any]:
    """Different on each device, but where a sharding says that devices hold the same."""
    generator = np.random.default_rng(seed)

    def random_leaf(shape: Shape, sharding: Sharding | None) -> Any:
        if sharding and sharding.kind in ("tiled", "replicated"):
            return random_value(_whole_shape(shape, sharding), generator)
        stacked = shape.with_dims((spread.copies, *shape.dims))
        return random_value(stacked if shape.is_array else shape, generator)

    return [
        packed(shape_of(p), map(random_leaf, shape_of(p).leaves(), _leaf_shardings(p, spread)))
        for p in block.args
    ]
