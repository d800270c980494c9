"""Makes `pickle` and `copy.deepcopy` work on a module of HLO ops.

xDSL links each op to the next, so both would recurse as deep as a computation is long. Here a
module becomes lists, in which values and blocks stand as numbers.
"""

from __future__ import annotations

import copyreg
from collections import defaultdict
from itertools import count
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue

from hlo_dialect.xdsl_private import nested_ops, set_name_hint


def _reduce(module: ModuleOp) -> Any:
    """The hook is for all of xDSL's modules, so it leaves those without HLO as they were."""
    if not any(op.name.startswith("hlo.") for op in nested_ops(module)):
        return module.__reduce_ex__(2)
    return _rebuild, (_flat_op(module, defaultdict(count().__next__)),)


def _flat_op(op: Operation, numbers: dict[object, int]) -> Any:
    def flat_block(block: Block) -> Any:
        arguments = [(numbers[x], x.type, x.name_hint, x.location) for x in block.args]
        return numbers[block], arguments, [_flat_op(inner, numbers) for inner in block.ops]

    return (
        (type(op), op.properties, op.attributes, op.location),
        [numbers[each] for each in (*op.operands, *op.successors)],
        [(numbers[x], x.type, x.name_hint) for x in op.results],
        [list(map(flat_block, region.blocks)) for region in op.regions],
    )


def _rebuild(flat_module: Any) -> Operation:
    numbered: dict[int, SSAValue | Block] = {}
    # Other dialects may use a value or a block above its definition, so uses are added last.
    uses: list[tuple[Operation, list[int]]] = []

    def block_of(number: int, arguments: Any, flat_ops: Any) -> Block:
        numbered[number] = block = Block(list(map(op_of, flat_ops)))
        for position, (value, mlir_type, hint, location) in enumerate(arguments):
            numbered[value] = argument = block.insert_arg(mlir_type, position, location)
            set_name_hint(argument, hint)
        return block

    def op_of(flat: Any) -> Operation:
        (op_type, properties, attributes, location), used, results, regions = flat
        op: Operation = op_type.create(
            result_types=[mlir_type for _, mlir_type, _ in results],
            properties=properties,
            attributes=attributes,
            regions=[Region([block_of(*block) for block in blocks]) for blocks in regions],
            location=location,
        )
        for result, (number, _, hint) in zip(op.results, results, strict=True):
            numbered[number] = result
            set_name_hint(result, hint)
        uses.append((op, used))
        return op

    module = op_of(flat_module)
    for op, used in uses:
        found = [numbered[number] for number in used]
        op.operands = [each for each in found if isinstance(each, SSAValue)]
        op.successors = [each for each in found if isinstance(each, Block)]
    return module


copyreg.pickle(ModuleOp, _reduce)
