"""The arrays of a module and what connects them, with tuples dissolved and calls opened.

Propagation and partitioning both work on this graph. A node is an op on arrays, or one array's
passage through an annotation, a loop, a branch or the border of a manual region.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.attribution import Context
from hlo_dialect.passes.spmd.methods.base import Choice
from hlo_dialect.passes.spmd.methods.menus import Menu
from hlo_dialect.passes.spmd.tiles.annotations import Annotation
from hlo_dialect.passes.spmd.tiles.axes import Axes
from hlo_dialect.passes.spmd.tiles.tilings import Tiling
from hlo_dialect.values.shapes import Shape


class Value:
    """An array or a token."""

    __slots__ = (
        *("cost", "hint", "limit", "manual", "needs", "port"),
        *("producer", "runs", "shape", "uses"),
    )
    # From the planner: how many uses need each tiling, and what it costs to give them all.
    needs: dict[Tiling, int]
    cost: float

    def __init__(self, shape: Shape, manual: Axes, whole: Tiling, producer: Node) -> None:
        self.shape, self.manual = shape, manual
        # How often it is computed in one run of the module.
        self.runs = producer.runs
        # Which of the node's outputs it is.
        self.producer, self.port = producer, len(producer.outputs)
        producer.outputs.append(self)
        self.uses: list[Use] = []
        # Its tiling as propagation has it, and what the user allows that to be.
        self.hint = whole
        self.limit: Annotation | None = None

    @property
    def given(self) -> Tiling:
        return self.producer.choice.gives[self.port]


class Use(NamedTuple):
    node: Node
    port: int

    @property
    def value(self) -> Value:
        return self.node.inputs[self.port]

    @property
    def need(self) -> Tiling:
        return self.node.choice.needs[self.port]


class Node:
    """`source` is the instruction or the parameter that it stands for, or is a part of."""

    __slots__ = (
        *("choice", "context", "enclosure", "frozen", "inputs", "menu"),
        *("natural", "number", "outputs", "remade", "runs", "source"),
    )
    # From the planner: what it chose, and what follows from propagation alone.
    choice: Choice
    natural: Choice

    def __init__(
        self, source: SSAValue, context: Context, menu: Menu, runs: float, number: int
    ) -> None:
        self.source, self.context, self.menu, self.runs = source, context, menu, runs
        self.number = number
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        # The one that it leads into or out of.
        self.enclosure: Enclosure | None = None
        # The ports that propagation must not change through it.
        self.frozen: Container[int] = ()
        # If each reader gets a copy of it: how many nodes such a copy has.
        self.remade = 0

    def read(self, value: Value) -> Use:
        use = Use(self, len(self.inputs))
        self.inputs.append(value)
        value.uses.append(use)
        return use


@dataclass(eq=False)
class Body:
    """A computation. Each of its lists has an entry for each leaf."""

    block: Block
    parameters: list[Value] = field(default_factory=list)
    steps: list[Node | Enclosure] = field(default_factory=list)
    returned: list[Use] = field(default_factory=list)


@dataclass(eq=False)
class Enclosure:
    """An op that stays as it is around its arrays, whichever way each is tiled.

    That is a loop, a branch, a call that must not be inlined, a barrier or an all-reduce.
    """

    op: ops.HloOp
    operands: list[Use] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    links: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Dataflow:
    entry: Body
    # Each before those that read it, but for the links of loops.
    nodes: list[Node] = field(default_factory=list)
    # Those that must run whether or not anything reads them.
    roots: list[Node | Enclosure] = field(default_factory=list)
    # The leaves of each instruction and parameter, once for each call of its function.
    leaves: list[tuple[SSAValue, list[Value]]] = field(default_factory=list)
    # Those that compute nothing that is used, but are there to steer propagation.
    advisers: list[Node] = field(default_factory=list)

    def needed_by(self, steps: Iterable[Node | Enclosure]) -> set[Node | Enclosure]:
        live: set[Node | Enclosure] = set()
        pending = list(steps)
        while pending:
            if (step := pending.pop()) in live:
                continue
            live.add(step)
            if isinstance(step, Enclosure):
                pending += step.links
            else:
                pending += [value.producer for value in step.inputs]
                pending += [step.enclosure] if step.enclosure else []
        return live

    def drop_dead_nodes(self) -> None:
        live = self.needed_by(self.roots)
        for value in {value for node in self.nodes if node not in live for value in node.inputs}:
            value.uses = [use for use in value.uses if use.node in live]
        self.nodes = [node for node in self.nodes if node in live]
        bodies = [body for step in live if isinstance(step, Enclosure) for body in step.bodies]
        for body in (self.entry, *bodies):
            body.steps = [step for step in body.steps if step in live]
