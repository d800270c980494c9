"""Whether two runs of a module agree, as hlo-run and hlo-reduce both judge and say it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.arguments import describe_value
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.tools.checking.allowed_differences import TRIALS, Reach
from hlo_dialect.tools.checking.comparison import Comparison, Difference, Tolerance, compare
from hlo_dialect.tools.checking.pass_checking import MOST_STEPS
from hlo_dialect.tools.checking.result_names import result_names
from hlo_dialect.tools.checking.updates import updated_arguments
from hlo_dialect.tools.engines.by_name import loader
from hlo_dialect.values.literals import Value

ROUNDING_EXPLAINS = "rounding can explain it: noise of a few ulps moves these results as far"
_RESULTS_SHOWN = 5
# Their errors are the largest, and would crowd out those that mean something.
_ROUNDED_SHOWN = 2


class Judgement(NamedTuple):
    comparison: Comparison
    # Whether, wherever the sides disagree, each has a result that the module is free to give.
    is_rounding: bool = False


class Judge:
    """Judges results of one module on one set of arguments, and keeps what the noise has shown.

    A sum that cancels has no correct digits, as the gradient of an attention's key bias shows.
    So unless bounds are given, a finite float is excused if rounding can move it as far.
    """

    def __init__(self, module: ModuleOp, arguments: Sequence[Any], tolerance: Tolerance) -> None:
        self._module, self._arguments, self._tolerance = module, arguments, tolerance

    def __call__(self, actual: Value, expected: Value, trials: int = TRIALS) -> Judgement:
        compared = partial(
            compare,
            actual,
            expected,
            self._tolerance,
            result_names(self._module),
            by_device=bool(leading_dimension(self._module)),
            earlier=updated_arguments(self._module, self._arguments, expected),
        )
        comparison = compared()
        if comparison.agrees or comparison.unlike_shapes:
            return Judgement(comparison)
        if self._exact is None or describe_value(self._exact) != describe_value(actual):
            return Judgement(comparison)
        unexplained = self._reach.exceeded_by(
            actual,
            expected,
            is_ordinary=trials == TRIALS,
            among=[each.wrong for each in comparison.results],
            trials=trials,
        )
        if not self._tolerance.is_given:
            comparison = compared(excused=[~mask for mask in unexplained])
        return Judgement(comparison, not any(mask.any() for mask in unexplained))

    @cached_property
    def _exact(self) -> Any:
        """The reference engine's result, or None if it gives none.

        Measured from either side, the noise would seem as large as that side's own fault.
        """
        try:
            return loader("reference", max_steps=MOST_STEPS)(self._module)(*self._arguments)
        except HloError:
            return None

    @cached_property
    def _reach(self) -> Reach:
        return Reach(
            self._module, self._arguments, self._exact, max_steps=MOST_STEPS, overflows=False
        )


def judge(
    module: ModuleOp,
    arguments: Sequence[Any],
    sides: tuple[Value, Value],
    tolerance: Tolerance,
    trials: int = TRIALS,
) -> Judgement:
    """`sides` are the actual and the expected result."""
    return Judge(module, arguments, tolerance)(*sides, trials)


def verdict_lines(comparison: Comparison, sides: str) -> Iterator[str]:
    """`sides` is such as `native and xla`."""
    if comparison.unlike_shapes:
        yield f"{sides} disagree: {comparison.unlike_shapes}"
        return
    results = [each for each in comparison.worst_first if each.wrong.size]
    if not results:
        yield f"{sides} agree, but no result holds anything to compare"
        return
    inexact = [each for each in results if each.error or not each.agrees]
    if comparison.agrees:
        but = ", but for rounding" * any(each.excused for each in results)
        verdict = f"agree on {_some(len(results), results)}{but}"
    else:
        verdict = f"disagree on {_some(sum(not each.agrees for each in results), results)}"
    where = f", in {results[0].name}" * (len(results) > 1 and bool(inexact))
    yield f"{sides} {verdict}; {_largest(results[0])}{where}"
    yield from _doubts(results)
    if inexact:
        yield f"{'error':>9}  the worst element"
    unshown = [each.name for each in inexact if each.agrees and each.excused][_ROUNDED_SHOWN:]
    for each in [x for x in inexact if x.name not in unshown][:_RESULTS_SHOWN]:
        share = " (rounding)" * bool(each.excused) if each.agrees else f"; {each.share}"
        yield f"{each.error:9.2g}  {each.place}: {each.actual} against {each.expected}{share}"


def _some(count: int, results: Sequence[Difference]) -> str:
    if len(results) == 1:
        return "the result"
    if count == len(results) == 2:
        return "both results"
    return f"{'all' if count == len(results) else f'{count} of'} {len(results)} results"


def _largest(worst: Difference) -> str:
    if worst.is_float or worst.agrees:
        return f"the largest error is {worst.error:.2g}"
    return "integers differ"


def _doubts(results: Sequence[Difference]) -> Iterator[str]:
    """Where agreement proves little."""
    size = sum(each.wrong.size for each in results)
    if noisy := [each for each in results if each.excused]:
        yield (
            f"{sum(each.excused for each in noisy):,} of {size:,} elements, in "
            f"{_some(len(noisy), results)}, are beyond the bounds, but rounding moves them as far"
        )
    if with_nans := [each for each in results if each.nans]:
        nans = sum(each.nans for each in with_nans)
        yield (
            f"{nans:,} of {size:,} elements are NaN on both sides, in "
            f"{_some(len(with_nans), results)}, and prove nothing; --trace-nan finds their source"
        )
    if zeros := [each for each in results if each.is_zero and each.is_float]:
        such_as = f", such as {zeros[0].name}" * (len(results) > 1)
        yield f"both sides have only zeros in {_some(len(zeros), results)}{such_as}"
