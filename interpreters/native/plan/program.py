"""Turns a fused module into steps.

It copies wherever memory could be overwritten too early: into and round loops, out of
branches, before an update in place. `buffer_sharing` then removes the copies that are not needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from hlo_dialect import ops
from hlo_dialect.computations import root
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.arguments import leaves, packed
from hlo_dialect.interpreters.native.buffers import Buffer, Home
from hlo_dialect.interpreters.native.kernels.kernel import Kernel
from hlo_dialect.interpreters.native.kernels.registry import plan_kernel
from hlo_dialect.interpreters.native.llvm.target import Target
from hlo_dialect.interpreters.native.plan.ordering import in_running_order
from hlo_dialect.interpreters.native.steps import Copy, Interpret, Jump, Label, Program, Step
from hlo_dialect.ops.base import blame, defining_op, has_side_effects
from hlo_dialect.ops.values import BarrierOp
from hlo_dialect.values.element_types import ElementType
from hlo_dialect.values.literals import ELIDED, Literal
from hlo_dialect.values.shapes import Shape, shape_of

_RENAMING = (ops.ReshapeOp, ops.CopyOp, BarrierOp)


def build_program(entry: Block, target: Target) -> Program:
    builder = _Builder(target)
    arguments = [_new_buffers(shape_of(p), None, Home.ARGUMENT) for p in entry.args]
    returned = leaves(builder.block(entry, arguments))
    results = _flat(_new_buffers(shape_of(root(entry)), defining_op(root(entry)), Home.RESULT))
    builder.copy(returned, results)
    return Program(builder.steps, _flat(tuple(arguments)), results)


def _elements(shape: Shape) -> list[ElementType]:
    return [leaf.element for leaf in shape.leaves()]


def _flat(value: Any) -> list[Buffer]:
    return leaves(value)  # type: ignore[return-value]


def _new_buffers(shape: Shape, op: ops.HloOp | None, home: Home = Home.ARENA) -> Any:
    return packed(shape, (Buffer(leaf.nbytes, home, op) for leaf in shape.leaves()))


def _constant(literal: Literal) -> Any:
    if literal.shape.is_tuple:
        return tuple(map(_constant, literal.elements))
    return Buffer.constant(
        literal.array, literal.first_element.tobytes() if literal.is_splat else None
    )


class _Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.depth = 0

    def block(self, block: Block, arguments: Sequence[Any]) -> Any:
        """Gives the root's buffers. A value is a buffer, or a tuple of values."""
        values: dict[SSAValue, Any] = dict(zip(block.args, arguments, strict=True))
        for op in in_running_order(block):
            values[op.result] = self.instruction(op, [values[operand] for operand in op.args])
        return values[root(block)]

    def copy(self, sources: Sequence[Any], targets: Sequence[Buffer]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source is not target and target.nbytes:
                self.steps.append(Copy([source], [target], depth=self.depth, op=target.op))

    def instruction(self, op: ops.HloOp, operands: list[Any]) -> Any:
        if isinstance(op, ops.TupleOp):
            return tuple(operands)
        if isinstance(op, ops.GetTupleElementOp):
            return operands[0][op.index]
        if isinstance(op, _RENAMING) and _elements(op.shape) == _elements(op.operand_shapes[0]):
            return operands[0]
        if isinstance(op, ops.ConstantOp):
            if op.literal.is_elided:
                raise blame(op, HloError(ELIDED))
            return _constant(op.literal)
        if isinstance(op, ops.LoopOp):
            return self.loop(op, operands[0])
        if isinstance(op, ops.ConditionalOp):
            return self.conditional(op, operands)
        result = _new_buffers(op.shape, op)
        if op.shape.nbytes or has_side_effects(op):
            steps = self.generated(op, operands, _flat(result))
            for step in steps or [Interpret(_flat(tuple(operands)), _flat(result))]:
                step.op, step.depth = op, self.depth
                self.steps.append(step)
        return result

    def generated(
        self, op: ops.HloOp, operands: list[Any], outputs: list[Buffer]
    ) -> Sequence[Step] | None:
        if any(isinstance(operand, tuple) for operand in operands):
            return None
        return plan_kernel(Kernel.of(op, operands, outputs, self.target))

    def loop(self, op: ops.LoopOp, init: Any) -> Any:
        state = _new_buffers(op.shape, op)
        head, body, end = Label(), Label(), Label()
        self.copy(_flat(init), _flat(state))
        self.steps.append(head)
        self.depth += 1
        self.steps += [Jump([self.block(op.condition_block(), [state])], targets=[body, end]), body]
        moves = zip(_flat(self.block(op.body_block, [state])), _flat(state), strict=True)
        # By way of temporaries, since the next state may be the old one in another order.
        changed = [(new, Buffer(old.nbytes, op=op), old) for new, old in moves if new is not old]
        self.copy([new for new, _, _ in changed], [between for _, between, _ in changed])
        self.copy([between for _, between, _ in changed], [old for _, _, old in changed])
        self.steps += [Jump(targets=[head], ends_trip=True, op=op), end]
        self.depth -= 1
        return state

    def conditional(self, op: ops.ConditionalOp, operands: list[Any]) -> Any:
        result = _new_buffers(op.shape, op)
        labels, end = [Label() for _ in op.regions], Label()
        self.steps.append(Jump([operands[0]], targets=labels))
        for label, region, operand in zip(labels, op.regions, operands[1:], strict=True):
            self.steps.append(label)
            self.copy(_flat(self.block(region.block, [operand])), _flat(result))
            self.steps.append(Jump(targets=[end]))
        self.steps.append(end)
        return result
