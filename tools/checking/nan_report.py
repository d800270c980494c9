"""What `hlo-run --trace-nan` prints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.source_locations import source_stack
from hlo_dialect.computations import get_attribute, name_of
from hlo_dialect.errors import printable
from hlo_dialect.interpreters.arguments import describe_parameter, describe_value
from hlo_dialect.ops.base import defining_op
from hlo_dialect.ops.checks import describe
from hlo_dialect.tools.checking.nan_trace import Element, Origin, Position, first_nan, trace_nan
from hlo_dialect.tools.reports.summaries import summary
from hlo_dialect.values.dimension_rules import (
    Role,
)

# An index in which None stands for the whole dimension.
_Part: TypeAlias = Sequence[int | None]
_CALLERS_SHOWN = 4


def nan_report(
    module: ModuleOp, arguments: Sequence[Any], result: Any, **limits: int | None
) -> list[str]:
    if first_nan(result) is None:
        return ["no result holds a NaN"]
    if (trace := trace_nan(module, arguments, **limits)) is None:
        return ["the reference engine gives no NaN; --compare-with=reference shows where they part"]
    origin = trace.origin
    start = f"the NaN in result{_spelled(trace.result)}"
    if isinstance(value := origin.value, BlockArgument):
        parameter = describe_parameter(value.block, value.index)
        return [f"{start} was passed in, as {parameter}{_spelled(origin.element)}"]
    op = defining_op(value)
    assert op is not None
    at = f", at {_spelled(origin.element).strip()}" if any(origin.element) else ""
    details = [
        *_operand_lines(op, origin),
        *(
            f"inside {describe(outer)}{'' if trip is None else f', in trip {trip}'}"
            for outer, trip in origin.inside
        ),
        *_source_lines(trace.located or value, value),
    ]
    return [f"{start} was made by {describe(op)}{at}", *(f"  {line}" for line in details)]


def _spelled(element: Element) -> str:
    path = f" {'.'.join(map(str, element.path))}" if element.path else ""
    return path + _subscript(element.position)


def _subscript(part: _Part) -> str:
    return f"[{', '.join(':' if i is None else str(i) for i in part)}]" if part else ""


def _operand_lines(op: ops.HloOp, origin: Origin) -> Iterator[str]:
    for position, (operand, value) in enumerate(zip(op.args, origin.operands, strict=True)):
        name = f"%{name}" if (name := name_of(operand)) else f"operand {position}"
        if isinstance(value, tuple):
            yield f"{name} = {describe_value(value)}"
            continue
        part = _part_read(op, position, value.ndim, origin.element.position)
        read = np.asarray(value[tuple(slice(None) if i is None else i for i in part)])
        shown = summary(read).replace("\n", "\n  ")
        yield f"{name}{_subscript(part) if read.ndim < value.ndim else ''} = {shown}"


def _part_read(op: ops.HloOp, position: int, rank: int, index: Position) -> _Part:
    """What the element at `index` is computed from, or else the whole operand."""
    rule = op.dimension_rule()
    if not op.TAKES_ARRAYS or len(rule.results[0]) != len(index):
        return [None] * rank
    known = {
        factors: at
        for factors, at in zip(rule.results[0], index, strict=True)
        if all(factor.role is Role.PARALLEL for factor in factors)
    }
    return [known.get(factors) for factors in rule.operands[position]]


def _source_lines(located: SSAValue, origin: SSAValue) -> Iterator[str]:
    # JAX repeats a line for each of its own functions that it leaves out.
    stack = [place for place, _ in groupby(source_stack(located))][: 1 + _CALLERS_SHOWN]
    if stack and located is not origin and (op := defining_op(located)):
        yield f"it has no source of its own; the nearest on the way is that of {describe(op)}"
    for depth, place in enumerate(stack):
        function = f", in {place.function}" if place.function else ""
        yield printable(f"{'called from' if depth else 'source:'} {place}{function}")
    if not stack:
        yield "source: the module does not say"
    if name := (get_attribute(located, "metadata") or {}).get("op_name"):
        yield printable(f"op_name: {name}")
