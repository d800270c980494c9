"""Bounds on the elements of a value, from a look at the few ops that lead to it."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.constants import constant_of, splat_of
from hlo_dialect.analysis.reducers import simple_reducer
from hlo_dialect.interpreters.reference.numerics import widened
from hlo_dialect.ops.base import understood_op
from hlo_dialect.values.element_types import PRED
from hlo_dialect.values.shapes import shape_of

Range: TypeAlias = tuple[int, int]

# How many ops back to look. The work doubles with each.
_DEPTH = 5
_LARGEST_CONSTANT = 1 << 12
# Every element of their result is one of their first operand.
_SELECTING = (ops.ViewOp, ops.CopyOp, ops.DynamicSliceOp)


def integer_range(value: SSAValue, depth: int = _DEPTH) -> Range:
    """The least and the greatest that an element of an integer or pred value can be."""
    whole, op = shape_of(value).element.integer_range, understood_op(value)
    found = None if op is None or depth < 0 else _unwrapped_range(op, depth - 1)
    return found if found and whole[0] <= found[0] <= found[1] <= whole[1] else whole


def _unwrapped_range(op: ops.HloOp, depth: int) -> Range | None:
    """The range that the op's result would have if its type were wide enough."""
    if isinstance(op, ops.ConstantOp):
        array = constant_of(op.result) if 0 < op.shape.size <= _LARGEST_CONSTANT else None
        return None if array is None else (int(widened(array).min()), int(widened(array).max()))
    if isinstance(op, ops.IotaOp):
        return 0, op.shape.dims[op.iota_dimension] - 1
    if isinstance(op, (*_SELECTING, ops.ConvertOp)):
        is_known = not op.operand_shapes[0].element.is_inexact
        return integer_range(op.args[0], depth) if is_known else None
    if op.shape.element is PRED or not isinstance(op, ops.BinaryOp | ops.SelectOp | ops.ClampOp):
        return None
    (a, b), (c, d) = integer_range(op.args[-2], depth), integer_range(op.args[-1], depth)
    match op:
        case ops.AddOp():
            return a + c, b + d
        case ops.SubtractOp():
            return a - d, b - c
        case ops.MultiplyOp():
            corners = a * c, a * d, b * c, b * d
            return min(corners), max(corners)
        case ops.MaximumOp():
            return max(a, c), max(b, d)
        case ops.MinimumOp():
            return min(a, c), min(b, d)
        case ops.SelectOp():
            return min(a, c), max(b, d)
        case ops.ClampOp():
            least, greatest = integer_range(op.low, depth)
            return min(max(a, least), c), min(max(b, greatest), d)
        case ops.AndOp() if a >= 0 or c >= 0:
            return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
        case ops.DivideOp() if a >= 0 and c > 0:
            return a // d, b // c
        case ops.RemainderOp() if c > 0:
            return max(min(a, 0), 1 - d), min(max(b, 0), d - 1)
        case ops.ShiftRightLogicalOp() if a >= 0 and c >= 0:
            return 0, b >> min(c, op.shape.element.bits)
    return None


def is_never_negative(value: SSAValue, depth: int = _DEPTH) -> bool:
    """Whether every element is at least zero, or NaN. -0.0 counts as negative."""
    element, op = shape_of(value).element, understood_op(value)
    if not element.is_float:
        return not element.is_complex and integer_range(value, depth)[0] >= 0
    if op is None or depth < 0:
        return False
    operands = (is_never_negative(operand, depth - 1) for operand in op.args)
    match op:
        case ops.AbsOp() | ops.CoshOp() | ops.ExponentialOp() | ops.IotaOp() | ops.LogisticOp():
            return True
        case ops.ConstantOp():
            array = constant_of(value) if op.shape.size <= _LARGEST_CONSTANT else None
            return array is not None and not np.signbit(array).any()
        case ops.MultiplyOp() if op.lhs is op.rhs:
            return True
        case ops.AddOp() | ops.DivideOp() | ops.MinimumOp() | ops.MultiplyOp():
            return all(operands)
        case ops.MaximumOp():
            return any(operands)
        case ops.SelectOp():
            return all(is_never_negative(each, depth - 1) for each in op.args[1:])
        case ops.PowerOp():
            exponent = splat_of(op.rhs)
            return (exponent is not None and float(exponent) % 2 == 0) or next(operands)
        case ops.ReduceOp():
            return simple_reducer(op.to_apply.block) is not None and all(operands)
        case ops.GetTupleElementOp(index=2):
            return isinstance(understood_op(op.operand), ops.BatchNormTrainingOp)  # The variance.
    return isinstance(op, (*_SELECTING, ops.ConvertOp, ops.RsqrtOp, ops.SqrtOp)) and next(operands)
