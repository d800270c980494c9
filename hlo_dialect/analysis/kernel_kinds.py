"""How an op can take part in a kernel. Fusion and the native engine must agree on this."""

from __future__ import annotations

import math
from enum import Enum, auto

from hlo_dialect import ops
from hlo_dialect.analysis.index_maps import VIEWS
from hlo_dialect.analysis.reducers import has_neutral_init, is_elementwise

# A product with fewer multiplications is cheaper as a plain loop than through packed tiles.
_SMALLEST_MATRIX_PRODUCT = 4096
# A running sum over fewer elements is no slower as a window.
_SHORTEST_RUN = 4
# The most elements of a row that a kernel keeps between its passes over it.
LONGEST_ROW = 1 << 14

TRANSCENDENTAL = (
    ops.AcosOp,
    ops.AcoshOp,
    ops.AsinOp,
    ops.AsinhOp,
    ops.Atan2Op,
    ops.AtanhOp,
    ops.CbrtOp,
    ops.CoshOp,
    ops.CosineOp,
    ops.ErfOp,
    ops.Exp2Op,
    ops.ExponentialOp,
    ops.Log2Op,
    ops.LogOp,
    ops.ExponentialMinusOneOp,
    ops.LogPlusOneOp,
    ops.LogisticOp,
    ops.PowerOp,
    ops.RsqrtOp,
    ops.SineOp,
    ops.SinhOp,
    ops.TanOp,
    ops.TanhOp,
)
EXPENSIVE = (*TRANSCENDENTAL, ops.DivideOp, ops.RemainderOp, ops.SqrtOp, ops.MapOp)


class Kind(Enum):
    FREE = auto()  # Costs nothing but index arithmetic.
    CHEAP = auto()  # A few instructions for each element.
    EXPENSIVE = auto()  # Worth computing only once for each element.
    REDUCTION = auto()  # Each element is a loop.
    WRITER = auto()  # Decides where it writes, so it can only be a kernel's root.
    MATRIX_PRODUCT = auto()  # Runs in tiles; it can only take views in.
    OTHER = auto()  # Cannot be part of a kernel.


_KINDS: dict[type[ops.HloOp], Kind] = {
    **dict.fromkeys((*VIEWS, ops.IotaOp, ops.DynamicSliceOp), Kind.FREE),
    **dict.fromkeys((ops.PadOp, ops.ConcatenateOp, ops.GatherOp), Kind.CHEAP),
    **dict.fromkeys(EXPENSIVE, Kind.EXPENSIVE),
    **dict.fromkeys(
        (ops.ReduceOp, ops.ReduceWindowOp, ops.DotOp, ops.ConvolutionOp), Kind.REDUCTION
    ),
    **dict.fromkeys((ops.ScatterOp, ops.DynamicUpdateSliceOp, ops.SelectAndScatterOp), Kind.WRITER),
}


def kind_of(op: ops.HloOp) -> Kind:
    kind = _KINDS.get(type(op)) or _kind_by_family(op)
    if kind is Kind.OTHER:
        return kind
    shapes = (*(op.shape.elements or [op.shape]), *op.operand_shapes)
    if not all(shape.is_array and shape.is_static and shape.size for shape in shapes):
        return Kind.OTHER
    if not all(is_elementwise(region.block) for region in op.regions):
        return Kind.OTHER
    if kind is Kind.REDUCTION:
        return _kind_of_reduction(op)
    return kind


def _kind_by_family(op: ops.HloOp) -> Kind:
    if isinstance(op, ops.ElementwiseOp):
        return Kind.CHEAP
    if isinstance(op, ops.ConstantOp) and op.literal.is_splat:
        return Kind.FREE
    if isinstance(op, ops.BitcastConvertOp) and op.shape.dims == op.operand_shapes[0].dims:
        return Kind.CHEAP
    return Kind.OTHER


def _kind_of_reduction(op: ops.HloOp) -> Kind:
    if isinstance(op, ops.ReduceWindowOp):
        if not all(dim.size for dim in op.window):
            return Kind.OTHER
        return Kind.WRITER if is_running(op) else Kind.REDUCTION
    if isinstance(op, ops.DotOp | ops.ConvolutionOp):
        rows, columns, depth = product_sizes(op)
        is_large = (
            min(rows, columns, depth) > 1 and rows * columns * depth >= _SMALLEST_MATRIX_PRODUCT
        )
        if is_large and op.shape.element.is_inexact:
            return Kind.MATRIX_PRODUCT
    return Kind.REDUCTION


def is_running(op: ops.ReduceWindowOp) -> bool:
    """Whether each result can be had from the one before it, as in a cumulative sum."""
    running = op.running_axis()
    if running is None or op.shape.is_tuple or op.shape.dims[running[0]] < _SHORTEST_RUN:
        return False
    return has_neutral_init(op)


def product_sizes(op: ops.DotOp | ops.ConvolutionOp) -> tuple[int, int, int]:
    """The rows, columns and depth of the matrix product in each batch or group."""
    lhs, rhs = op.operand_shapes
    if isinstance(op, ops.DotOp):
        return (
            math.prod(lhs.dims[d] for d in op.lhs_free_dims),
            math.prod(rhs.dims[d] for d in op.rhs_free_dims),
            math.prod(lhs.dims[d] for d in op.lhs_contracting_dims),
        )
    outputs = max(rhs.dims[op.dim_labels.kernel.index("o")], 1)
    groups = op.feature_group_count * op.batch_group_count
    return op.shape.size // outputs, outputs // groups, rhs.size // outputs
