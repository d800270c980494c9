"""Whether two runs of a module agree, as hlo-run and hlo-reduce both judge and say it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.tools.checking.allowed_differences import unexplained_differences
from hlo_dialect.tools.checking.comparison import Comparison, Difference, Tolerance, compare
from hlo_dialect.tools.checking.pass_checking import MOST_STEPS
from hlo_dialect.tools.checking.result_names import result_names
from hlo_dialect.tools.engines.by_name import loader
from hlo_dialect.values.literals import Value

ROUNDING_EXPLAINS = "rounding can explain it: noise of a few ulps moves these results as far"
_RESULTS_SHOWN = 5


def compare_results(
    module: ModuleOp, actual: Value, expected: Value, tolerance: Tolerance
) -> Comparison:
    by_device = bool(leading_dimension(module))
    return compare(actual, expected, tolerance, result_names(module), by_device=by_device)


def rounding_explains(
    module: ModuleOp, arguments: Sequence[Any], sides: Sequence[Value], comparison: Comparison
) -> bool:
    """Whether, where the two sides disagree, each is a result that the module is free to give."""
    if comparison.unlike_shapes:
        return False
    try:
        # Measured from either side, the noise would seem as large as that side's own fault.
        exact = loader("reference", max_steps=MOST_STEPS)(module)(*arguments)
    except HloError:
        return False
    among = [each.wrong for each in comparison.results]
    return not any(
        compare(side, exact).unlike_shapes
        or any(
            wrong.any()
            for wrong in unexplained_differences(
                module, arguments, exact, side, max_steps=MOST_STEPS, is_ordinary=True, among=among
            )
        )
        for side in sides
    )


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
        verdict = f"agree on {_some(len(results), results)}"
    else:
        verdict = f"disagree on {_some(sum(not each.agrees for each in results), results)}"
    where = f", in {results[0].name}" * (len(results) > 1 and bool(inexact))
    yield f"{sides} {verdict}; {_largest(results[0])}{where}"
    yield from _doubts(results)
    if inexact:
        yield f"{'error':>9}  the worst element"
    for each in inexact[:_RESULTS_SHOWN]:
        share = "" if each.agrees else f"; {each.share}"
        yield f"{each.error:9.2g}  {each.place}: {each.actual} against {each.expected}{share}"


def _some(count: int, results: Sequence[Difference]) -> str:
    if len(results) == 1:
        return "the result"
    return f"{'all' if count == len(results) else f'{count} of'} {len(results)} results"


def _largest(worst: Difference) -> str:
    if worst.is_float or worst.agrees:
        return f"the largest error is {worst.error:.2g}"
    return "integers differ"


def _doubts(results: Sequence[Difference]) -> Iterator[str]:
    """Where agreement proves little."""
    if with_nans := [each for each in results if each.nans]:
        nans, size = sum(each.nans for each in with_nans), sum(x.wrong.size for x in results)
        yield (
            f"{nans:,} of {size:,} elements are NaN on both sides, in "
            f"{_some(len(with_nans), results)}, and prove nothing; --trace-nan finds their source"
        )
    if zeros := [each for each in results if each.is_zero and each.is_float]:
        such_as = f", such as {zeros[0].name}" * (len(results) > 1)
        yield f"both sides have only zeros in {_some(len(zeros), results)}{such_as}"
