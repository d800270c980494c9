"""Keeping padding out of the computations that reduce and scatter call."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, Region, SSAValue

from hlo_dialect.analysis.reducers import identity_of, simple_reducer
from hlo_dialect.builder import Builder, build_computation
from hlo_dialect.computations import computation_name, signature
from hlo_dialect.errors import require
from hlo_dialect.passes.editing.inlining import can_inline, inline
from hlo_dialect.values.element_types import PRED, Array
from hlo_dialect.values.shapes import Shape, shape_of


def identity_for(reducer: Block, value: SSAValue) -> Array | None:
    """What the reducer ignores. An initial value need not be that."""
    opcode = simple_reducer(reducer)
    return identity_of(opcode, shape_of(value).element) if opcode else None


def applied(b: Builder, block: Block, arguments: Sequence[SSAValue]) -> list[SSAValue]:
    """The results of a copy of the computation."""
    require(can_inline(block), "padding cannot be kept from a computation with other dialects' ops")
    pairs = zip(arguments, block.args, strict=True)
    return elements_of(b, inline(block, [b.cast(x, shape_of(p).element) for x, p in pairs], b))


def elements_of(b: Builder, value: SSAValue) -> list[SSAValue]:
    """The results of a variadic op."""
    count = len(shape_of(value).elements)
    return [b.get_tuple_element(value, index=i) for i in range(count)] or [value]


def derived_name(block: Block) -> str:
    return f"{computation_name(block) or 'region'}.live"


def skipping_padding(reducer: Block) -> Region:
    """A reducer that takes one more value on each side, a pred that says if that side is live."""
    parameters = signature(reducer)[0]
    count = len(parameters) // 2

    def body(b: Builder, *values: SSAValue) -> SSAValue:
        (*lhs, has_lhs), (*rhs, has_rhs) = values[: count + 1], values[count + 1 :]
        has_both, results = b.and_(has_lhs, has_rhs), []
        for both, left, right in zip(applied(b, reducer, lhs + rhs), lhs, rhs, strict=True):
            one = b.select(has_lhs, *(b.cast(x, shape_of(both).element) for x in (left, right)))
            results.append(b.select(has_both, both, one))
        return b.tuple(*results, b.or_(has_lhs, has_rhs))

    shapes = [*parameters[:count], Shape(PRED), *parameters[count:], Shape(PRED)]
    return build_computation(shapes, body, derived_name(reducer))


def with_flags(shape: Shape) -> Shape:
    """The result of a variadic op that is given one more input, of preds."""
    leaves = shape.leaves()
    return Shape.tuple_of([*leaves, leaves[0].with_element(PRED)])
