"""How a nest's loops are run: merged, vectorised, and shared out as tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlo_dialect.analysis.affine import Index, Quotient, Var, trips
from hlo_dialect.analysis.kernel_kinds import EXPENSIVE
from hlo_dialect.interpreters.native.llvm.target import Target
from hlo_dialect.interpreters.native.nests.expressions import Nest, Node, fold_values, reachable

# Costs are in vector instructions, which is about cycles.
_COSTS = {
    **dict.fromkeys((op.OPCODE for op in EXPENSIVE), 20),
    **{"divide": 6, "sqrt": 6, "rsqrt": 12, "power": 60, "constant": 0, "pick": 0, "fold": 0},
}
_SCATTERED_LANE = 1.5
_HORIZONTAL = 10
# Waking a thread costs about 25 microseconds.
SMALLEST_TASK = 40_000
_TASKS_PER_THREAD = 8
_WORTH_UNROLLING = 300_000
_SHORTEST_INTERIOR = 64


def is_costly(node: Node) -> bool:
    return _COSTS.get(node.op, 1) >= 20


class Loop(NamedTuple):
    """It counts `var` up to `extent`. It covers the `merged` outer variables, which stay zero."""

    var: Var
    extent: int
    merged: tuple[Var, ...] = ()

    @property
    def vars(self) -> tuple[Var, ...]:
        return (*self.merged, self.var)


class Schedule(NamedTuple):
    loops: list[Loop]
    vector: Loop | None
    lanes: int
    cost: float


class Split(NamedTuple):
    """Each task takes `block` trips of `loop`."""

    loop: Loop
    block: int

    @property
    def parts(self) -> int:
        return -(-self.loop.extent // self.block)


class Scheduler:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest = nest
        self.target = target
        self.width = target.lanes()
        self._folds: dict[Node, Schedule] = {}
        self._inside: dict[Node, list[Node]] = {}
        self.top = reachable(nest.roots(), into_folds=False)

    def for_nest(self) -> Schedule:
        nest, offsets = self.nest, [store.offset for store in self.nest.stores]
        loops = _merged(
            nest.loops, reachable(nest.roots()), offsets, [nest.ordered, nest.overlapping]
        )
        candidates = [loop for loop in loops if loop.var not in nest.ordered]
        schedule = self._choose(loops, candidates, self.top, offsets, 0)
        return schedule._replace(loops=self._reordered(schedule))

    def for_fold(self, fold: Node) -> Schedule:
        """For a fold that does not vary with the vector loop around it, and so may have its own."""
        if fold not in self._folds:
            loops = self.fold_loops(fold)
            candidates = loops if fold.detail.may_reorder else []
            overhead = trips(fold.vars) * _HORIZONTAL * len(fold.detail.results)
            self._folds[fold] = self._choose(
                loops, candidates, self.inside(fold), [], overhead, fold
            )
        return self._folds[fold]

    def fold_loops(self, fold: Node) -> list[Loop]:
        return _merged(fold.detail.loops, reachable(fold_values(fold)), [], [])

    def inside(self, fold: Node) -> list[Node]:
        """What a fold's loops compute."""
        if fold not in self._inside:
            nodes = reachable(fold_values(fold), into_folds=False)
            self._inside[fold] = [
                node for node in nodes if not node.vars.isdisjoint(fold.detail.loops)
            ]
        return self._inside[fold]

    def _choose(
        self,
        loops: list[Loop],
        candidates: Sequence[Loop],
        nodes: list[Node],
        stores: list[Index],
        overhead: float,
        fold: Node | None = None,
    ) -> Schedule:
        def cost(loop: Loop | None) -> float:
            total = self._cost(nodes, loop) + (overhead if loop else 0)
            total += sum(trips(offset.vars) * self._access_cost(offset, loop) for offset in stores)
            return total + (self._combining_cost(fold, loop) if fold else 0)

        costs = {loop: cost(loop) for loop in (*reversed(candidates), None)}
        vector = min(costs, key=costs.__getitem__)
        lanes = self._lanes(vector, nodes, costs[vector], fold) if vector else 1
        return Schedule(loops, vector, lanes, costs[vector])

    def _share(self, loop: Loop | None) -> float:
        """Instructions for each element, when `loop` is the vector loop."""
        return -(-loop.extent // self.width) / loop.extent if loop else 1

    def _access_cost(self, offset: Index, loop: Loop | None) -> float:
        stride = offset.stride(loop.var) if loop else 0
        if stride is not None and abs(stride) <= 4:
            return self._share(loop) * (2 * abs(stride) - 1) if stride else 1
        return _SCATTERED_LANE

    def _combining_cost(self, fold: Node, loop: Loop | None) -> float:
        # One accumulator is a chain of latencies.
        steps = trips(fold.vars) * trips(fold.detail.loops)
        return steps * self._share(loop) * (3 if loop is None else 1) * len(fold.detail.results)

    def _cost(self, nodes: Iterable[Node], loop: Loop | None) -> float:
        total = 0.0
        for node in nodes:
            vector = loop if loop and loop.var in node.vars else None
            if node.op == "fold" and vector:
                total += self._cost(self.inside(node), vector) + self._combining_cost(node, vector)
            elif node.op == "fold":
                total += self.for_fold(node).cost
            elif node.op == "load":
                total += trips(node.vars) * self._access_cost(node.detail.offset, vector)
            else:
                total += trips(node.vars) * _COSTS.get(node.op, 1) * self._share(vector)
        return total

    def _lanes(self, loop: Loop, nodes: list[Node], cost: float, fold: Node | None) -> int:
        """Several registers at once hide latencies, at the price of more code to compile."""
        folds = [node for node in nodes if node.op == "fold" and loop.var in node.vars]
        varying = [
            node
            for each in (nodes, *map(self.inside, folds))
            for node in each
            if loop.var in node.vars
        ]
        size = sum(_COSTS.get(node.op, 1) for node in varying)
        strides = [node.detail.offset.stride(loop.var) for node in varying if node.op == "load"]
        if any(stride not in (0, 1, -1) for stride in strides):
            factor = 1
        elif folds and size <= 8:
            factor = 8 if cost > SMALLEST_TASK else 2
        elif fold or folds:
            factor = 4 if size <= 12 else 2 if size <= 60 else 1
        else:
            factor = 2 if cost > _WORTH_UNROLLING and size <= 100 else 1
        if any(node.element.bits == 64 for node in varying):
            factor = max(factor // 2, 1)
        lanes = self.width * factor
        # A tail is a second copy of the body, so prefer a width that needs none.
        while (
            lanes > self.width
            and loop.extent % lanes
            and (loop.extent < 4 * lanes or not loop.extent % self.width)
        ):
            lanes //= 2
        return min(lanes, loop.extent)

    def _reordered(self, schedule: Schedule) -> list[Loop]:
        """In a transposition, the innermost loop should read along a cache line."""
        loops, vector = schedule.loops, schedule.vector
        is_plain = len(self.nest.stores) == 1 and not self.nest.updates and not self.nest.ordered
        if (
            vector is None
            or not is_plain
            or any(node.op == "fold" or is_costly(node) for node in self.top)
        ):
            return loops
        for offset in (node.detail.offset for node in self.top if node.op == "load"):
            if abs(offset.stride(vector.var) or 0) >= 16:
                along = [loop for loop in loops if offset.stride(loop.var) == 1]
                return [loop for loop in loops if loop not in along] + along
        return loops

    def splits(self, schedule: Schedule) -> list[Split]:
        """No reduction is ever split, so results do not depend on the number of threads."""
        nest, threads = self.nest, self.target.threads
        wanted = (
            min(int(schedule.cost // SMALLEST_TASK), threads * _TASKS_PER_THREAD)
            if threads > 1
            else 1
        )
        wanted -= wanted % threads if wanted > threads else 0
        # A task would repeat a fold, or a store, that does not vary with the loop it has a part of.
        shared = [node.vars for node in self.top if node.op == "fold"]
        shared += [store_vars(store.offset, store.value) for store in nest.stores]
        splits = []
        for loop in schedule.loops:
            if loop.var in nest.ordered | nest.overlapping or not all(
                loop.var in each for each in shared
            ):
                wanted = min(wanted, threads)
            elif wanted > 1:
                unit = max(schedule.lanes, 16) if loop == schedule.vector else 1
                unit = -(-unit // schedule.lanes) * schedule.lanes if unit > 1 else 1
                split = Split(loop, -(-loop.extent // (wanted * unit)) * unit)
                splits += [split] * (split.parts > 1)
                wanted = round(wanted / split.parts)
        return splits


class Interior(NamedTuple):
    """From `start` to `stop`, each of these bounds checks has the same verdict on every trip."""

    start: int
    stop: int
    verdicts: dict[Node, bool]


def interior(loop: Loop, nodes: Iterable[Node]) -> Interior | None:
    """The longest such stretch of the loop, if that is most of it."""
    holding = {}
    for node in nodes:
        if node.op == "within" and node.detail[0].terms == {loop.var: 1} and not loop.merged:
            index, size = node.detail
            holding[node] = range(-index.constant, size - index.constant)
    edges = {edge for each in holding.values() for edge in (each.start, each.stop)}
    cuts = sorted({0, loop.extent} | {edge for edge in edges if 0 < edge < loop.extent})
    start, stop = max(itertools.pairwise(cuts), key=lambda pair: pair[1] - pair[0])
    if not holding or loop.extent < _SHORTEST_INTERIOR or 4 * (stop - start) < 3 * loop.extent:
        return None
    return Interior(start, stop, {node: start in each for node, each in holding.items()})


def store_vars(offset: Index, value: Node) -> frozenset[Var]:
    return offset.vars | value.vars


def task_count(splits: Iterable[Split]) -> int:
    return math.prod(split.parts for split in splits)


def _merged(
    variables: Sequence[Var],
    nodes: Sequence[Node],
    offsets: Sequence[Index],
    classes: Sequence[frozenset[Var]],
) -> list[Loop]:
    """Neighbouring loops become one where everything steps through them as through one."""
    indices = (
        {*offsets, *(index for node in nodes for index in node.indices())}
        if len(variables) > 1
        else set()
    )
    pending = list(indices)
    while pending:
        inner = {
            atom.dividend for atom in pending.pop().terms if isinstance(atom, Quotient)
        } - indices
        indices |= inner
        pending += inner
    sets = {*classes, *(node.vars for node in nodes)}
    loops: list[Loop] = []
    for var in variables:
        outer = loops[-1].var if loops else None
        if (
            outer is not None
            and all((outer in each) == (var in each) for each in sets)
            and all(
                index.terms.get(outer, 0) == index.terms.get(var, 0) * var.extent
                for index in indices
            )
        ):
            loops[-1] = Loop(var, loops[-1].extent * var.extent, loops[-1].vars)
        else:
            loops.append(Loop(var, var.extent))
    return loops
