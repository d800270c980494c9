"""Making a fusion instruction from chosen instructions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from hlo_dialect import ops
from hlo_dialect.computations import (
    attributes_of,
    get_attribute,
    has_control_edges,
    layouts_of,
    root,
    set_attribute,
    set_computation_name,
    set_name,
    set_parameter_attributes,
    users,
)
from hlo_dialect.errors import HloError, require
from hlo_dialect.ops.base import blame, has_side_effects, instructions
from hlo_dialect.passes.editing.rewriting import erase_if_dead
from hlo_dialect.structure import ValueMap, clone_op
from hlo_dialect.values.layouts import tuple_layouts
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.xdsl_private import append, assemble


def fuse(chosen: Iterable[ops.HloOp], kind: str = "kLoop") -> ops.FusionOp:
    """Replace instructions of one computation, which may be a fusion's, by one fusion.

    It has a result for each of them that is used elsewhere. Raises `HloError` if that would
    make a cycle, or hide a side effect or a control edge.
    """
    members = set(chosen)
    blocks = {op.parent for op in members}
    block = blocks.pop() if len(blocks) == 1 else None
    if block is None:
        raise HloError("the instructions to fuse must be one or more, all of one computation")
    require(kind in ops.FusionOp.PROPERTIES["kind"].choices, "'{}' is not a kind of fusion", kind)
    ordered = [op for op in instructions(block) if op in members]
    for op in ordered:
        if has_side_effects(op) or has_control_edges(op.result):
            raise blame(
                op, HloError("it has a side effect or a control edge, so it cannot be fused")
            )
    _move_dependents_after(ordered)
    outputs = [
        op for op in ordered if not members.issuperset(users(op.result)) or not op.result.uses
    ]
    rewriter = PatternRewriter(ordered[-1])
    fusion = build_fusion(ordered, outputs, kind, rewriter)
    erase_if_dead(ordered, rewriter)
    return fusion


def _move_dependents_after(members: Sequence[ops.HloOp]) -> None:
    """Clear the way for the members to meet at the last one's place."""
    inside, moved, effect_moved = set(members), [], False
    derived: set[SSAValue] = set()
    derived_ids: set[int | None] = set()
    op, last = members[0].next_op, members[-1]
    while op is not None and op is not last.next_op:
        awaited = (op.results and get_attribute(op.results[0], "control_predecessors")) or ()
        is_derived = not derived.isdisjoint(op.operands) or not derived_ids.isdisjoint(awaited)
        # Side effects keep their order, so after one has moved, all later ones must.
        has_effect = not isinstance(op, ops.HloOp) or has_side_effects(op)
        is_derived |= has_effect and effect_moved
        if op in inside and is_derived:
            raise blame(
                op, HloError("it depends on an instruction that is left out and needs the fusion")
            )
        if op not in inside and (is_derived or any(x.owner in inside for x in op.operands)):
            moved.append(op)
            effect_moved |= has_effect
            derived.update(op.results)
            derived_ids.update(get_attribute(result, "control_id") for result in op.results)
        op = op.next_op
    assert last.parent is not None
    for op in moved:
        last.parent.detach_op(op)
    last.parent.insert_ops_after(moved, last)


def build_fusion(
    members: Sequence[ops.HloOp],
    outputs: Sequence[ops.HloOp],
    kind: str,
    rewriter: PatternRewriter,
    *,
    flatten: bool = False,
) -> ops.FusionOp:
    """Put a fusion of copies of `members` before the last, and have it stand for `outputs`.

    The members stay, for the caller to erase. With `flatten`, those that are fusions dissolve.
    """
    inside: set[object] = set(members)
    inputs = list(dict.fromkeys(x for op in members for x in op.args if x.owner not in inside))
    block = Block(arg_types=[value.type for value in inputs])
    mapping: ValueMap = dict(zip(inputs, block.args, strict=True))
    for parameter in block.args:
        set_name(parameter, f"param_{parameter.index}")
    for op in members:
        _copy_into(block, op, mapping, flatten)
    result = mapping[outputs[0].result]
    if len(outputs) > 1:
        append(block, packed := ops.TupleOp(*(mapping[op.result] for op in outputs)))
        result = packed.result
        layouts = tuple_layouts(packed.operand_shapes, [layouts_of(op.result) for op in outputs])
        set_attribute(result, "layout", layouts or None)
    append(block, assemble(ops.ReturnOp, [result], [], {}, {}))
    set_computation_name(block, "fused_computation")
    set_parameter_attributes(block, [_only(value, "layout") for value in inputs])
    fusion = ops.FusionOp(*inputs, shape=shape_of(result), kind=kind, calls=Region(block))
    fusion.attributes = _only(members[-1].result, "metadata") | _only(result, "layout", "sharding")
    fusion.location = members[-1].location
    set_name(
        fusion.result,
        f"{outputs[0].instruction_name or outputs[0].opcode}_fusion".replace(
            "_fusion_fusion", "_fusion"
        ),
    )
    here = InsertPoint.before(members[-1])
    rewriter.insert(fusion, here)
    for position, op in enumerate(outputs):
        value = fusion.result
        if len(outputs) > 1:
            element = rewriter.insert(ops.GetTupleElementOp(value, index=position), here)
            element.attributes = _only(op.result, "layout", "sharding", "metadata")
            value = element.result
        # Members that stand before the fusion go on reading the original, until they are erased.
        rewriter.replace_uses_with_if(op.result, value, lambda use: use.operation not in inside)
    return fusion


def _only(value: SSAValue, *names: str) -> dict[str, Attribute]:
    return {name: each for name, each in attributes_of(value).items() if name in names}


def _copy_into(block: Block, op: ops.HloOp, mapping: ValueMap, flatten: bool) -> None:
    if not (flatten and isinstance(op, ops.FusionOp)):
        append(block, clone_op(op, mapping))
        return
    inner = op.calls.block
    mapping.update(zip(inner.args, (mapping[operand] for operand in op.args), strict=True))
    for each in instructions(inner):
        append(block, clone_op(each, mapping))
    mapping[op.result] = mapping[root(inner)]
