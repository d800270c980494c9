"""The values of constants, as they stand in the module."""

from __future__ import annotations

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.ops.base import understood_op
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.shapes import shape_of

SPREADING = (ops.BroadcastOp, ops.ReshapeOp)


def constant_of(value: SSAValue) -> Array | None:
    """The array, if `value` is a constant that is not elided."""
    op = understood_op(value)
    if isinstance(op, ops.ConstantOp) and shape_of(value).is_array and not op.literal.is_elided:
        return op.literal.array
    return None


def splat_of(value: SSAValue) -> Array | None:
    """The scalar, if `value` is a constant, or a broadcast of one, with all elements alike."""
    op, element = understood_op(value), shape_of(value).element
    while isinstance(op, SPREADING) and shape_of(op.operand).element is element:
        op = understood_op(op.operand)
    if isinstance(op, ops.ConstantOp) and (literal := op.literal).is_splat:
        return literal.first_element if literal.shape.rank else literal.array
    return None
