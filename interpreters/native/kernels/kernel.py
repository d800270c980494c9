"""What each kind of kernel is asked to plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.computations import root
from hlo_dialect.interpreters.native.buffers import Buffer
from hlo_dialect.interpreters.native.llvm.arithmetic import has_arithmetic, is_generated
from hlo_dialect.interpreters.native.llvm.target import Target
from hlo_dialect.ops.base import defining_op, instructions
from hlo_dialect.xdsl_private import nested_ops


class Kernel(NamedTuple):
    """An instruction, with a buffer for each of its operands and for each array in its result."""

    op: ops.HloOp
    operands: Sequence[Buffer]
    outputs: Sequence[Buffer]
    target: Target
    # Seen from inside, if it is a fusion: its ops, its results, and the buffers of its inputs.
    body: list[ops.HloOp]
    results: list[SSAValue]
    buffers: Mapping[SSAValue, Buffer]

    @staticmethod
    def of(
        op: ops.HloOp, operands: Sequence[Buffer], outputs: Sequence[Buffer], target: Target
    ) -> Kernel:
        body = [op]
        results: list[SSAValue] = [op.result]
        inputs: Sequence[SSAValue] = op.args
        if isinstance(op, ops.FusionOp):
            block = op.calls.block
            body, results, inputs = instructions(block), [root(block)], block.args
            if isinstance(packed := defining_op(results[0]), ops.TupleOp):
                body.remove(packed)
                results = list(packed.args)
        buffers = dict(zip(inputs, operands, strict=True))
        return Kernel(op, operands, outputs, target, body, results, buffers)


def has_scalar_code(op: ops.HloOp, target: Target) -> bool:
    """Whether there is code for each element type and element-wise op, in it and its callees."""
    if isinstance(op, ops.ElementwiseOp) and not has_arithmetic(op):
        return False
    if isinstance(op, ops.ConstantOp) and (op.literal.is_elided or op.shape.is_tuple):
        return False
    leaves = (
        leaf for shape in (op.shape, *op.operand_shapes) for leaf in shape.elements or [shape]
    )
    return all(is_generated(leaf.element, target) for leaf in leaves) and all(
        has_scalar_code(inner, target)
        for block in op.called_blocks()
        for inner in nested_ops(block)
        if isinstance(inner, ops.HloOp) and (inner.callees() or not inner.regions)
    )
