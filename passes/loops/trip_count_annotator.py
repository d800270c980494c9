"""Writes XLA's notes on counted loops."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.passes.analysis.tracing import Callers
from hlo_dialect.passes.base import HloPass
from hlo_dialect.passes.editing.pattern_driver import apply_patterns
from hlo_dialect.passes.editing.rewriting import Rewrite, rule
from hlo_dialect.passes.loops.loop_notes import annotate


@dataclass(frozen=True)
class TripCountAnnotator(HloPass):
    """Notes each loop's trip count and counter in its backend config, and drops stale notes."""

    name = "while-loop-trip-count-annotator"

    def run(self, module: ModuleOp) -> bool:
        callers = Callers()

        @rule(ops.LoopOp)
        def note(op: ops.LoopOp, b: Rewrite) -> SSAValue | None:
            return op.result if annotate(op, callers) else None

        return apply_patterns(module, [note], repeat=False)
