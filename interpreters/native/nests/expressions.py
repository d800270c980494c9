"""What a kernel computes: a graph of scalar expressions over loop variables.

Equal expressions are one node, and each knows the variables that it varies with. That is all
it takes to compute a value once, outside the loops that it does not depend on.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hlo_dialect.analysis.affine import Index, Quotient, Runtime, Var
from hlo_dialect.analysis.index_maps import Bound
from hlo_dialect.interpreters.native.buffers import Buffer
from hlo_dialect.values.element_types import PRED, ElementType


class Node:
    """`op` is an HLO opcode, or one of these, with what `detail` holds:

    constant (bytes), load (Access), index (Index), within (Bound), fold (Fold), pick (which
    result of a fold), parameter (which operand of a fold's combiner).
    """

    __slots__ = ("args", "detail", "element", "op", "vars")

    def __init__(
        self,
        op: str,
        element: ElementType,
        args: tuple[Node, ...],
        detail: Any,
        variables: frozenset[Var],
    ) -> None:
        self.op = op
        self.element = element
        self.args = args
        self.detail = detail
        self.vars = variables

    def indices(self) -> list[Index]:
        if self.op == "load":
            return [self.detail.offset]
        if self.op == "within":
            return [self.detail[0]]
        return [self.detail] if self.op == "index" else []


class Access(NamedTuple):
    """A guarded load's first operand is its guard; memory is untouched where that fails."""

    buffer: Buffer
    offset: Index
    is_guarded: bool = False


class Fold(NamedTuple):
    """Combines values over `loops`. The node's operands are the values, then the initial ones."""

    loops: tuple[Var, ...]
    # The combiner, from the accumulators and the values to the next accumulators.
    parameters: tuple[Node, ...]
    results: tuple[Node, ...]
    may_reorder: bool
    # What each lane may start from, where the combiner has an identity.
    identity: Node | None = None


class Store(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Node


@dataclass
class Nest:
    """Stores, each done for every value of the `loops` that its offset varies with."""

    loops: tuple[Var, ...]
    stores: list[Store]
    graph: Graph
    # Whether it writes only a part of its buffers, or reads them too.
    updates: bool = False
    # Loops whose trips must run in order, and those that only threads must not share.
    ordered: frozenset[Var] = frozenset()
    overlapping: frozenset[Var] = frozenset()

    def roots(self) -> list[Node]:
        offsets = (node for store in self.stores for node in self.graph.inputs_of(store.offset))
        return [*(store.value for store in self.stores), *offsets]


@dataclass
class Graph:
    nodes: dict[Hashable, Node] = field(default_factory=dict)
    # The integer that each run-time atom of an index is clamped from.
    sources: dict[Runtime, Node] = field(default_factory=dict)

    def node(
        self,
        op: str,
        element: ElementType,
        args: Sequence[Node] = (),
        detail: Hashable = None,
        variables: frozenset[Var] = frozenset(),
    ) -> Node:
        key = (op, element, *args, detail, variables)
        if key not in self.nodes:
            if op != "fold":
                variables = variables.union(*[arg.vars for arg in args])
            self.nodes[key] = Node(op, element, tuple(args), detail, variables)
        return self.nodes[key]

    def constant(self, value: Any, element: ElementType) -> Node:
        return self.node("constant", element, (), np.asarray(value).astype(element.dtype).tobytes())

    def convert(self, node: Node, element: ElementType) -> Node:
        return node if node.element is element else self.node("convert", element, [node])

    def compare(self, left: Node, direction: str, right: int) -> Node:
        return self.node(
            "compare", PRED, [left, self.constant(right, left.element)], (direction, "PARTIAL")
        )

    def both(self, left: Node | None, right: Node | None) -> Node | None:
        """`None` is a condition that always holds."""
        return self.node("and", PRED, [left, right]) if left and right else left or right

    def select(self, condition: Node | None, if_true: Node, if_false: Node) -> Node:
        return (
            self.node("select", if_true.element, [condition, if_true, if_false])
            if condition
            else if_true
        )

    def index(self, index: Index, element: ElementType) -> Node:
        return self.node("index", element, self.inputs_of(index), index, index.vars)

    def within(self, bounds: Iterable[Bound]) -> Node | None:
        condition = None
        for index, size in bounds:
            if not index.is_within(size):
                holds = self.node("within", PRED, self.inputs_of(index), (index, size), index.vars)
                condition = self.both(condition, holds)
        return condition

    def load(
        self,
        buffer: Buffer,
        element: ElementType,
        offset: Index,
        guard: Node | None,
        pinned: Iterable[Var] = (),
    ) -> Node:
        """A load of what the kernel itself writes is `pinned` inside its loops."""
        args = [guard] * (guard is not None) + self.inputs_of(offset)
        access = Access(buffer, offset, guard is not None)
        return self.node("load", element, args, access, offset.vars.union(pinned))  # type: ignore[arg-type]

    def fold(self, fold: Fold, values: Sequence[Node], inits: Sequence[Node]) -> list[Node]:
        inside = frozenset[Var]().union(*(value.vars for value in values)).difference(fold.loops)
        variables = inside.union(*(init.vars for init in inits))
        whole = self.node("fold", PRED, [*values, *inits], fold, variables)
        return [self.node("pick", init.element, [whole], n) for n, init in enumerate(inits)]

    def inputs_of(self, index: Index) -> list[Node]:
        return [self.sources[atom] for atom in runtime_atoms(index)]


def runtime_atoms(index: Index) -> Iterator[Runtime]:
    for atom in index.terms:
        if isinstance(atom, Runtime):
            yield atom
        elif isinstance(atom, Quotient):
            yield from runtime_atoms(atom.dividend)


def fold_values(node: Node) -> tuple[Node, ...]:
    return node.args[: len(node.args) // 2]


def reachable(roots: Iterable[Node], *, into_folds: bool = True) -> list[Node]:
    """The roots and all that they are computed from."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        node = pending.pop()
        for arg in (
            node.args if into_folds or node.op != "fold" else node.args[len(node.args) // 2 :]
        ):
            if arg not in found:
                found[arg] = None
                pending.append(arg)
    return list(found)
