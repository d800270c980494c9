"""Random modules that are dense in what the simplifier's rules look for.

Each uses a few related kinds of op, in short chains, on a few operands and telling constants. As in
`random_modules`, sums see only small whole numbers, so every result is exact in any order.
"""

import math
import random

import numpy as np
from random_modules import BINARY, _family, _Writer, special_array

import hlo_dialect as hlo
from hlo_dialect.builder import build_reducer
from hlo_dialect.interpreters.random_inputs import special_arguments
from hlo_dialect.ops.base import defining_op
from hlo_dialect.values.element_types import PRED, S32, element_type
from hlo_dialect.values.geometry import WindowDim
from hlo_dialect.values.shapes import Shape, shape_of

CHAINS = 5
FLOAT_CONSTANTS = (0, 0, 0, 0, -0.0, 1, 1, -1, 2, 4, 0.5, 3, 1.5, np.inf, -np.inf, np.nan, 1 << 15)
SIZES = (1, 1, 2, 2, 3, 4, 6)
FLOATS = ["f32", "f32", "f64", "bf16", "f16"]
INTEGERS = ["s32", "s32", "s8", "u8", "u32", "s64", "u64"]
RARE = ["s4", "u4", "f8e4m3fn", "f8e5m2", "pred"]
# Each theme is its element types, and its makers.
THEMES = {
    "floats": (
        FLOATS,
        "neutral neutral neutral arithmetic arithmetic again unary sign power scaling mask",
    ),
    "integers": (INTEGERS, "arithmetic arithmetic binary again again unary sign power mask small"),
    "logic": (["pred", "pred", "s8", "u32"], "logic logic again compare select bounds"),
    "choices": (
        FLOATS + INTEGERS,
        "extremum extremum again clamp compare select select_again sign small bounds",
    ),
    "types": (
        FLOATS + INTEGERS + RARE,
        "convert convert bits concatenate iota copy mixed precision",
    ),
    "views": (
        ["f32", "s32"],
        "reshape reshape transpose transpose broadcast reverse iota arithmetic shuffle",
    ),
    "parts": (["f32", "s8"], "slice slice part pad concatenate pieces reverse broadcast uniform"),
    "indices": (
        ["f32", "s32"],
        "dynamic_slice dynamic_update_slice same_window gather scatter pad broadcast uniform table",
    ),
    "sums": (
        ["f32", "s32", "s8"],
        "sum sum sum windows windows part pad broadcast reshape transpose concatenate sign argmax",
    ),
    "products": (["f32", "s32"], "product product transpose sum shuffled_product"),
    "flow": (["f32", "s32"], "conditional branches while arithmetic empty"),
}


def random_pattern(seed, theme=None):
    """A module, and several sets of arguments for it."""
    pick = random.Random(seed)
    theme = theme or pick.choice(sorted(THEMES))
    elements, makers = THEMES[theme]
    shape = Shape(pick.choice(elements), pick.choices(SIZES, k=pick.choice([0, 1, 2, 2, 3, 3])))
    shapes = [shape, shape, shape.with_element(PRED), Shape(shape.element), Shape(S32)]

    def chain(b, parameters):
        writer = _PatternWriter(b, pick, parameters[::-1], SIZES, 2000, depth=0)
        writer.is_whole = theme in ("sums", "products")
        x = writer.whole(parameters[0]) if writer.is_whole else parameters[0]
        for _ in range(pick.randint(1, 6)):
            value = getattr(writer, f"make_{pick.choice(makers.split())}")(x, shape_of(x))
            if value is not None and 0 < shape_of(value).size <= 2000:
                yield from [x] * (pick.random() < 0.3)
                writer.values.append(x := value)
        yield x

    def body(b, *parameters):
        return b.tuple(*(x for _ in range(CHAINS) for x in chain(b, parameters)))

    module = hlo.build_module(theme, shapes, body)
    dense = [special_arguments(module, seed, kind) for kind in range(3)]
    return module, [[special_array(pick, each) for each in shapes], *dense]


