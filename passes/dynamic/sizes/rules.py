"""The sizes of an op's result, from those of its operands. One rule for each op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias, TypeVar

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.constants import constant_of
from hlo_dialect.analysis.dynamic_dims import UNCLEAR_RESHAPE, Fault, reshape_parts
from hlo_dialect.errors import HloError, require
from hlo_dialect.passes.dynamic.sizes.sizes import Size, SizeBuilder, Sizes, full_sizes
from hlo_dialect.values.element_types import S32
from hlo_dialect.values.geometry import SliceDim
from hlo_dialect.values.shapes import Bounded, Shape, shape_of

F = TypeVar("F", bound=Callable[..., Sizes])
# `guard(b, op, failed, message, value)` builds what stops a run, with `message`, if `failed`.
Guard: TypeAlias = Callable[[SizeBuilder, ops.HloOp, SSAValue, str, SSAValue], None]

CANNOT_FOLLOW = "dynamic dimensions cannot be followed through this op"
RULES: dict[type[ops.HloOp], Callable[..., Sizes]] = {}


def follows(*op_types: type[ops.HloOp]) -> Callable[[F], F]:
    """Register `function(op, builder, *operand_sizes)` for these ops and their subclasses.

    Dimensions that the op ties together have one size by then.
    """

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


class RuleBuilder(SizeBuilder):
    """Also takes in the sizes that the program gives, and has them checked at run time."""

    def __init__(self, insert: Callable[[Any], object], guard: Guard | None) -> None:
        super().__init__(insert)
        self._guard = guard
        # The results of get-dimension-size.
        self.measured: dict[SSAValue, Size] = {}

    def check(self, op: ops.HloOp, size: Size, low: int, high: int, message: str) -> None:
        if self._guard and not low <= size.low <= size.high <= high:
            value, least, most = map(self.value, (size, Size.constant(low), Size.constant(high)))
            failed = self.compare(self.clamp(least, value, most), value, direction="NE")
            self._guard(self, op, failed, message, value)

    def check_multiple(self, op: ops.HloOp, size: Size, divisor: int, message: str) -> None:
        if self._guard and (size.scale % divisor or size.offset % divisor):
            value, whole = self.value(size), self.value(self.quotient(size, divisor) * divisor)
            self._guard(self, op, self.compare(whole, value, direction="NE"), message, value)

    def given(self, op: ops.HloOp, value: SSAValue, dim: int, *, may_vary: bool) -> Size:
        """The size that an operand gives to a dimension."""
        known = constant_of(value)
        low, high = S32.integer_range if known is None else (int(known), int(known))
        size = self.measured.get(value) or Size(value, 1, 0, low, high, value)
        if not may_vary:
            self.check(op, size, dim, dim, Fault.not_static(dim))
            return Size.constant(dim)
        self.check(op, size, 0, dim, Fault.outside(dim))
        return size if 0 <= size.low <= size.high <= dim else Size.of(value, dim)


def require_static(sizes: Sizes, shape: Shape, dims: Iterable[int], what: str) -> None:
    for d in dims:
        require(sizes[d] == Size.constant(shape.dims[d]), "{} cannot be dynamic", what)


def _for_each_result(op: ops.HloOp, sizes: Iterable[Size]) -> Sizes:
    listed = tuple(sizes)
    return (listed,) * len(op.shape.elements) if op.shape.is_tuple else listed


def _replaced(sizes: Sizes, axis: int, size: Size) -> Sizes:
    return *sizes[:axis], size, *sizes[axis + 1 :]


@follows(ops.IdentityOp, ops.AddDependencyOp, ops.ReverseOp, ops.DynamicUpdateSliceOp)
@follows(ops.SelectAndScatterOp, ops.BatchNormInferenceOp)
def like_the_first(op: ops.HloOp, b: RuleBuilder, x: Sizes, *_: Sizes) -> Sizes:
    return x


@follows(ops.ElementwiseOp, ops.MapOp, ops.SortOp)
def elementwise(op: ops.HloOp, b: RuleBuilder, *operands: Sizes) -> Sizes:
    return _for_each_result(op, next(filter(None, operands)))


@follows(ops.TupleOp)
def tuple_(op: ops.TupleOp, b: RuleBuilder, *elements: Sizes) -> Sizes:
    return elements


@follows(ops.AllReduceOp)
def each_operand(op: ops.HloOp, b: RuleBuilder, *operands: Sizes) -> Sizes:
    return operands[0] if len(operands) == 1 else operands


@follows(ops.GetTupleElementOp)
def get_tuple_element(op: ops.GetTupleElementOp, b: RuleBuilder, packed: Sizes) -> Any:
    return packed[op.index]


@follows(ops.GetDimensionSizeOp)
def get_dimension_size(op: ops.GetDimensionSizeOp, b: RuleBuilder, x: Sizes) -> Sizes:
    b.measured[op.result] = x[op.dimensions[0]]
    return ()


@follows(ops.SetDimensionSizeOp)
def set_dimension_size(op: ops.SetDimensionSizeOp, b: RuleBuilder, x: Sizes, _: Sizes) -> Sizes:
    (axis,) = op.dimensions
    dim = op.shape.dims[axis]
    size = b.given(op, op.size, dim, may_vary=True)
    # This is how XLA makes a dimension static again.
    is_static = size.low == dim and not isinstance(dim, Bounded)
    return _replaced(x, axis, Size.constant(dim) if is_static else size)


def given_sizes(op: ops.HloOp, b: RuleBuilder) -> Sizes:
    """For an op whose operands after the first are the sizes of its result."""
    pairs = zip(op.args[1:], op.shape.dims, strict=True)
    return tuple(b.given(op, value, dim, may_vary=isinstance(dim, Bounded)) for value, dim in pairs)


@follows(ops.DynamicReshapeOp)
def dynamic_reshape(op: ops.DynamicReshapeOp, b: RuleBuilder, x: Sizes, *_: Sizes) -> Sizes:
    sizes = given_sizes(op, b)
    b.check(op, b.minus(b.product(sizes), b.product(x)), -op.shape.size, 0, Fault.too_few())
    return sizes


@follows(ops.ReshapeOp)
def reshape(op: ops.ReshapeOp, b: RuleBuilder, x: Sizes) -> Sizes:
    operand, sizes = op.operand_shapes[0], list(full_sizes(op.shape))
    for part in reshape_parts(operand.dims, op.shape.dims, op.inferred_dimension):
        count = b.product([x[d] for d in part.operand_dims])
        full = math.prod(operand.dims[d] for d in part.operand_dims)
        if count.low == full:
            continue
        if part.varying is None:
            # A slice that is reshaped to static dimensions is meant to be full.
            is_unmarked = set(part.result_dims).isdisjoint(op.shape.dynamic_dims)
            require(count.base and count.is_sliced and is_unmarked, UNCLEAR_RESHAPE)
            b.check(op, count, full, full, UNCLEAR_RESHAPE)
        else:
            length = part.row_length(op.shape.dims)
            b.check_multiple(op, count, length, Fault.ragged(length))
            unchanged = (x[d] for d in part.operand_dims if x[d] * length == count)
            sizes[part.varying] = next(unchanged, None) or b.quotient(count, length)
    return tuple(sizes)


@follows(ops.BitcastConvertOp)
def bitcast_convert(op: ops.BitcastConvertOp, b: RuleBuilder, x: Sizes) -> Sizes:
    require_static(x, op.operand_shapes[0], range(op.shape.rank, len(x)), "the last dimension")
    return x[: op.shape.rank] + full_sizes(op.shape)[len(x) :]


@follows(ops.BroadcastOp)
def broadcast(op: ops.BroadcastOp, b: RuleBuilder, x: Sizes) -> Sizes:
    mapped = dict(zip(op.dimensions, x, strict=True))
    return tuple(mapped.get(d, size) for d, size in enumerate(full_sizes(op.shape)))


@follows(ops.TransposeOp)
def transpose(op: ops.TransposeOp, b: RuleBuilder, x: Sizes) -> Sizes:
    return tuple(x[d] for d in op.dimensions)


@follows(ops.ConcatenateOp)
def concatenate(op: ops.ConcatenateOp, b: RuleBuilder, *inputs: Sizes) -> Sizes:
    (axis,) = op.dimensions
    return _replaced(inputs[0], axis, reduce(b.plus, (x[axis] for x in inputs)))


@follows(ops.PadOp)
def pad(op: ops.PadOp, b: RuleBuilder, x: Sizes, _: Sizes) -> Sizes:
    return tuple(b.at_least(size, 0) for size in map(b.padded, x, op.padding))


@follows(ops.SliceOp)
def slice_(op: ops.SliceOp, b: RuleBuilder, x: Sizes) -> Sizes:
    return tuple(map(b.sliced, x, op.slice))


def _first(b: RuleBuilder, size: Size, count: int) -> Size:
    return b.sliced(size, SliceDim(0, count))


@follows(ops.DynamicSliceOp)
def dynamic_slice(op: ops.DynamicSliceOp, b: RuleBuilder, x: Sizes, *_: Sizes) -> Sizes:
    return tuple(_first(b, *pair) for pair in zip(x, op.dynamic_slice_sizes, strict=True))


@follows(ops.TopKOp)
def top_k(op: ops.HloOp, b: RuleBuilder, x: Sizes) -> Sizes:
    return _for_each_result(op, (*x[:-1], _first(b, x[-1], op.shape.leaves()[0].dims[-1])))


def _require_whole_indices(op: ops.GatherOp | ops.ScatterOp, indices: Sizes) -> None:
    vector = [d for d in range(len(indices)) if d == op.index_vector_dim]
    require_static(indices, shape_of(op.indices), vector, "the length of an index")


@follows(ops.GatherOp)
def gather(op: ops.GatherOp, b: RuleBuilder, x: Sizes, indices: Sizes) -> Sizes:
    _require_whole_indices(op, indices)
    batch = (indices[d] for d in op.space.indices_batch_dims(len(indices)))
    window = (_first(b, x[d], op.slice_sizes[d]) for d in op.space.operand_window_dims(len(x)))
    return tuple(next(window if d in op.offset_dims else batch) for d in range(op.shape.rank))


@follows(ops.ScatterOp)
def scatter(op: ops.ScatterOp, b: RuleBuilder, *operands: Sizes) -> Sizes:
    _require_whole_indices(op, operands[len(op.inputs)])
    return _for_each_result(op, operands[0])


@follows(ops.ReduceOp)
def reduce_(op: ops.ReduceOp, b: RuleBuilder, x: Sizes, *_: Sizes) -> Sizes:
    return _for_each_result(op, (size for d, size in enumerate(x) if d not in op.dimensions))


@follows(ops.ReduceWindowOp)
def reduce_window(op: ops.ReduceWindowOp, b: RuleBuilder, x: Sizes, *_: Sizes) -> Sizes:
    return _for_each_result(op, map(b.windows, x, op.window))


@follows(ops.BatchNormTrainingOp, ops.BatchNormGradOp)
def batch_norm(op: ops.BatchNormOp, b: RuleBuilder, x: Sizes, features: Sizes, *_: Sizes) -> Sizes:
    return x, features, features


@follows(ops.DotOp)
def dot(op: ops.DotOp, b: RuleBuilder, lhs: Sizes, rhs: Sizes) -> Sizes:
    leading = (lhs[d] for d in op.lhs_batch_dims + op.lhs_free_dims)
    return *leading, *(rhs[d] for d in op.rhs_free_dims)


@follows(ops.ConvolutionOp)
def convolution(op: ops.ConvolutionOp, b: RuleBuilder, lhs: Sizes, rhs: Sizes) -> Sizes:
    labels, (image, kernel) = op.dim_labels, op.operand_shapes
    require_static(rhs, kernel, labels.kernel_spatial, "the extent of the kernel")
    grouped = "fio" * (op.feature_group_count > 1) + "bo" * (op.batch_group_count > 1)
    for sizes, shape, letters in ((lhs, image, labels.input), (rhs, kernel, labels.kernel)):
        dims = [d for d, letter in enumerate(letters) if letter in grouped]
        require_static(sizes, shape, dims, "a dimension that is cut into groups")
    output = {
        "b": b.quotient(lhs[labels.input.index("b")], op.batch_group_count),
        "f": rhs[labels.kernel.index("o")],
    }
    for position, (d, window) in enumerate(zip(labels.input_spatial, op.window, strict=True)):
        output[str(position)] = b.windows(lhs[d], window)
    return tuple(output[letter] for letter in labels.output)


@follows(ops.FftOp, ops.CholeskyOp, ops.TriangularSolveOp)
def batched(op: ops.HloOp, b: RuleBuilder, *operands: Sizes) -> Sizes:
    batch = op.shape.rank - (len(op.fft_length) if isinstance(op, ops.FftOp) else 2)
    for sizes, shape in zip(operands, op.operand_shapes, strict=True):
        require_static(sizes, shape, range(batch, shape.rank), "a dimension outside the batch")
    return operands[0][:batch] + full_sizes(op.shape)[batch:]


def cannot_follow(op: ops.HloOp, b: RuleBuilder, *_: Sizes) -> Sizes:
    raise HloError(CANNOT_FOLLOW)


def rule_for(op: ops.HloOp) -> Callable[..., Sizes]:
    return next((RULES[base] for base in type(op).__mro__ if base in RULES), cannot_follow)
