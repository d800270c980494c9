"""Random dynamic modules, each with its twin: the static program on the live data alone.

Every input has NaN as padding, and all live numbers are small and whole, so that sums are exact in
any order. A twin never has a dynamic dimension, so it owes nothing to the code under test.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region

import hlo_dialect as hlo
from hlo_dialect import ops
from hlo_dialect.builder import Builder, build_reducer, function_of
from hlo_dialect.computations import nested_blocks, update_signature
from hlo_dialect.ops.base import instructions
from hlo_dialect.values.element_types import F32
from hlo_dialect.values.geometry import PadDim, SliceDim, WindowDim
from hlo_dialect.values.shapes import Bounded, Shape, shape_of

MOST_ELEMENTS = 600


class Pair(NamedTuple):
    """One value, or anything else, in the dynamic module and in its twin."""

    dynamic: object
    static: object

    @property
    def dims(self):
        return list(map(Pair, shape_of(self.dynamic).dims, shape_of(self.static).dims))


def fixed(size):
    return Pair(size, size)


def side(thing, which):
    """`thing` with every pair in it replaced by one of its two sides."""
    if isinstance(thing, Pair):
        return thing[which]
    if type(thing) is list:
        return [side(each, which) for each in thing]
    return thing() if callable(thing) else thing


def random_twins(seed, steps=6, only=None):
    """A dynamic module, its arguments, and its twin, which takes none."""
    pick, functions = random.Random(seed), Pair([], [])
    bounds = [pick.randint(1, 6) for _ in range(pick.randint(1, 3))]
    varying = pick.sample(range(len(bounds)), pick.randint(1, len(bounds)))
    dims = [
        Pair(Bounded(n), pick.choice([0, n, *range(n + 1), *range(1, n + 1)]))
        if d in varying
        else fixed(n)
        for d, n in enumerate(bounds)
    ]
    data = padded_data(pick, dims, "f4")
    shapes = [Shape(F32, bounds), *[Shape("s32")] * len(varying)]
    blocks = Pair(Block(arg_types=[shape.type for shape in shapes]), Block())
    writer = _Writer(pick, blocks, functions, only)
    x, *sizes = blocks.dynamic.args
    for d, size in zip(varying, sizes, strict=True):
        x = writer.b.dynamic.set_dimension_size(x, size, dimensions=[d])
    values = writer.chain(Pair(x, writer.b.static.constant(data.static)), steps)
    result = writer.op("tuple", *values)
    modules = [
        ModuleOp([*functions[i], function_of("main", blocks[i], result[i], private=False)])
        for i in range(2)
    ]
    if pick.random() < 0.3:
        _hide_bounds(modules[0])
    return modules[0], [data.dynamic, *(np.int32(dims[d].static) for d in varying)], modules[1]


def padded_data(pick, dims, dtype, low=-3, high=3):
    live = np.random.default_rng(pick.getrandbits(32)).integers(low, high + 1, side(dims, 1))
    padded = np.full(side(dims, 0), np.nan if dtype == "f4" else 1, dtype)
    padded[(*map(slice, live.shape), ...)] = live
    return Pair(padded, live.astype(dtype))


def _hide_bounds(module):
    """Types need not show what is dynamic, but where they decide it."""
    for block in nested_blocks(module)[1:]:
        deciding = ops.ReshapeOp | ops.DynamicReshapeOp
        hidden = [op.result for op in instructions(block) if not isinstance(op, deciding)]
        for value in (*block.args, *hidden):
            if value is not hlo.root(hlo.entry(module)):
                value._type = shape_of(value).at_bounds().type
        update_signature(block)


def _sum_and_one(b, x, y):
    return b.add(b.add(x, y), b.constant(1, F32))


def _reducer(name):
    if name == "counting":  # Associative, but none of the simple reducers.
        return lambda: hlo.build_computation(["f32[]"] * 2, _sum_and_one)
    if name == "second":
        return lambda: hlo.build_computation(["f32[]"] * 2, lambda b, x, y: y)
    return lambda: build_reducer(name, F32)


def _comparator(direction, count=1):
    def compare(b, x, y, *_):
        return b.compare(x, y, direction=direction)

    return lambda: hlo.build_computation(["f32[]"] * 2 * count, compare)


def _argmax():
    def choose(b, x, i, y, j):
        tie = b.and_(b.compare(x, y, direction="EQ"), b.compare(i, j, direction="LT"))
        first = b.or_(b.compare(x, y, direction="GT"), tie)
        return b.tuple(b.select(first, x, y), b.select(first, i, j))

    return hlo.build_computation(["f32[]"] * 4, choose)


class _Writer:
    def __init__(self, pick, blocks, functions, only=None, depth=0):
        self.pick, self.functions, self.only, self.depth = pick, functions, only, depth
        self.b = Pair(*map(Builder.at_end, blocks))

    def op(self, name, *operands, **named):
        """The same op in both modules."""
        return Pair(
            *(
                getattr(self.b[i], name)(
                    *side(list(operands), i), **{k: side(v, i) for k, v in named.items()}
                )
                for i in range(2)
            )
        )

    def chain(self, x, steps):
        values = [x]
        for _ in range(steps):
            x = self.pick.choice(values[-2:])
            kind = self.only or self.pick.choice(KINDS)
            value = getattr(self, f"make_{kind if x.dims else 'broadcast'}")(x, x.dims)
            if value and shape_of(value.dynamic).size <= MOST_ELEMENTS and len(value.dims) <= 4:
                values.append(value)
        return values

    def scalar(self, number, element="f32"):
        return self.op("constant", number, element)

    def size(self, dim):
        """An s32[] of the dynamic module, which no pass can see through."""
        return self.b.dynamic.opt_barrier(self.b.dynamic.constant(dim.static, "s32"))

    def fresh(self, dims, meets=(), dtype="f4", **limits):
        """New data. Its dimensions that meet those of another operand may be given no size."""
        dynamic, static = self.op("constant", padded_data(self.pick, dims, dtype, **limits))
        for d, dim in enumerate(dims):
            if isinstance(dim.dynamic, Bounded) and not (d in meets and self.pick.random() < 0.5):
                dynamic = self.b.dynamic.set_dimension_size(dynamic, self.size(dim), dimensions=[d])
        return Pair(dynamic, static)

    def like(self, x):
        return self.fresh(x.dims, meets=range(4))

    def any_dim(self, most=3):
        bound = self.pick.randint(1, most)
        return self.pick.choice([fixed(bound), Pair(Bounded(bound), self.pick.randint(0, bound))])

    def some(self, dims):
        return sorted(self.pick.sample(range(len(dims)), self.pick.randint(1, len(dims))))

    def small(self, x):
        """Whole numbers in -3..3, and no -0, which sums of products need not keep."""
        limit, zero = (self.op("broadcast", self.scalar(n), x.dims) for n in (4, 0))
        return self.op("add", self.op("remainder", x, limit), zero)

    def taken(self, dim):
        """How many elements a slice may ask for, and how many it then gets. None of no element."""
        count = self.pick.randint(min(1, dim.dynamic), dim.dynamic)
        return None if count == 1 and not dim.static else Pair(count, min(count, dim.static))

    def window(self):
        pick = self.pick.choice
        if self.pick.random() < 0.3:
            return WindowDim()
        edges = pick([0, 0, 1, 2]), pick([0, 1, 2])
        return WindowDim(
            pick([1, 2, 3]), pick([1, 1, 2, 3]), *edges, pick([1, 1, 2]), pick([1, 1, 2])
        )

    def make_elementwise(self, x, dims):
        operands = self.pick.sample([x, self.like(x)], 2)
        if self.pick.random() < 0.3:
            return self.op("select", self.op("compare", *operands, direction="LT"), *operands)
        return self.small(self.op(self.pick.choice(["add", "multiply", "maximum"]), *operands))

    def make_size(self, x, dims):
        size = self.op("get_dimension_size", x, dimensions=self.some(dims)[:1])
        return self.small(
            self.op("add", x, self.op("broadcast", self.op("convert", size, F32), dims))
        )

    def make_broadcast(self, x, dims):
        at = self.pick.randint(0, len(dims))
        mapped = [d + (d >= at) for d in range(len(dims))]
        return self.op("broadcast", x, [*dims[:at], fixed(2), *dims[at:]], mapped)

    def make_transpose(self, x, dims):
        return self.op("transpose", x, dimensions=self.pick.sample(range(len(dims)), len(dims)))

    def make_reverse(self, x, dims):
        return self.op("reverse", x, dimensions=self.some(dims))

    def make_merge(self, x, dims):
        first, last = sorted(self.pick.choices(range(len(dims)), k=2))
        run = dims[first : last + 1]
        bound, size = (math.prod(side(run, i)) for i in range(2))
        is_dynamic = any(isinstance(dim.dynamic, Bounded) for dim in run)
        factor = self.pick.choice([n for n in (1, 2, 3, 4) if bound % n == size % n == 0])
        varying = Pair((Bounded if is_dynamic else int)(bound // factor), size // factor)
        at = self.pick.randrange(2) if factor > 1 else 0
        parts = [*[fixed(factor)] * at, varying, *[fixed(factor)] * (factor > 1 and not at)]
        # Beside other dynamic dimensions, a mark alone need not tell where the elements go.
        is_alone = not any(isinstance(d.dynamic, Bounded) for d in dims[:first] + dims[last + 1 :])
        inferred = None if is_alone or factor == 1 or not is_dynamic else first + at
        result = [*dims[:first], *parts, *dims[last + 1 :]]
        return self.op("reshape", x, result, inferred_dimension=inferred) if bound else None

    def make_dynamic_reshape(self, x, dims):
        order = self.pick.sample(dims, len(dims))
        shape = Shape(F32, side(order, 0))
        dynamic = self.b.dynamic.dynamic_reshape(x.dynamic, *map(self.size, order), shape=shape)
        return Pair(dynamic, self.b.static.reshape(x.static, side(order, 1)))

    def make_concatenate(self, x, dims):
        axis = self.some(dims)[0]
        others = [d for d in range(len(dims)) if d != axis]
        more = [
            self.fresh([*dims[:axis], self.any_dim(), *dims[axis + 1 :]], others) for _ in range(2)
        ]
        parts = self.pick.sample([x, *self.pick.sample([x, *more], 2)], 3)
        return self.op("concatenate", *parts, dimensions=[axis])

    def make_pad(self, x, dims):
        padding = [
            PadDim(*self.pick.choices([-1, 0, 0, 1, 2], k=2), self.pick.choice([0, 0, 1]))
            for _ in dims
        ]
        if all(pad.padded_size(dim.static) >= 0 for pad, dim in zip(padding, dims, strict=True)):
            return self.op("pad", x, self.scalar(2), padding=padding)
        return None

    def make_slice(self, x, dims):
        ranges = []
        for bound, size in dims:
            ends = sorted(self.pick.choices([0, bound, *range(bound + 1)], k=2))
            taken = SliceDim(*ends, self.pick.choice([1, 1, 2, 3]))
            if not taken.size or (taken.size == 1 and taken.start >= size):
                return None
            ranges.append(Pair(taken, SliceDim(*(min(end, size) for end in ends), taken.stride)))
        return self.op("slice", x, slice=ranges)

    def starts(self, dims):
        if self.pick.random() < 0.2:
            return [self.fresh([fixed(len(dims))], dtype="i4", low=-1, high=6)]
        return [self.scalar(self.pick.randint(-1, 6), "s32") for _ in dims]

    def make_dynamic_slice(self, x, dims):
        if all(counts := list(map(self.taken, dims))):
            return self.op("dynamic_slice", x, *self.starts(dims), dynamic_slice_sizes=counts)
        return None

    def span(self, dim):
        """The dimension of an update that fits in `dim`."""
        bound = self.pick.randint(0, dim.dynamic)
        size = self.pick.randint(0, min(bound, dim.static))
        return self.pick.choice([dim, fixed(size), Pair(Bounded(bound), size)])

    def update(self, dims, spans):
        whole = [d for d, dim in enumerate(dims) if dim is spans[d]]
        return self.fresh(spans, whole)

    def make_dynamic_update_slice(self, x, dims):
        update = self.update(dims, list(map(self.span, dims)))
        return self.op("dynamic_update_slice", x, update, *self.starts(dims))

    def indexing(self, dims):
        """The batching, collapsed and indexed dimensions, the batch, and indices for it."""
        batching = [0] if len(dims) > 1 and self.pick.random() < 0.3 else []
        free = [d for d in range(len(dims)) if d not in batching]
        collapsed = [d for d in free if dims[d].static and self.pick.random() < 0.4]
        indexed = self.pick.sample(free, self.pick.randint(1, len(free)))
        batch = [*(dims[d] for d in batching), self.any_dim(4)]
        dtype, low = self.pick.choice([("i4", -1), ("i4", 0), ("u1", 0), ("i8", -1)])
        vector = [fixed(len(indexed))] * (len(indexed) > 1 or self.pick.random() < 0.5)
        indices = self.fresh(
            batch + vector, batching, dtype, low=low, high=self.pick.choice([1, 5])
        )
        return batching, collapsed, indexed, batch, indices

    def make_gather(self, x, dims):
        batching, collapsed, indexed, batch, indices = self.indexing(dims)
        counts = [
            Pair(*(min(1, n) for n in dim)) if d in batching + collapsed else self.taken(dim)
            for d, dim in enumerate(dims)
        ]
        kept = len(dims) - len(batching + collapsed)
        if not all(counts):
            return None
        return self.op(
            "gather",
            x,
            indices,
            offset_dims=sorted(self.pick.sample(range(kept + len(batch)), kept)),
            collapsed_slice_dims=collapsed,
            start_index_map=indexed,
            operand_batching_dims=batching,
            start_indices_batching_dims=batching,
            index_vector_dim=len(batch),
            slice_sizes=counts,
        )

    def make_scatter(self, x, dims):
        batching, collapsed, indexed, batch, indices = self.indexing(dims)
        kept = [dim for d, dim in enumerate(dims) if d not in batching + collapsed]
        spans = list(map(self.span, kept))
        meets = [*range(len(batch)), *(len(batch) + d for d, n in enumerate(kept) if n is spans[d])]
        scattered = self.op(
            "scatter",
            x,
            indices,
            self.fresh(batch + spans, meets),
            update_window_dims=list(range(len(batch), len(batch + spans))),
            inserted_window_dims=collapsed,
            scatter_dims_to_operand_dims=indexed,
            input_batching_dims=batching,
            scatter_indices_batching_dims=batching,
            index_vector_dim=len(batch),
            to_apply=_reducer(self.pick.choice(["add", "minimum", "counting", "second"])),
        )
        return self.small(scattered)

    def reducing(self):
        name = self.pick.choice(["add", "maximum", "minimum", "counting"])
        return self.scalar(self.pick.choice([0, 2, -1])), _reducer(name)

    def make_reduce(self, x, dims):
        init, reducer = self.reducing()
        return self.small(self.op("reduce", x, init, dimensions=self.some(dims), to_apply=reducer))

    def make_argmax(self, x, dims):
        axis = self.some(dims)[0]
        places = self.op("iota", Pair(*(Shape(F32, side(dims, i)) for i in range(2))), axis)
        inits = self.scalar(-np.inf), self.scalar(-1)
        found = self.op("reduce", x, places, *inits, dimensions=[axis], to_apply=_argmax)
        return self.small(self.op("get_tuple_element", found, index=1))

    def make_reduce_window(self, x, dims):
        (init, reducer), window = self.reducing(), [self.window() for _ in dims]
        return self.small(self.op("reduce_window", x, init, window=window, to_apply=reducer))

    def make_select_and_scatter(self, x, dims):
        window = [self.window() for _ in dims]
        counts = [
            Pair(type(dim.dynamic)(each.positions(dim.dynamic)), each.positions(dim.static))
            for dim, each in zip(dims, window, strict=True)
        ]
        init, scatter = self.reducing()
        select = _comparator(self.pick.choice(["GE", "GT", "LE"]))
        source = self.fresh(counts, meets=range(4))
        named = {"window": window, "select": select, "scatter": scatter}
        return self.small(self.op("select_and_scatter", x, source, init, **named))

    def make_sort(self, x, dims):
        operands = self.pick.sample([x, self.like(x)], 2)
        less = _comparator(self.pick.choice(["LT", "GT"]), 2)
        both = self.op(
            "sort", *operands, dimensions=self.some(dims)[:1], is_stable=True, to_apply=less
        )
        return self.op("get_tuple_element", both, index=self.pick.randrange(2))

    def make_top_k(self, x, dims):
        if not (k := self.taken(dims[-1])):
            return None
        both = self.op("topk", x, k=k, largest=self.pick.random() < 0.5)
        either = self.op("get_tuple_element", both, index=self.pick.randrange(2))
        return self.small(self.op("convert", either, F32))

    def make_dot(self, x, dims):
        shared = self.some(dims)
        count, places = self.pick.randrange(len(shared)), list(range(len(shared)))
        other = self.fresh([*(dims[d] for d in shared), self.any_dim()], meets=places)
        (lhs, left), (rhs, right) = self.pick.sample([(x, shared), (other, places)], 2)
        named = {"lhs_batch_dims": left[:count], "lhs_contracting_dims": left[count:]}
        named |= {"rhs_batch_dims": right[:count], "rhs_contracting_dims": right[count:]}
        return self.small(self.op("dot", lhs, rhs, **named))

    def make_convolution(self, x, dims):
        if len(dims) < 2:
            return None
        digits, window = "01"[: len(dims) - 2], [self.window() for _ in dims[2:]]
        letters = "".join(self.pick.sample(f"bf{digits}", len(dims)))
        taps = [fixed(dim.size) for dim in window]
        kernel = self.fresh([dims[letters.index("f")], self.any_dim(), *taps], meets=[0])
        labels = f"{letters}_io{digits}->{letters[::-1]}"
        return self.small(self.op("convolution", x, kernel, window=window, dim_labels=labels))

    def nested(self, operand, body):
        """Blocks that take `operand`, and their results: `body(writer, parameter)`."""
        blocks = Pair(*(Block(arg_types=[each.type]) for each in operand))
        writer = _Writer(self.pick, blocks, self.functions, depth=self.depth + 1)
        return blocks, body(writer, Pair(*(block.args[0] for block in blocks)))

    def regions(self, operand, body):
        blocks, result = self.nested(operand, body)
        for block, value in zip(blocks, result, strict=True):
            block.add_op(ops.ReturnOp(value))
        return Pair(*map(Region, blocks))

    def stirred(self, x):
        """A value with the shape of `x`, which depends on a chain of its own."""
        last = self.chain(x, 2 if self.depth < 3 else 0)[-1]
        everything = list(range(len(last.dims)))
        total = self.op(
            "reduce", last, self.scalar(0), dimensions=everything, to_apply=_reducer("add")
        )
        return self.small(self.op("add", x, self.op("broadcast", total, x.dims)))

    def make_while(self, x, dims):
        """The sum may begin at its bounds, and become dynamic in the first trip."""

        def condition(w, state):
            trip = w.op("get_tuple_element", state, index=0)
            return w.op("compare", trip, w.scalar(2, "s32"), direction="LT")

        def body(w, state):
            trip, total, x = (w.op("get_tuple_element", state, index=i) for i in range(3))
            total = w.small(w.op("add", total, x))
            return w.op("tuple", w.op("add", trip, w.scalar(1, "s32")), total, w.stirred(x))

        state = self.op("tuple", self.scalar(0, "s32"), self.like(x), x)
        named = {"condition": self.regions(state, condition), "body": self.regions(state, body)}
        final = self.op("while_", state, **named)
        final.dynamic.owner.set_shape(shape_of(hlo.root(named["body"].dynamic.block)))
        return self.op("get_tuple_element", final, index=1)

    def make_conditional(self, x, dims):
        operands = [x, self.fresh(dims)]
        branches = [self.regions(each, _Writer.stirred) for each in operands]
        return self.op(
            "conditional",
            self.scalar(self.pick.random() < 0.5, "pred"),
            *operands,
            branches=branches,
        )

    def make_fusion(self, x, dims):
        calls = self.regions(x, lambda w, x: w.chain(x, 2 if w.depth < 3 else 0)[-1])
        return self.op("fusion", x, kind="kLoop", calls=calls)

    def make_call(self, x, dims):
        blocks, result = self.nested(x, lambda w, x: w.chain(x, 2 if w.depth < 3 else 0)[-1])
        name = f"callee{len(self.functions.static)}"
        callees = Pair(
            *(function_of(name, *pair, private=True) for pair in zip(blocks, result, strict=True))
        )
        for known, callee in zip(self.functions, callees, strict=True):
            known.append(callee)
        self.op("call", callees, self.fresh(dims))
        return self.op("call", callees, x)


KINDS = [name.removeprefix("make_") for name in dir(_Writer) if name.startswith("make_")]