class _PatternWriter(_Writer):
    is_whole = False

    def shaped(self, shape):
        """Mostly a telling constant, or a value that is in use already."""
        pick, element = self.pick, shape.element
        same = [x for x in self.values if shape_of(x) == shape]
        if self.is_whole:
            return self.b.constant(np.asarray(self.small_array(shape)).astype(element.dtype))
        if same and pick.random() < 0.5:
            return pick.choice(same)
        if pick.random() < 0.25:
            return super().shaped(shape)
        if element.is_float:
            numbers = FLOAT_CONSTANTS
        else:
            low, high = element.integer_range
            numbers = [n for n in (0, 0, 1, 1, -1, 2, 3, 4, 8, 6, low, high) if low <= n <= high]
        with np.errstate(all="ignore"):
            return self.b.full(shape, pick.choice(numbers))

    def small_array(self, shape):
        return np.random.default_rng(self.pick.getrandbits(32)).integers(-1, 2, shape.dims)

    def either_way(self, opcode, x, y):
        return getattr(self.b, opcode)(*self.pick.sample([x, y], 2))

    def binary_of(self, opcodes, x, shape):
        fitting = [each for each in opcodes.split() if each in BINARY[_family(shape.element)]]
        return (
            self.either_way(self.pick.choice(fitting), x, self.shaped(shape)) if fitting else None
        )

    def make_arithmetic(self, x, shape):
        return self.binary_of("add add subtract multiply multiply divide remainder", x, shape)

    def make_neutral(self, x, shape):
        """An op that nearly leaves `x` as it is, or nearly ignores it."""
        opcode = self.pick.choice(["add", "add", "subtract", "multiply", "multiply", "divide"])
        return self.either_way(opcode, x, self.b.full(shape, self.pick.choice([0, 0, -0.0, 1, -1])))

    def make_logic(self, x, shape):
        if self.pick.random() < 0.3:
            return self.b.not_(x)
        return self.binary_of("and_ or_ xor shift_left", x, shape)

    def make_extremum(self, x, shape):
        return self.binary_of("maximum minimum", x, shape)

    def make_again(self, x, shape):
        """An op that shares an operand with the last one, and is often of the same kind."""
        op = defining_op(x)
        fitting = [each for each in op.args if shape_of(each) == shape] if op else []
        if not fitting:
            return None
        opcodes = BINARY[_family(shape.element)]
        same = [each for each in opcodes if each.rstrip("_") == op.opcode]
        opcode = self.pick.choice(same if same and self.pick.random() < 0.5 else opcodes[:7])
        other = self.pick.choice([*fitting, self.shaped(shape)])
        if opcode == "add" and op.opcode == "multiply":
            other = self.b.multiply(other, self.shaped(shape))
        return self.either_way(opcode, x, other)

    def make_sign(self, x, shape):
        if shape.element is PRED:
            return None
        unary = getattr(self.b, self.pick.choice(["negate", "abs"]))
        if self.is_whole or self.pick.random() < 0.6:
            return unary(x)
        return self.either_way(
            "multiply", unary(x), unary(self.pick.choice([x, self.shaped(shape)]))
        )

    def make_power(self, x, shape):
        """Only powers that every engine rounds correctly."""
        if shape.element.bits < 64 or shape.element.is_integer:
            return self.b.power(x, self.b.full(shape, self.pick.choice([0, 1, 2])))

    def make_scaling(self, x, shape):
        for _ in range(2):
            x = self.b.multiply(x, self.b.full(shape, self.pick.choice([2, -4, 3, 1.5, 0.5, 256])))
        return x

    def make_mask(self, x, shape):
        mask = self.b.convert(self.shaped(shape.with_element(PRED)), shape.element)
        if self.pick.random() < 0.5:
            return self.b.multiply(x, mask)
        return self.b.divide(mask, self.make_uniform(x, shape))

    def make_small(self, x, shape):
        """An integer whose range is known."""
        if not shape.element.is_integer:
            return None
        if shape.rank and self.pick.random() < 0.5:
            return self.make_iota(x, shape)
        opcode = self.pick.choice(["and_", "remainder", "shift_right_logical", "divide"])
        return getattr(self.b, opcode)(x, self.b.full(shape, self.pick.choice([3, 5, 7])))

    def make_compare(self, x, shape):
        op = defining_op(x)
        others = [each for each in op.args if shape_of(each) == shape] if op else []
        operands = self.pick.sample([x, self.pick.choice([*others, self.shaped(shape)])], 2)
        direction = self.pick.choice(["EQ", "NE", "LT", "LE", "GT", "GE"])
        return self.b.compare(*operands, direction=direction)

    def make_bounds(self, x, shape):
        direction = self.pick.choice(["LT", "LE", "GT", "GE", "EQ"])
        tests = [self.b.compare(x, self.shaped(shape), direction=direction) for _ in range(2)]
        return self.either_way(self.pick.choice(["and_", "or_"]), *tests)

    def make_select(self, x, shape):
        test = self.make_compare(x, shape)
        choices = list(defining_op(test).args)
        if self.pick.random() < 0.5:
            test, choices = self.shaped(shape_of(test)), [x, self.shaped(shape)]
        if self.pick.random() < 0.3:
            test, choices[0] = self.b.not_(test), self.shaped(shape)
        return self.b.select(test, *self.pick.sample(choices, 2))

    def make_select_again(self, x, shape):
        test = self.shaped(shape.with_element(PRED))
        for _ in range(2):
            x = self.b.select(test, *self.pick.sample([x, self.shaped(shape)], 2))
        return x

    def make_clamp(self, x, shape):
        low, high = self.shaped(shape), self.shaped(shape)
        x = self.b.clamp(low, x, high)
        return self.b.clamp(low, x, high) if self.pick.random() < 0.2 else x

    def make_convert(self, x, shape):
        return self.b.convert(x, element_type(self.pick.choice(FLOATS + INTEGERS + RARE)))

    def make_bits(self, x, shape):
        """Of integers alone, since engines may differ in the bits of a NaN."""
        if shape.element.is_integer and shape.element.bits >= 8:
            for name in self.pick.choices(["s32", "u32", "u8", "s8", "s64"], k=2):
                element, old = element_type(name), shape_of(x)
                if element.bits <= old.element.bits or old.dims[-1:] == (
                    element.bits // old.element.bits,
                ):
                    x = defining_op(
                        self.b.bitcast_convert(x, shape=old.with_element(element))
                    ).result
                    x.op.set_shape(x.op.inferred_shape(x.op.shape))
            return x

    def make_mixed(self, x, shape):
        """An op that converts on the quiet, as XLA allows."""
        if shape.element.name in FLOATS:
            result = shape.with_element(self.pick.choice(FLOATS))
            if self.pick.random() < 0.5:
                return self.b.multiply(x, self.b.full(shape, 1), shape=result)
            return self.b.make(hlo.ops.ReshapeOp, x, shape=result)

    def make_precision(self, x, shape):
        if shape.element.name in FLOATS:
            exponent, mantissa = self.pick.choice([(8, 7), (5, 10), (8, 23), (11, 52)])
            return self.b.reduce_precision(x, exponent_bits=exponent, mantissa_bits=mantissa)

    def make_copy(self, x, shape):
        order = tuple(self.pick.sample(range(shape.rank), shape.rank))
        is_row_major = hlo.Layout(order) == hlo.Layout.row_major(shape.rank)
        x = self.b.copy(x, layout=None if is_row_major else (hlo.Layout(order),))
        if self.pick.random() < 0.5:
            return self.b.bitcast(
                x, shape=shape.with_dims(self.pick.sample(shape.dims, shape.rank))
            )
        return x

    def make_iota(self, x, shape):
        if shape.rank and shape.element is not PRED:
            return self.b.iota(shape, self.pick.randrange(shape.rank))

    def make_uniform(self, x, shape):
        return self.b.broadcast(self.shaped(shape.with_dims(())), shape.dims)

    def make_broadcast(self, x, shape):
        if shape.rank > 3:
            return None
        count = shape.rank + self.pick.choice([0, 1, 1, 2])
        dimensions = self.pick.sample(range(count), shape.rank)
        dimensions = sorted(dimensions) if self.pick.random() < 0.8 else dimensions
        sizes = dict(zip(dimensions, shape.dims, strict=True))
        dims = [sizes.get(d, self.pick.choice(SIZES)) for d in range(count)]
        return self.b.broadcast(x, dims, dimensions)

    def make_shuffle(self, x, shape):
        moved = self.make_transpose(x, shape)
        dims = self.pick.choice([shape.dims, shape.dims[::-1], (*shape_of(moved).dims, 1)])
        return self.make_transpose(self.b.reshape(moved, dims), shape.with_dims(dims))

    def ranges(self, dims):
        starts = [self.pick.choice([0, size - 1, self.pick.randrange(size)]) for size in dims]
        return [
            (
                start,
                self.pick.choice([size, self.pick.randint(start + 1, size)]),
                self.pick.choice([1, 1, 2, 3]),
            )
            for start, size in zip(starts, dims, strict=True)
        ]

    def make_part(self, x, shape):
        return self.b.slice(x, slice=self.ranges(shape.dims))

    def make_pieces(self, x, shape):
        """Slices of one array, joined again."""
        if not shape.rank:
            return None
        axis, ranges = self.pick.randrange(shape.rank), self.ranges(shape.dims)
        cuts = sorted(self.pick.choices(range(shape.dims[axis] + 1), k=4))
        stride = self.pick.choice([1, 1, 2])
        pieces = [
            self.b.slice(x, slice=[*ranges[:axis], (*cuts[n : n + 2], stride), *ranges[axis + 1 :]])
            for n in self.pick.choice([(0, 1, 2), (0, 1, 2), (1, 2, 0), (0, 0)])
        ]
        return self.b.concatenate(*pieces, dimensions=[axis])

    def make_concatenate(self, x, shape):
        if shape.rank:
            parts = [x, *(self.shaped(shape) for _ in range(self.pick.randint(0, 2)))]
            self.pick.shuffle(parts)
            return self.b.concatenate(*parts, dimensions=[self.pick.randrange(shape.rank)])

    def make_pad(self, x, shape):
        def edge(size):
            return self.pick.choice([0, 0, 0, 1, 2, -(size > 2)])

        padding = [(edge(size), edge(size), self.pick.choice([0, 0, 0, 1])) for size in shape.dims]
        earlier = defining_op(x)
        if (
            earlier
            and earlier.opcode in ("pad", "broadcast")
            and not shape_of(earlier.args[-1]).rank
        ):
            fill = earlier.args[-1]
        else:
            fill = (
                self.b.constant(0, shape.element)
                if self.is_whole
                else self.shaped(shape.with_dims(()))
            )
        return self.b.pad(x, fill, padding=padding) if shape.rank else None

    def make_same_window(self, x, shape):
        b, starts, sizes = self.b, self.starts(shape), self.part(shape)
        for _ in range(self.pick.randint(1, 2)):
            own = self.pick.random() < 0.3
            update = (
                b.dynamic_slice(x, *starts, dynamic_slice_sizes=sizes)
                if own
                else self.shaped(shape.with_dims(sizes))
            )
            before, x = x, b.dynamic_update_slice(x, update, *starts)
        if self.pick.random() < 0.5:
            return b.select(
                self.shaped(shape.with_element(PRED)), *self.pick.sample([x, before], 2)
            )
        return (
            b.dynamic_slice(x, *starts, dynamic_slice_sizes=sizes)
            if self.pick.random() < 0.5
            else x
        )

    def make_table(self, x, shape):
        element = element_type(self.pick.choice(INTEGERS))
        steps = np.arange(self.pick.choice([2, 5, 9, 300])) * self.pick.choice([1, 1, 25, -3])
        table = self.b.constant((steps + self.pick.choice([0, 0, 7])).astype(element.dtype))
        index = self.b.convert(self.values[0], element_type(self.pick.choice(INTEGERS)))
        return self.b.convert(
            self.b.dynamic_slice(table, index, dynamic_slice_sizes=[1]), shape.element
        )

    def reduction(self, x):
        element = shape_of(x).element
        opcode = self.pick.choice(["add", "add", "add", "maximum", "minimum"])
        init = self.pick.choice([0, 0, 0, 1])
        return x, self.b.constant(init, element), build_reducer(opcode, element)

    make_sum = _Writer.make_reduce

    def make_windows(self, x, shape):
        (x, init, to_apply), pick = self.reduction(x), self.pick
        kinds = [
            [
                WindowDim(),
                WindowDim(size),
                WindowDim(size, low=size - 1),
                WindowDim(size + 1, high=1),
            ]
            for size in shape.dims
        ]
        window = pick.choice(
            [
                self.window(shape.dims),
                [dim._replace(size=1) for dim in self.window(shape.dims)],
                [pick.choice(each) for each in kinds],
            ]
        )
        return self.b.reduce_window(x, init, window=window, to_apply=to_apply)

    def product(self, x, other, batch, contracting):
        """`other` has the batch dimensions, then the contracting ones, then its own."""
        count = len(batch)
        numbers = [(batch, contracting), (range(count), range(count, count + len(contracting)))]
        (lhs, (lb, lc)), (rhs, (rb, rc)) = self.pick.sample(
            list(zip((x, other), numbers, strict=True)), 2
        )
        return self.b.dot(
            lhs,
            rhs,
            lhs_batch_dims=lb,
            lhs_contracting_dims=lc,
            rhs_batch_dims=rb,
            rhs_contracting_dims=rc,
        )

    def make_product(self, x, shape):
        order = self.pick.sample(range(shape.rank), shape.rank)
        count = self.pick.randint(0, min(shape.rank, 2))
        batch, contracting = order[:count], order[count : count + self.pick.choice([0, 1, 1, 2])]
        dims = [shape.dims[d] for d in batch + contracting] + [self.pick.choice(SIZES)]
        if shape.rank < 5 and math.prod(dims) < 500:
            return self.product(x, self.shaped(shape.with_dims(dims)), batch, contracting)

    def make_shuffled_product(self, x, shape):
        if shape.rank > 1:
            moved = self.make_transpose(x, shape)
            dims, axis = shape_of(moved).dims, self.pick.randrange(shape.rank - 1)
            depth = dims[axis] * dims[axis + 1]
            merged = self.b.reshape(moved, (*dims[:axis], depth, *dims[axis + 2 :]))
            return self.product(merged, self.shaped(shape.with_dims([depth, 2])), [], [axis])

    def make_branches(self, x, shape):
        """A conditional on tuples, of which not all is read."""
        b, pick = self.b, self.pick
        packed = b.tuple(x, self.shaped(shape), self.shaped(shape))

        def branch(inside, parameter):
            read = [inside.get_tuple_element(parameter, index=n) for n in pick.sample(range(3), 2)]
            first, second = self.nested(inside, read, [shape] * 2)
            return inside.tuple(first, pick.choice([first, second]), read[0])

        selector = self.shaped(Shape(PRED))
        selector = b.convert(selector, S32) if pick.random() < 0.4 else selector
        branches = [hlo.build_computation([shape_of(packed)], branch) for _ in range(2)]
        chosen = b.conditional(selector, packed, packed, branches=branches)
        return b.maximum(*(b.get_tuple_element(chosen, index=pick.randrange(3)) for _ in range(2)))

    def make_empty(self, x, shape):
        if not shape.rank:
            return None
        b, zero = self.b, self.b.constant(0, shape.element)
        empty = b.negate(b.slice(x, slice=[(0, 0), *((0, size) for size in shape.dims[1:])]))
        return self.pick.choice(
            [
                lambda: b.concatenate(empty, x, dimensions=[0]),
                lambda: b.pad(
                    empty, self.shaped(Shape(shape.element)), padding=[(1, 1)] * shape.rank
                ),
                lambda: b.reduce(
                    empty, zero, dimensions=[0], to_apply=build_reducer("add", shape.element)
                ),
                lambda: b.dynamic_update_slice(x, empty, *self.starts(shape)),
                lambda: b.dot(empty, empty, lhs_contracting_dims=[0], rhs_contracting_dims=[0]),
            ]
        )()
