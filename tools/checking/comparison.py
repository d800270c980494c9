"""Whether two results agree, and if two engines do not, at which instruction they part."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from hlo_dialect import ops
from hlo_dialect.builder import Builder
from hlo_dialect.computations import entry, set_root, terminator
from hlo_dialect.interpreters.arguments import describe_value, leaves
from hlo_dialect.interpreters.reference.numerics import widest
from hlo_dialect.ops.base import instructions
from hlo_dialect.passes.trimming.extraction import extract_computation
from hlo_dialect.tools.engines.by_name import Runner
from hlo_dialect.values.element_types import Array, ElementType, element_type_of_dtype
from hlo_dialect.values.literals import Value


@dataclass(frozen=True)
class Tolerance:
    """As in XLA, two floats differ only if they are beyond both bounds. None suits the type."""

    absolute: float | None = None
    relative: float | None = None

    def bounds(self, element: ElementType) -> tuple[float, float]:
        usual = (
            1e-9
            if element.component.bits == 64
            else max(1e-3, 4 * float(element.component.float_info.eps))
        )
        return (
            usual if self.absolute is None else self.absolute,
            usual if self.relative is None else self.relative,
        )


def mismatches(actual: Array, expected: Array, tolerance: Tolerance) -> Array:
    """Where they differ. Integers, infinities and NaNs must match exactly."""
    element = element_type_of_dtype(expected.dtype)
    if not element.is_inexact:
        return np.asarray(actual != expected)
    absolute, relative = tolerance.bounds(element)
    with np.errstate(all="ignore"):
        a, b = widest(actual), widest(expected)
        is_near = np.isfinite(b) & (np.abs(a - b) <= np.maximum(absolute, relative * np.abs(b)))
        return np.asarray(~(is_near | (a == b) | np.isnan(a) & np.isnan(b)))


def identical(actual: Array, expected: Array) -> Array:
    """Where they are the same, down to the sign of a zero. One NaN is as good as another."""
    if not element_type_of_dtype(expected.dtype).is_inexact:
        return np.asarray(actual == expected)
    if expected.dtype.kind == "c":
        return identical(actual.real, expected.real) & identical(actual.imag, expected.imag)
    with np.errstate(all="ignore"):
        a, b = widest(actual), widest(expected)
        return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))


class Mismatch(NamedTuple):
    """One wrong element, in words."""

    place: str
    actual: str
    expected: str
    share: str


def first_mismatch(actual: Value, expected: Value, masks: Iterable[Array]) -> Mismatch | None:
    """The first element that is marked in the `masks`, of which there is one for each leaf."""
    arrays = zip(leaves(actual), leaves(expected), masks, strict=True)
    for position, (a, b, wrong) in enumerate(arrays):
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            which = f"result {position}" if isinstance(actual, tuple) else "result"
            share = f"{int(wrong.sum())} of {wrong.size} elements differ"
            return Mismatch(
                f"{which}{list(map(int, at)) if at else ''}", str(a[at]), str(b[at]), share
            )
    return None


def difference(actual: Value, expected: Value, tolerance: Tolerance) -> str | None:
    """The first way in which `actual` is not `expected`, or None."""
    if describe_value(actual) != describe_value(expected):
        return f"{describe_value(actual)} against {describe_value(expected)}"
    pairs = zip(leaves(actual), leaves(expected), strict=True)
    found = first_mismatch(actual, expected, (mismatches(a, b, tolerance) for a, b in pairs))
    return found and f"{found.place} is {found.actual} against {found.expected}; {found.share}"


class Divergence(NamedTuple):
    op: ops.HloOp
    difference: str
    # The trips of the loops around it, outermost first.
    trips: tuple[int, ...] = ()


class Comparison(NamedTuple):
    load_actual: Callable[[ModuleOp], Runner]
    load_expected: Callable[[ModuleOp], Runner]
    tolerance: Tolerance

    def first_divergence(self, block: Block, arguments: Sequence[Any]) -> Divergence | None:
        """The first instruction whose values differ, looking inside calls, branches and loops.

        It makes every value a result, which changes what the engines fuse. So it finds nothing
        if the fault is in one particular fusion.
        """
        exposed = extract_computation(block)
        b = Builder.before(terminator(entry(exposed)))
        set_root(entry(exposed), b.tuple(*(op.result for op in instructions(entry(exposed)))))
        actual = self.load_actual(exposed)(*arguments)
        expected = self.load_expected(exposed)(*arguments)
        values: dict[Any, Any] = dict(zip(block.args, arguments, strict=True))
        for op, a, b_value in zip(instructions(block), actual, expected, strict=True):
            values[op.result] = b_value
            if problem := difference(a, b_value, self.tolerance):
                return self._inside(op, [values[operand] for operand in op.args]) or Divergence(
                    op, problem
                )
        return None

    def _inside(self, op: ops.HloOp, operands: list[Any]) -> Divergence | None:
        if isinstance(op, ops.CallOp | ops.FusionOp):
            return self.first_divergence(op.called_blocks()[0], operands)
        if isinstance(op, ops.ConditionalOp):
            chosen = op.chosen_branch(operands[0])
            return self.first_divergence(op.regions[chosen].block, [operands[1 + chosen]])
        if not isinstance(op, ops.WhileOp):
            return None
        body, (state,), trip = extract_computation(op.body.block), operands, 0
        goes_on = self.load_expected(extract_computation(op.condition.block))
        actual_step, expected_step = self.load_actual(body), self.load_expected(body)
        while goes_on(state):
            following = expected_step(state)
            if difference(actual_step(state), following, self.tolerance):
                found = self.first_divergence(op.body.block, [state])
                return found and found._replace(trips=(trip, *found.trips))
            state, trip = following, trip + 1
        return None
