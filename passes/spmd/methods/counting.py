"""Finding the indices of a gather or a scatter that only count up, as in `x[arange(n), chosen]`."""

from __future__ import annotations

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.constants import splat_of
from hlo_dialect.ops.base import dimension_rule_of, understood_op
from hlo_dialect.ops.indexing import IndexSpace
from hlo_dialect.values.shapes import Shape, shape_of

_KEEPS_NUMBERS = (ops.BroadcastOp, ops.ReshapeOp, ops.TransposeOp, ops.CopyOp)


def counted_dims(space: IndexSpace, table: Shape, indices: SSAValue) -> tuple[tuple[int, int], ...]:
    """Dimensions of the table, each with one of the indices of its size that it counts along."""
    dims, found = shape_of(indices).dims, dict[int, int]()
    for position, dim in enumerate(space.index_map):
        along = _counts_along(_component(indices, space.index_vector_dim, position))
        is_batch = along not in (None, space.index_vector_dim, *space.indices_batching_dims)
        if along is not None and is_batch and dims[along] == table.dims[dim]:
            found.setdefault(along, dim)
    return tuple((dim, along) for along, dim in found.items())


def _component(indices: SSAValue, vector_dim: int, position: int) -> SSAValue:
    op = understood_op(indices)
    while isinstance(op, ops.CopyOp):
        op = understood_op(op.operand)
    if isinstance(op, ops.ConcatenateOp) and op.dimensions == (vector_dim,):
        for part in op.args:
            if (position := position - shape_of(part).dims[vector_dim]) < 0:
                return part
    return indices


def _counts_along(value: SSAValue) -> int | None:
    """The dimension whose index each element is, if there is one."""
    views = []
    while isinstance(op := understood_op(_without_wrapping(value)), _KEEPS_NUMBERS):
        views.append(op)
        value = op.operand
    if not isinstance(op, ops.IotaOp):
        return None
    dim = op.iota_dimension
    if op.shape.dims[dim] - 1 > op.shape.element.integer_range[1]:
        return None
    for rule in map(dimension_rule_of, reversed(views)):
        if not (factors := rule.operands[0][dim]) or factors not in rule.results[0]:
            return None
        dim = rule.results[0].index(factors)
    return dim


def _without_wrapping(value: SSAValue) -> SSAValue:
    """JAX lets a negative index count from the end, with `select(i < 0, i + n, i)`."""
    select = understood_op(value)
    if isinstance(select, ops.SelectOp):
        test, plain = understood_op(select.args[0]), select.args[2]
        if isinstance(test, ops.CompareOp) and (test.direction, test.lhs) == ("LT", plain):
            return plain if splat_of(test.rhs) == 0 else value
    return value
