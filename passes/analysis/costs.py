"""What a whole module costs, with each instruction counted as often as it runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from hlo_dialect import ops
from hlo_dialect.analysis.call_graph import callee_graph, callees_first
from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.budget import Peak, peak_memory
from hlo_dialect.ops.base import blame, instructions
from hlo_dialect.passes.analysis.induction import trip_count
from hlo_dialect.passes.analysis.op_costs import applications, bytes_moved, bytes_sent, own_flops
from hlo_dialect.passes.analysis.tracing import Callers
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.xdsl_private import nested_ops


@dataclass(frozen=True, order=True)
class Cost:
    flops: int = 0
    bytes_moved: int = 0
    collective_bytes: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.flops + other.flops,
            self.bytes_moved + other.bytes_moved,
            self.collective_bytes + other.collective_bytes,
        )

    def __mul__(self, times: int) -> Cost:
        return Cost(self.flops * times, self.bytes_moved * times, self.collective_bytes * times)


class Item(NamedTuple):
    """An instruction, and the cost of all its runs."""

    op: ops.HloOp
    runs: int
    cost: Cost
    # Whether it is inside a loop of unknown trips, which counts as one.
    is_lower_bound: bool


class ModuleCost:
    """A fusion or a reduction is one item, with all that it calls. Loops and calls are opened."""

    def __init__(self, module: ModuleOp) -> None:
        self.items: list[Item] = []
        self.trips: dict[ops.LoopOp, int | None] = {}
        self._callers = Callers()
        self._own: dict[ops.HloOp, Cost] = {}
        self._totals: dict[Block, Cost] = {}
        self._unknown: dict[ops.HloOp, None] = {}
        # A fusion keeps none of its inner values in memory.
        fusions = (op for op in nested_ops(module) if isinstance(op, ops.FusionOp))
        peaks = {op.calls.block: Peak(0, None) for op in fusions}
        graph = callee_graph(module)
        blocks = [each.body.block for each in callees_first(graph) if each.body.blocks]
        for block in blocks:
            self._total(block)
            peak_memory(block, peaks)
        main = entry(module)
        self.total = self._totals[main]
        self.peak = peaks[main]
        self.parameter_bytes = sum(shape_of(parameter).nbytes for parameter in main.args)
        self._runs, self._in_unknown_loop = Counter({main: 1}), set[Block]()
        for block in reversed(blocks):
            self._list(block)

    @property
    def uncounted(self) -> list[ops.HloOp]:
        """The ops whose arithmetic nothing describes."""
        return list(self._unknown)

    def _total(self, block: Block) -> Cost:
        if block not in self._totals:
            total = Cost()
            for op in instructions(block):
                self._own[op] = own = self._cost_of(op)
                total = sum((self._total(each) * n for each, n in self._entered(op)), total + own)
            self._totals[block] = total
        return self._totals[block]

    def _cost_of(self, op: ops.HloOp) -> Cost:
        if op.shape.is_unbounded or any(shape.is_unbounded for shape in op.operand_shapes):
            raise blame(op, HloError("a dimension without a bound has no cost that can be told"))
        if (flops := own_flops(op)) is None:
            self._unknown[op] = None
        counts = [1] if isinstance(op, ops.FusionOp) else applications(op) or []
        inner = (
            self._total(each.block).flops * n for each, n in zip(op.regions, counts, strict=False)
        )
        return Cost(sum(inner, flops or 0), bytes_moved(op), bytes_sent(op))

    def _entered(self, op: ops.HloOp) -> list[tuple[Block, int]]:
        """The computations that one run of the op enters, and how often."""
        if isinstance(op, ops.LoopOp):
            if op not in self.trips:
                self.trips[op] = trip_count(op, self._callers)
            trips = 1 if (known := self.trips[op]) is None else known
            *condition, body = op.called_blocks()
            return [*((each, trips + 1) for each in condition), (body, trips)]
        if isinstance(op, ops.ConditionalOp):
            return [(max(op.called_blocks(), key=self._total), 1)]
        if isinstance(op, ops.CallOp | ops.AsyncStartOp):
            return [(op.called_blocks()[0], 1)]
        return []

    def _list(self, block: Block) -> None:
        """Lists a block once all its callers have been, so that its runs are known."""
        if not (runs := self._runs[block]):
            return
        is_lower_bound = block in self._in_unknown_loop
        for op in instructions(block):
            if (own := self._own[op]) != Cost():
                self.items.append(Item(op, runs, own * runs, is_lower_bound))
            for inner, times in self._entered(op):
                self._runs[inner] += runs * times
                if is_lower_bound or (isinstance(op, ops.LoopOp) and self.trips[op] is None):
                    self._in_unknown_loop.add(inner)
                if op.regions:
                    self._list(inner)
