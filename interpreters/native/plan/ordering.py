"""An order for a computation's ops in which few arrays must be copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from xdsl.ir import Block, SSAValue

from hlo_dialect import ops
from hlo_dialect.computations import root, terminator
from hlo_dialect.ops.base import defining_op, has_side_effects, instructions


def in_running_order(block: Block) -> Iterator[ops.HloOp]:
    """The ops in order, but each that could overwrite an array is put off until it is needed.

    Others may then read the old array first, and it need not be copied for them.
    """
    rivals = _next_state(block)
    waiting: dict[SSAValue, ops.HloOp] = {}
    for op in (*instructions(block), terminator(block)):
        needed = sorted(op.operands, key=lambda operand: rivals.get(operand, 0))
        yield from (waiting.pop(operand) for operand in needed if operand in waiting)
        if isinstance(op, ops.HloOp):
            if (op.result in rivals or _is_update(op)) and not has_side_effects(op):
                waiting[op.result] = op
            else:
                yield op


def _is_update(op: ops.HloOp) -> bool:
    last = defining_op(root(op.calls.block)) if isinstance(op, ops.FusionOp) else op
    return isinstance(last, ops.DynamicUpdateSliceOp | ops.ScatterOp)


def _next_state(block: Block) -> dict[SSAValue, int]:
    """What a loop's body gives and nothing else reads, and how many of the others read its past."""
    packed = defining_op(root(block))
    if not isinstance(block.parent_op(), ops.LoopOp) or not isinstance(packed, ops.TupleOp):
        return {}
    final = {
        index: op
        for index, value in enumerate(packed.args)
        if value.has_one_use() and (op := defining_op(value))
    }
    readers = Counter(
        read.index
        for index, op in final.items()
        for read in map(defining_op, op.args)
        if isinstance(read, ops.GetTupleElementOp)
        and read.operand is block.args[0]
        and read.index != index
    )
    return {op.result: readers[index] for index, op in final.items()}
