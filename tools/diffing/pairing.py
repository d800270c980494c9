"""Which nodes of two graphs correspond.

Pairs begin where there is little doubt, and spread along the edges, the surest first. So a change
does not hide what follows it: the product after a new activation is found again by its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import TypeAlias

from hlo_dialect.attributes import HloAttr
from hlo_dialect.computations import attributes_of, name_of
from hlo_dialect.tools.diffing.structure import PARAMETER, Graph, Label

UNPAIRED = -1
# Each operand of a wide tuple proposes it, and to consult all each time would take quadratic time.
_MOST_CONSULTED = 8
# What tells a node from the others of its graph, or "" if it is not to be paired that way.
_Key: TypeAlias = Callable[[Graph, int], Hashable]
# How alike two labels are, and then how well the operands of two nodes agree. Less is surer.
_SAME_LABEL, _SAME_DIMENSIONS, _SAME_OPCODE, _SAME_SHAPE = range(4)
_ALL_AGREE, _SOME_AGREE, _NONE_KNOWN, _ONLY_WEIGHTS_AGREE, _SOME_DISAGREE = range(5)


class Pairing:
    """`to_new[node]` and `to_old[node]` give a node's partner, or `UNPAIRED`."""

    def __init__(self, old: Graph, new: Graph, labels: Sequence[Label]) -> None:
        self.old, self.new, self._labels = old, new, labels
        self.to_new = [UNPAIRED] * len(old.values)
        self.to_old = [UNPAIRED] * len(new.values)
        self._fresh: list[tuple[int, int]] = []
        self._candidates: list[tuple[int, int, int, int]] = []
        self._op_names: dict[int, str] = {}

    def run(self, parameters: Iterable[tuple[int, int]], *, trusts_names: bool) -> None:
        """`parameters` are pairs that are known already."""
        old, new = self.old, self.new
        if not trusts_names and _is_edited_in_place(old, new):
            self.to_new, self.to_old = [*range(len(old.values))], [*range(len(new.values))]
            return
        for a, b in parameters:
            self._pair(a, b)
        if trusts_names:
            self._pair_by(lambda graph, x: (name_of(graph.values[x]), graph.labels[x]))
        self._pair_equal_values()
        self._pair_by(lambda graph, x: self._op_name(graph, x) and self._labelled(graph, x))
        for a, b in zip(old.roots, new.roots, strict=False):
            self._propose(a, b)
        self._spread()
        self._pair_equal_values(in_order=True)
        self._spread()
        for key in (self._labelled, self._outlined):
            self._pair_by(key)
            self._spread()
        for a, b in zip(old.parameters, new.parameters, strict=False):
            self._propose(a, b)
        self._spread()

    def _pair(self, a: int, b: int) -> None:
        if self.to_new[a] == self.to_old[b] == UNPAIRED:
            self.to_new[a], self.to_old[b] = b, a
            self._fresh.append((a, b))

    def _pair_onwards(self, a: int, b: int) -> None:
        """Where nothing changed, the nodes of both graphs follow each other in the same order."""
        old, new, to_new, to_old = self.old, self.new, self.to_new, self.to_old
        self._pair(a, b)
        partner_of = to_new.__getitem__
        for x, y in zip(range(a + 1, len(to_new)), range(b + 1, len(to_old)), strict=False):
            is_free = to_new[x] == to_old[y] == UNPAIRED and old.labels[x] == new.labels[y]
            if not (is_free and tuple(map(partner_of, old.operands[x])) == new.operands[y] != ()):
                return
            self._pair(x, y)

    def _pair_by(self, key: _Key) -> None:
        old = [(key(self.old, node), node) for node in unpaired(self.to_new)]
        new = [(key(self.new, node), node) for node in unpaired(self.to_old)]
        for a, b in unique_pairs(old, new):
            self._pair(a, b)

    def _labelled(self, graph: Graph, node: int) -> Hashable:
        return graph.labels[node], self._op_name(graph, node)

    def _outlined(self, graph: Graph, node: int) -> Hashable:
        label = self._labels[graph.labels[node]]
        return label.opcode, label.shape.dims, self._op_name(graph, node)

    def _op_name(self, graph: Graph, node: int) -> str:
        metadata = attributes_of(graph.values[node]).get("metadata")
        if not isinstance(metadata, HloAttr):
            return ""
        if (name := self._op_names.get(id(metadata))) is None:
            name = self._op_names[id(metadata)] = metadata.data.get("op_name", "")
        return name

    def _pair_equal_values(self, *, in_order: bool = False) -> None:
        """Those that compute the same from paired nodes. Duplicates wait, unless `in_order`."""
        numbers: dict[Hashable, int] = {}
        sides = []
        for graph, partners in ((self.old, self.to_new), (self.new, self.to_old)):
            # A pair goes by its old node, and other values by negative numbers.
            known = list(range(len(partners)) if graph is self.old else partners)
            seen: dict[int, int] = {}
            keyed = []
            for node in unpaired(partners):
                key = (graph.labels[node], *map(known.__getitem__, graph.operands[node]))
                known[node] = number = numbers.setdefault(key, ~len(numbers))
                seen[number] = seen.get(number, 0) + in_order
                keyed.append(((number, seen[number]), node))
            sides.append(keyed)
        for a, b in unique_pairs(*sides):
            self._pair(a, b)

    def _spread(self) -> None:
        while self._fresh or self._candidates:
            while self._fresh:
                self._propose_around(*self._fresh.pop())
            if self._candidates:
                self._pair(*heappop(self._candidates)[2:])

    def _propose_around(self, a: int, b: int) -> None:
        old, new, to_new, to_old = self.old, self.new, self.to_new, self.to_old
        before, after = old.operands[a], new.operands[b]
        if old.labels[a] == new.labels[b] or len(before) == len(after):
            for x, y in zip(before, after, strict=False):
                if to_new[x] == UNPAIRED:
                    self._propose(x, y)
        if old.labels[a] != new.labels[b]:
            self._propose_among(before, after)
        users = old.users[a]
        if len(users) == 1 and to_new[users[0]] != UNPAIRED:
            return
        if users := [x for x in users if to_new[x] == UNPAIRED]:
            others = [y for y in new.users[b] if to_old[y] == UNPAIRED]
            if len(users) == len(others) == 1:
                self._propose(users[0], others[0])
            elif others:
                self._propose_among(users, others)

    def _propose_among(self, old: Sequence[int], new: Sequence[int]) -> None:
        """Those that are the only ones with their label, or else with their opcode."""
        before = {x: self.old.labels[x] for x in old if self.to_new[x] == UNPAIRED}
        after = {y: self.new.labels[y] for y in new if self.to_old[y] == UNPAIRED}
        sides = [(x, node) for node, x in before.items()], [(y, node) for node, y in after.items()]
        pairs = [*unique_pairs(*sides)]
        if len(pairs) < min(len(before), len(after)):
            by_opcode = ([(self._labels[x].opcode, node) for x, node in side] for side in sides)
            pairs += unique_pairs(*by_opcode)
        for a, b in pairs:
            self._propose(a, b)

    def _propose(self, a: int, b: int) -> None:
        if not self.to_new[a] == self.to_old[b] == UNPAIRED:
            return
        agreement = self._agreement(a, b)
        likeness = self._likeness(self.old.labels[a], self.new.labels[b], agreement)
        if (likeness, agreement) == (_SAME_LABEL, _ALL_AGREE):
            self._pair_onwards(a, b)
        elif likeness is not None:
            heappush(self._candidates, (likeness, agreement, a, b))

    def _agreement(self, a: int, b: int) -> int:
        before, after = self.old.operands[a], self.new.operands[b]
        agreeing, disagrees = [], False
        for x, y in zip(before[:_MOST_CONSULTED], after, strict=False):
            if self.to_new[x] == y:
                agreeing.append(x)
            elif self.to_new[x] != UNPAIRED or self.to_old[y] != UNPAIRED:
                disagrees = True
            elif not self.old.operands[x] and self.old.labels[x] == self.new.labels[y]:
                agreeing.append(x)  # Equal constants, which only their users tell apart.
        if disagrees:
            is_weighted = any(
                self._labels[self.old.labels[x]].opcode == PARAMETER for x in agreeing
            )
            return _ONLY_WEIGHTS_AGREE if is_weighted else _SOME_DISAGREE
        if len(agreeing) == len(before) == len(after):
            return _ALL_AGREE
        return _SOME_AGREE if agreeing else _NONE_KNOWN

    def _likeness(self, first: int, second: int, agreement: int) -> int | None:
        """None if one should rather be called removed, and the other added."""
        if first == second:
            return _SAME_LABEL
        old, new = self._labels[first], self._labels[second]
        if old.opcode != new.opcode:
            is_swap = agreement == _ALL_AGREE and PARAMETER not in (old.opcode, new.opcode)
            return _SAME_SHAPE if is_swap and old.shape == new.shape else None
        if old.shape.dims == new.shape.dims:
            return _SAME_DIMENSIONS
        return None if agreement == _SOME_DISAGREE else _SAME_OPCODE


def _is_edited_in_place(old: Graph, new: Graph) -> bool:
    """Whether the edges are the same, as when only shapes change, and no label has moved."""
    if (old.operands, old.parameters) != (new.operands, new.parameters):
        return False
    unequal = {(a, b) for a, b in zip(old.labels, new.labels, strict=True) if a != b}
    return {a for a, _ in unequal}.isdisjoint(b for _, b in unequal)


def unpaired(partners: Sequence[int]) -> list[int]:
    return [node for node, partner in enumerate(partners) if partner == UNPAIRED]


def unique_pairs(
    old: Iterable[tuple[Hashable, int]], new: Iterable[tuple[Hashable, int]]
) -> Iterator[tuple[int, int]]:
    """From keys and nodes: the nodes of each key that each side has exactly once."""
    before, after = _only_nodes(old), _only_nodes(new)
    for key, a in before.items():
        if a != UNPAIRED and (b := after.get(key, UNPAIRED)) != UNPAIRED:
            yield a, b


def _only_nodes(keyed: Iterable[tuple[Hashable, int]]) -> dict[Hashable, int]:
    nodes: dict[Hashable, int] = {}
    for key, node in keyed:
        if key != "":
            nodes[key] = UNPAIRED if key in nodes else node
    return nodes
