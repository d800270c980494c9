"""Values that are known before the module runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import Builder
from hlo_dialect.computations import enclosing_module, has_control_edges
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.ops.base import understood_op
from hlo_dialect.values.literals import Literal

# The text of an empty constant has a pair of braces for each row.
_MOST_EMPTY_ROWS = 64


def sources_of(value: SSAValue) -> list[ops.HloOp] | None:
    """The ops behind a constant, an iota, a broadcast of either, or a tuple of those."""
    found: list[ops.HloOp] = []
    pending = [value]
    while pending:
        op = understood_op(pending.pop())
        if op is None or not op.shape.is_static or has_control_edges(op.result):
            return None
        if isinstance(op, ops.BroadcastOp):
            if not isinstance(understood_op(op.operand), ops.ConstantOp | ops.IotaOp):
                return None
        elif isinstance(op, ops.ConstantOp):
            if op.literal.is_elided:
                return None
        elif not isinstance(op, ops.IotaOp | ops.TupleOp):
            return None
        found.append(op)
        pending += op.args
    return found


def known_value(value: SSAValue) -> Any:
    """What `value` holds, or None if it has no `sources_of`. A broadcast gives a view."""
    return None if sources_of(value) is None else _value_of(value)


def _value_of(value: SSAValue) -> Any:
    op = understood_op(value)
    assert op is not None
    if isinstance(op, ops.ConstantOp):
        return op.literal.value
    return run_op(op, [_value_of(operand) for operand in op.args])


def run_op(op: ops.HloOp, operands: Sequence[Any], max_steps: int | None = None) -> Any:
    """The op's result on the reference engine. An element-wise op takes arrays of any size."""
    if op.regions or op.callees():
        interpreter = ReferenceInterpreter(enclosing_module(op), max_steps=max_steps)
    else:
        interpreter = _shared_interpreter()
    return interpreter.run_op(op, tuple(operands))[0]


@cache
def _shared_interpreter() -> ReferenceInterpreter:
    return ReferenceInterpreter(ModuleOp([]))


def build_constant(b: Builder, value: Any, dims: Sequence[int] | None = None) -> SSAValue:
    """`value` as ops: a broadcast, to the sizes `dims`, if all its elements are alike."""
    if isinstance(value, tuple):
        return b.tuple(*(build_constant(b, element) for element in value))
    literal = Literal.of(value)
    dims = tuple(value.shape if dims is None else dims)
    if not value.size and math.prod(filter(None, dims)) > _MOST_EMPTY_ROWS:
        return b.full(literal.shape, 0)
    if not literal.is_splat or (value.size == 1 and value.shape == dims):
        return b.constant(literal)
    scalar = b.constant(literal.first_element)
    return b.broadcast(scalar, dims) if dims else scalar
