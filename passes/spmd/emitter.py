"""Writing the planned graph as the program of one device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Region, SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import function_of
from hlo_dialect.computations import (
    computation_name,
    functions,
    root,
    set_computation_name,
)
from hlo_dialect.passes.editing.rewriting import is_dead
from hlo_dialect.passes.spmd.methods.base import with_leaves
from hlo_dialect.passes.spmd.methods.foreign import from_device, with_local_shapes
from hlo_dialect.passes.spmd.moves.program import Program
from hlo_dialect.passes.spmd.moves.resharder import Resharder
from hlo_dialect.passes.spmd.plan.dataflow import Body, Enclosure, Node, Use, Value
from hlo_dialect.passes.spmd.plan.reasons import Reasons, summing_node
from hlo_dialect.passes.spmd.plan.tracing import Tracer
from hlo_dialect.passes.spmd.tiles.tilings import Tiling
from hlo_dialect.values.shapes import Shape, shape_of
from hlo_dialect.xdsl_private import append, ops_in, set_name_hint


class Emitter:
    def __init__(self, tracer: Tracer, resharder: Resharder, reasons: Reasons, p: Program) -> None:
        self.resharder, self.reasons, self.p = resharder, reasons, p
        # The new functions, for the calls that stay.
        self.functions: list[FuncOp] = []
        self._taken = {function.sym_name.data for function in functions(tracer.module)}
        self._tiles: dict[Value, SSAValue] = {}
        self._moved: dict[tuple[Value, Tiling], SSAValue] = {}

    def computation(self, body: Body) -> tuple[Block, SSAValue]:
        """A new block without its terminator, and its root."""
        tiles = _tile_shapes(body.parameters)
        shapes = [with_leaves(shape_of(each), tiles) for each in body.block.args]
        block, p = Block(arg_types=[shape.type for shape in shapes]), self.p
        for old, new in zip(body.block.args, block.args, strict=True):
            set_name_hint(new, old.name_hint)
            new.location = old.location
        with p.inside(block):
            p.origin = None
            leaves = [leaf for each in block.args for leaf in p.unpack(each)]
            for value, tile in zip(body.parameters, leaves, strict=True):
                self._tiles[value] = self._on_every_device(value, tile)
            for step in body.steps:
                self._enclosure(step) if isinstance(step, Enclosure) else self._node(step)
            returned = [self._operand(use) for use in body.returned]
            p.origin = None
            result = p.pack(shape_of(root(body.block)), iter(returned))
        _erase_unused(block, result)
        return block, result

    def _on_every_device(self, value: Value, tile: SSAValue) -> SSAValue:
        """An argument may be on one device alone."""
        if value.producer.enclosure or not value.limit or value.limit.device is None:
            return tile
        self.p.explain = partial(self.reasons.of_method, value.producer)
        return from_device(self.p, tile, value.limit.device) if value.uses else tile

    def _operand(self, use: Use) -> SSAValue:
        value, need = use.value, use.need
        if need is value.given:
            return self._tiles[value]
        if (value, need) not in self._moved:
            given = value.given
            supply = self.resharder.supply(value.shape, value.manual, given, frozenset(value.needs))
            source = supply.sources[need]
            earlier = (each for each in value.uses if each.need is source)
            x = self._tiles[value] if source is given else self._operand(next(earlier))
            cause = summing_node(value, source.pending) if source.pending else use.node
            self._attribute_to(cause)
            self.p.explain = partial(self.reasons.of_move, use, source)
            way = self.resharder.way(value.shape, value.manual, source, need)
            self._moved[value, need] = self.p.once((x, way), lambda: way.follow(self.p, x))
        return self._moved[value, need]

    def _attribute_to(self, node: Node) -> None:
        op = node.source.owner
        self.p.origin = op if isinstance(op, ops.HloOp) else None

    def _node(self, node: Node) -> None:
        p, choice = self.p, node.choice
        operands = [self._operand(Use(node, port)) for port in range(len(node.inputs))]
        self._attribute_to(node)
        p.varying, p.explain = choice.varying, partial(self.reasons.of_method, node)
        emit = partial(choice.method.emit, p, node.source.owner, choice, operands)  # type: ignore[arg-type]
        tiles = p.once((node.source, choice, *operands), emit) if node.remade else emit()
        self._tiles.update(zip(node.outputs, tiles, strict=True))

    def _enclosure(self, around: Enclosure) -> None:
        p, op = self.p, around.op
        leaves = [self._operand(use) for use in around.operands]
        p.origin, left = op, iter(leaves)
        operands = [p.pack(shape, left) for shape in op.operand_shapes]
        shape = with_leaves(op.shape, _tile_shapes(around.results))
        if isinstance(op, ops.CallOp):
            name = self._function(op.to_apply, around.bodies[0])
            result = p.local(op, operands, shape, to_apply=name)
        else:
            result = p.local(op, operands, shape, list(map(self._region, around.bodies)) or None)
            with_local_shapes(result, leaves)
        self._tiles.update(zip(around.results, p.unpack(result), strict=True))

    def _region(self, body: Body) -> Region:
        block, result = self.computation(body)
        append(block, ops.ReturnOp(result))
        if name := computation_name(body.block):
            set_computation_name(block, name)
        return Region(block)

    def _function(self, stem: str, body: Body) -> str:
        name = next(x for n in count() if (x := f"{stem}.tile.{n}") not in self._taken)
        self._taken.add(name)
        self.functions.append(function_of(name, *self.computation(body), private=True))
        return name


def _erase_unused(block: Block, result: SSAValue) -> None:
    """Methods make fills and offsets before they know whether any tile needs them."""
    for op in reversed(ops_in(block)):
        if isinstance(op, ops.HloOp) and op.result is not result and is_dead(op):
            block.erase_op(op)


def _tile_shapes(values: list[Value]) -> Iterator[Shape]:
    return (value.given.tile(value.shape) for value in values)
