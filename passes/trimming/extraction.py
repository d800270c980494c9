"""Cuts one computation, or one instruction and what feeds it, out as a module of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import function_of
from hlo_dialect.computations import (
    attributes_of,
    computation_name,
    computations,
    enclosing_module,
    functions,
    get_attribute,
    name_of,
    nested_blocks,
    root,
    set_attribute,
    set_parameter_attributes,
    terminator,
)
from hlo_dialect.errors import HloError, require, suggestion
from hlo_dialect.ops.base import blame, defining_op, instructions
from hlo_dialect.passes.base import HloPass
from hlo_dialect.passes.simplify.dce import erase_uncalled_functions
from hlo_dialect.spelling import STACK_FRAMES
from hlo_dialect.structure import ValueMap, clone_op
from hlo_dialect.xdsl_private import append, set_name_hint

# Module attributes that still hold for a part of it.
_KEPT = (STACK_FRAMES, "hlo.replica_count", "hlo.num_partitions", "hlo.frontend_attributes")


def find_computation(module: ModuleOp, name: str) -> Block:
    by_name = {computation_name(block) or "": block for block in computations(module)}
    if (name := name.removeprefix("%")) not in by_name:
        raise HloError(f"the module has no computation '{name}'{suggestion(name, by_name)}")
    return by_name[name]


def find_instruction(module: ModuleOp, name: str, within: Block | None = None) -> SSAValue:
    """An op's result, or a parameter. If several have the name, that of the last function."""
    by_name: dict[str, SSAValue] = {}
    for function in reversed(functions(module)):
        for block in nested_blocks(function):
            if within in (None, block):
                for value in (*block.args, *(op.result for op in instructions(block))):
                    by_name.setdefault(name_of(value) or "", value)
    if (name := name.removeprefix("%")) not in by_name:
        raise HloError(f"the module has no instruction '{name}'{suggestion(name, by_name)}")
    return by_name[name]


def module_from(
    block: Block, parameters: Sequence[SSAValue], body: Sequence[ops.HloOp], result: SSAValue
) -> ModuleOp:
    """A new module whose entry is `body`, a part of `block`, with the functions that it needs."""
    source = enclosing_module(terminator(block))
    entry = Block(arg_types=[value.type for value in parameters])
    mapping: ValueMap = dict(zip(parameters, entry.args, strict=True))
    for old, new in mapping.items():
        set_name_hint(new, old.name_hint)
    present: set[int | None] = set()
    for op in body:
        if not all(operand in mapping for operand in op.args):
            raise blame(op, HloError("cannot extract it without the other dialects' ops round it"))
        append(entry, copy := clone_op(op, mapping))
        awaited = [
            each
            for each in get_attribute(op.result, "control_predecessors") or ()
            if each in present
        ]
        set_attribute(copy.result, "control_predecessors", awaited or None)
        present.add(get_attribute(op.result, "control_id"))
    others = [
        clone_op(each, {}) for each in functions(source) if each.body.first_block is not block
    ]
    for other in others:
        other.sym_visibility = StringAttr("private")
    name = computation_name(block) or "main"
    while any(other.sym_name.data == name for other in others):
        name += "_"
    main = function_of(name, entry, mapping[result], private=False)
    carried = ("layout", "sharding", "metadata", "frontend_attributes")
    set_parameter_attributes(
        entry, [{k: v for k, v in attributes_of(p).items() if k in carried} for p in parameters]
    )
    attributes = {key: value for key, value in source.attributes.items() if key in _KEPT}
    module = ModuleOp([*others, main], attributes, source.sym_name)
    erase_uncalled_functions(module)
    return module


def extract_computation(block: Block) -> ModuleOp:
    for op in block.ops:
        if not (isinstance(op, ops.HloOp) or op is block.last_op):
            raise HloError(
                f"cannot extract %{computation_name(block)}: {op.name} is not an HLO op", op=op
            )
    return module_from(block, block.args, instructions(block), root(block))


def extract_instruction(value: SSAValue, depth: int | None = None) -> ModuleOp:
    """`value`, and `depth` levels of the ops that feed it. What feeds those becomes parameters."""
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block is not None
    distance, kept = {value: 0}, []
    for op in reversed(instructions(block)):
        if op.result in distance and (
            depth is None or distance[op.result] <= depth or _is_free(op)
        ):
            kept.append(op)
            for operand in op.args:
                distance[operand] = min(distance.get(operand, 1 << 62), distance[op.result] + 1)
    inside = {op.result for op in kept}
    ordered = [*block.args, *(result for op in block.ops for result in op.results)]
    parameters = [each for each in ordered if each in distance and each not in inside]
    return module_from(block, parameters, kept[::-1], value)


def _is_free(op: ops.HloOp) -> bool:
    """Constants and tokens come along at any depth: random values in their place would not do."""
    if isinstance(op, ops.BroadcastOp) and (source := defining_op(op.operand)):
        return _is_free(source)
    return isinstance(op, ops.ConstantOp | ops.IotaOp | ops.AfterAllOp)


@dataclass(frozen=True)
class Extract(HloPass):
    """Makes a module of one `computation`, or of an `instruction` and its operands to a `depth`.

    In a pipeline, a name with a dot needs quotes: `extract{instruction="add.2"}`.
    """

    name = "extract"

    computation: str | None = None
    instruction: str | None = None
    depth: int | None = None

    def run(self, module: ModuleOp) -> bool:
        block = find_computation(module, self.computation) if self.computation else None
        require((self.depth or 0) >= 0, "the depth cannot be negative")
        if self.instruction:
            part = extract_instruction(
                find_instruction(module, self.instruction, block), self.depth
            )
        elif block:
            part = extract_computation(block)
        else:
            raise HloError("extract needs a computation or an instruction")
        module.body.erase_block(0, safe_erase=False)
        module.body.add_block(part.body.detach_block(0))
        module.attributes = part.attributes
        return True
