"""Sizes through custom calls: those that XLA defines, and those that the user has a handler for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.dynamic_dims import PAD_TO_STATIC, SLICE_TO_DYNAMIC, check_boundary_call
from hlo_dialect.errors import HloError, require
from hlo_dialect.ops.control_flow import MARKERS, TOP_K
from hlo_dialect.passes.dynamic.sizes import rules
from hlo_dialect.passes.dynamic.sizes.rules import RuleBuilder
from hlo_dialect.passes.dynamic.sizes.sizes import Size, Sizes, full_sizes
from hlo_dialect.values.element_types import S32
from hlo_dialect.values.shapes import Shape, shape_of

Handler: TypeAlias = Callable[..., Any]

HANDLERS: dict[str, Handler] = {}


def register_custom_call_sizes(target: str, handler: Handler) -> None:
    """Have inference follow the custom call `target` by `handler(op, builder, *operand_sizes)`.

    The sizes of an array are a tuple with an s32[] value, or None if it is static, for each
    dimension. Those of a tuple nest as it does. The handler gives the sizes of the result in the
    same form, or None if it is static, and builds any arithmetic with `builder`.
    """
    HANDLERS[target] = handler


def custom_call(
    op: ops.CustomCallOp, b: RuleBuilder, *operands: Sizes, handlers: Mapping[str, Handler]
) -> Sizes:
    target = op.custom_call_target
    if target in handlers:
        given = _as_values(b, Shape.tuple_of(op.operand_shapes), operands)
        return _as_sizes(op.shape, handlers[target](op, b, *given))
    if target in (PAD_TO_STATIC, SLICE_TO_DYNAMIC):
        check_boundary_call(op)
        return full_sizes(op.shape) if target == PAD_TO_STATIC else rules.given_sizes(op, b)
    if target == TOP_K and len(operands) == 1:
        return rules.top_k(op, b, *operands)
    if target in MARKERS and not op.shape.leaves():
        return full_sizes(op.shape)
    if target in MARKERS and not op.changes_shape():
        return rules.each_operand(op, b, *operands)
    raise HloError(
        f'nothing tells the sizes that "{target}" gives; '
        "add a handler with hlo.register_custom_call_sizes"
    )


def _as_values(b: RuleBuilder, shape: Shape, sizes: Sizes) -> tuple[Any, ...]:
    if shape.elements:
        return tuple(_as_values(b, *pair) for pair in zip(shape.elements, sizes, strict=True))
    pairs = zip(sizes, full_sizes(shape), strict=True)
    return tuple(None if size == full else b.value(size) for size, full in pairs)


def _as_sizes(shape: Shape, values: Any) -> Sizes:
    if values is None:
        return full_sizes(shape)
    count = len(shape.elements) + shape.rank
    fits = isinstance(values, tuple | list) and len(values) == count
    require(fits, "its handler must give {} sizes for {}, or None", count, shape)
    if shape.elements:
        return tuple(map(_as_sizes, shape.elements, values))
    for value in values:
        is_size = value is None or (isinstance(value, SSAValue) and shape_of(value) == Shape(S32))
        require(is_size, "its handler must give each size as an s32[] value, or None")
    pairs = zip(values, shape.dims, strict=True)
    return tuple(Size.constant(n) if value is None else Size.of(value, n) for value, n in pairs)
