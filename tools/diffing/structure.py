"""Computations as graphs of numbers, in which names and the order of the text play no part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.call_graph import callee_graph, callees_first
from hlo_dialect.attributes import CalleeAttr, CalleesAttr, LiteralAttr
from hlo_dialect.computations import attributes_of, entry, get_attribute, terminator
from hlo_dialect.errors import HloError
from hlo_dialect.structure import PROVENANCE
from hlo_dialect.values.shapes import Shape, shape_of
from hlo_dialect.xdsl_private import operands_of, ops_in

# Control edges become operands, as their ids depend on the order of the text.
IGNORED_ATTRIBUTES = PROVENANCE | {"control_id", "control_predecessors"}
PARAMETER = "parameter"


class Label(NamedTuple):
    """All that an instruction is, apart from its operands, its name and its metadata."""

    opcode: str
    shape: Shape
    attributes: frozenset[tuple[str, Attribute]]
    # The fingerprints of its computations.
    callees: tuple[int, ...] = ()


class Numbering:
    """Equal labels, and equal computations, get equal numbers in all modules that share this."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self._labels: dict[Label, int] = {}
        self._fingerprints: dict[Hashable, int] = {}

    def of_label(self, label: Label) -> int:
        number = self._labels.setdefault(label, len(self.labels))
        if number == len(self.labels):
            self.labels.append(label)
        return number

    def of_computation(self, content: Hashable) -> int:
        return self._fingerprints.setdefault(content, len(self._fingerprints))


@dataclass(eq=False)
class Graph:
    """One computation. A *node* is a position in these lists, and comes after its operands."""

    block: Block
    values: list[SSAValue]
    labels: Sequence[int]
    operands: Sequence[tuple[int, ...]]
    roots: tuple[int, ...]
    # The node of each parameter, in the order of the caller's `operands`.
    parameters: tuple[int, ...]
    # Equal for computations that are the same, node for node.
    fingerprint: int
    callees: Mapping[int, Sequence[Graph]]

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.values]
        for node, operands in enumerate(self.operands):
            for operand in operands:
                users[operand].append(node)
        return users

    @property
    def is_region(self) -> bool:
        return isinstance(self.block.parent_op(), ops.HloOp)

    def with_regions(self, nodes: Iterable[int] | None = None) -> Iterator[tuple[Graph, int]]:
        """Those nodes, or all, and what is in their regions. Functions are not entered."""
        for node in range(len(self.values)) if nodes is None else nodes:
            yield self, node
            for inner in self.callees.get(node, ()):
                if inner.is_region:
                    yield from inner.with_regions()


