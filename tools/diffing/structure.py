"""Computations as graphs of numbers, in which names and the order of the text play no part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, BlockArgument, SSAValue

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
    def parameter_numbers(self) -> list[int]:
        return [cast(BlockArgument, self.values[node]).index for node in self.parameters]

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
        # Until they are put in order, nodes go by their places in the text.
        values: list[SSAValue] = list(block.args)
        places = {id(value): place for place, value in enumerate(values)}
        labels = [self._label(PARAMETER, each, attributes_of(each), ()) for each in values]
        inputs: list[Sequence[int]] = [()] * len(values)
        called: dict[int, Sequence[Graph]] = {}
        awaited: defaultdict[int, list[int]] = defaultdict(list)
        for place, op in enumerate(ops_in(block)[:-1], len(values)):
            if not isinstance(op, ops.HloOp):
                raise HloError(f"{op.name} is not HLO, so it cannot be compared", op=op)
            value, attributes = op.result, op.attributes
            operands = [places[id(each)] for each in operands_of(op)]
            fingerprints: tuple[int, ...] = ()
            if op.regions or op.callees():
                called[place] = graphs = self._called_by(op)
                fingerprints = tuple([each.fingerprint for each in graphs])
                if isinstance(op, ops.FusionOp):
                    operands = [operands[number] for number in graphs[0].parameter_numbers]
            if "control_predecessors" in attributes:
                waits = get_attribute(value, "control_predecessors")
                operands += sorted((x for n in waits for x in awaited[n]), key=labels.__getitem__)
            if "control_id" in attributes:
                awaited[get_attribute(value, "control_id")].append(place)
            named = {**op.properties, **attributes} if op.properties else attributes
            places[id(value)] = place
            values.append(value)
            labels.append(self._label(op.opcode, value, named, fingerprints))
            inputs.append(operands)

        returned = [places[id(each)] for each in operands_of(terminator(block))]
        nodes = _canonical_order(returned, inputs, labels)
        node_of = nodes.__getitem__
        parameters = tuple(map(node_of, range(len(block.args))))
        content = (
            tuple(map(labels.__getitem__, nodes)),
            tuple([tuple(map(node_of, inputs[place])) for place in nodes]),
            tuple(map(node_of, returned)),
            tuple(sorted(parameters)) if reorders else parameters,
        )
        fingerprint = self.numbering.of_computation(content)
        callees = {nodes[place]: graphs for place, graphs in called.items()}
        return Graph(block, [values[place] for place in nodes], *content, fingerprint, callees)

    def _called_by(self, op: ops.HloOp) -> list[Graph]:
        """Without any that the text left out."""
        reorders = isinstance(op, ops.FusionOp)
        graphs = [self._graph(region.block, reorders=reorders) for region in op.regions]
        return graphs + [self._functions[x] for x in op.callees() if x in self._functions]

    def _label(
        self, opcode: str, value: SSAValue, named: Mapping[str, Attribute], callees: tuple[int, ...]
    ) -> int:
        """The reader interns types and attributes, which saves hashing most of them."""
        key: list[Hashable] = [opcode, id(value.type), callees]
        for name in named:
            if name not in IGNORED_ATTRIBUTES:
                key += name, id(named[name])
        if (number := self._by_identity.get(identity := tuple(key))) is None:
            attributes = frozenset(
                (name, attribute)
                for name, attribute in named.items()
                if name not in IGNORED_ATTRIBUTES
                and not (callees and isinstance(attribute, CalleeAttr | CalleesAttr))
            )
            label = Label(opcode, shape_of(value), attributes, callees)
            number = self._by_identity[identity] = self.numbering.of_label(label)
        return number


def _canonical_order(
    roots: Sequence[int], inputs: Sequence[Sequence[int]], labels: Sequence[int]
) -> dict[int, int]:
    """The node for each place: depth first from the roots, then from whatever they do not need."""
    nodes: dict[int, int] = {}

    def visit(starts: Sequence[int]) -> None:
        path, pending = [], [iter(starts)]
        while pending:
            for place in pending[-1]:
                if place not in nodes:
                    path.append(place)
                    pending.append(iter(inputs[place]))
                    break
            else:
                pending.pop()
                if path:
                    nodes[path.pop()] = len(nodes)

    visit(roots)
    if len(nodes) < len(inputs):
        # Hashes of integers are the same in every process.
        hashes = dict(nodes)
        unneeded = [place for place in range(len(inputs)) if place not in nodes]
        for place in unneeded:
            hashes[place] = hash((labels[place], *map(hashes.__getitem__, inputs[place])))
        visit(sorted(unneeded, key=hashes.__getitem__))
    return nodes
