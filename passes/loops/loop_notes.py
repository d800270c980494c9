"""Keeping XLA's notes on a loop true."""

from __future__ import annotations

from hlo_dialect import ops
from hlo_dialect.computations import get_attribute, set_attribute
from hlo_dialect.passes.analysis.induction import Induction, count_trips, find_induction
from hlo_dialect.passes.analysis.loop_values import LoopValues
from hlo_dialect.passes.analysis.tracing import Callers
from hlo_dialect.values.backend_config import LOOP_NOTES, with_trip_count, without


def annotate(loop: ops.LoopOp, callers: Callers | None = None) -> bool:
    """Replace the loop's notes by what can be proved, and say whether they differ."""
    values, old = LoopValues(loop, callers), get_attribute(loop.result, "backend_config")
    trips, induction = count_trips(values), find_induction(values)
    if trips is None:
        new = without(old, LOOP_NOTES)
    elif isinstance(induction, Induction) and not induction.counter.overflows(trips):
        path, _, start, step = induction.counter
        new = with_trip_count(old, trips, start, step, path[0] if len(path) == 1 else None)
    else:
        # XLA takes the counter for start + trip * step, which one that wraps is not.
        new = with_trip_count(old, trips, None, None, None)
    set_attribute(loop.result, "backend_config", new)
    return bool(new != old)