class Structure:
    """The graphs of a module."""

    def __init__(self, module: ModuleOp, numbering: Numbering) -> None:
        self.module, self.numbering = module, numbering
        self._by_identity: dict[Hashable, int] = {}
        self._functions: dict[str, Graph] = {}
        for function in callees_first(callee_graph(module)):
            if function.body.blocks:
                self._functions[function.sym_name.data] = self._graph(function.body.block)
        start = entry(module)
        self.functions = list(self._functions.values())
        self.entry = next(each for each in self.functions if each.block is start)

    @property
    def has_elided_constants(self) -> bool:
        """Any two that were dumped as `{...}` look equal."""
        labels = (self.numbering.labels[number] for number in self._by_identity.values())
        attributes = (attribute for label in labels for _, attribute in label.attributes)
        return any(isinstance(each, LiteralAttr) and each.data.is_elided for each in attributes)

    def instructions(self) -> Iterator[tuple[SSAValue, int]]:
        """Each with the number of its label."""
        for function in self.functions:
            for graph, node in function.with_regions():
                yield graph.values[node], graph.labels[node]

    def _graph(self, block: Block, *, reorders: bool = False) -> Graph:
        """With `reorders`, the parameters are taken in the order in which they are first used.

        That is for fusions, whose operands XLA lists in whatever order it fused them.
        """
        labels: dict[SSAValue, int] = {}
        inputs: dict[SSAValue, Sequence[SSAValue]] = dict.fromkeys(block.args, ())
        called: dict[SSAValue, Sequence[Graph]] = {}
        for parameter in block.args:
            labels[parameter] = self._label(PARAMETER, parameter, attributes_of(parameter), ())
        awaited: defaultdict[int, list[SSAValue]] = defaultdict(list)
        for op in ops_in(block)[:-1]:
            if not isinstance(op, ops.HloOp):
                raise HloError(f"{op.name} is not HLO, so it cannot be compared", op=op)
            value, operands, attributes = op.result, operands_of(op), op.attributes
            fingerprints: tuple[int, ...] = ()
            if op.regions or op.callees():
                called[value] = graphs = self._called_by(op)
                fingerprints = tuple([each.fingerprint for each in graphs])
                if isinstance(op, ops.FusionOp):
                    operands = _in_order_of(graphs[0], operands)
            if "control_predecessors" in attributes:
                waits = get_attribute(value, "control_predecessors")
                earlier = (each for number in waits for each in awaited[number])
                operands = [*operands, *sorted(earlier, key=labels.__getitem__)]
            if "control_id" in attributes:
                awaited[get_attribute(value, "control_id")].append(value)
            named = {**op.properties, **attributes} if op.properties else attributes
            labels[value] = self._label(op.opcode, value, named, fingerprints)
            inputs[value] = operands

        returned = operands_of(terminator(block))
        nodes = _canonical_order(returned, inputs, labels)
        node_of = nodes.__getitem__
        parameters = tuple(map(node_of, block.args))
        content = (
            tuple(map(labels.__getitem__, nodes)),
            tuple([tuple(map(node_of, inputs[value])) for value in nodes]),
            tuple(map(node_of, returned)),
            tuple(sorted(parameters)) if reorders else parameters,
        )
        callees = {nodes[value]: graphs for value, graphs in called.items()}
        return Graph(block, [*nodes], *content, self.numbering.of_computation(content), callees)

    def _called_by(self, op: ops.HloOp) -> list[Graph]:
        """Without any that the text left out."""
        reorders = isinstance(op, ops.FusionOp)
        graphs = [self._graph(region.block, reorders=reorders) for region in op.regions]
        return graphs + [self._functions[x] for x in op.callees() if x in self._functions]

    def _label(
        self, opcode: str, value: SSAValue, named: Mapping[str, Attribute], callees: tuple[int, ...]
    ) -> int:
        """The reader interns types and attributes, which saves hashing most of them."""
        kept = [(name, id(each)) for name, each in named.items() if name not in IGNORED_ATTRIBUTES]
        key = (opcode, id(value.type), callees, *kept)
        if (number := self._by_identity.get(key)) is None:
            attributes = frozenset(
                (name, named[name])
                for name, _ in kept
                if not (callees and isinstance(named[name], CalleeAttr | CalleesAttr))
            )
            label = Label(opcode, shape_of(value), attributes, callees)
            number = self._by_identity[key] = self.numbering.of_label(label)
        return number


def _in_order_of(callee: Graph, operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
    given: dict[SSAValue, SSAValue] = dict(zip(callee.block.args, operands, strict=True))
    return [given[callee.values[node]] for node in callee.parameters]


def _canonical_order(
    roots: Sequence[SSAValue],
    inputs: Mapping[SSAValue, Sequence[SSAValue]],
    labels: Mapping[SSAValue, int],
) -> dict[SSAValue, int]:
    """Depth first from the roots, then from whatever they do not need."""
    nodes: dict[SSAValue, int] = {}

    def visit(starts: Sequence[SSAValue]) -> None:
        path, pending = [], [iter(starts)]
        while pending:
            for value in pending[-1]:
                if value not in nodes:
                    path.append(value)
                    pending.append(iter(inputs[value]))
                    break
            else:
                pending.pop()
                if path:
                    nodes[path.pop()] = len(nodes)

    visit(roots)
    if len(nodes) < len(inputs):
        # Hashes of integers are the same in every process.
        hashes = dict(nodes)
        unneeded = [value for value in inputs if value not in nodes]
        for value in unneeded:
            hashes[value] = hash((labels[value], *map(hashes.__getitem__, inputs[value])))
        visit(sorted(unneeded, key=hashes.__getitem__))
    return nodes
