"""Copying a computation's instructions into another."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from hlo_dialect.builder import Builder
from hlo_dialect.computations import has_control_edges, layouts_of, root
from hlo_dialect.ops import HloOp
from hlo_dialect.ops.base import instructions
from hlo_dialect.passes.editing.rewriting import Rewrite, loses_sharding
from hlo_dialect.structure import ValueMap, clone_op
from hlo_dialect.values.layouts import Layouts


def can_inline(block: Block) -> bool:
    """Not if it has other dialects' ops, or control edges that need its parameters to exist."""
    is_hlo = all(isinstance(op, HloOp) or op is block.last_op for op in block.ops)
    return is_hlo and not any(map(has_control_edges, block.args))


def inline(block: Block, arguments: Sequence[SSAValue], b: Builder) -> SSAValue:
    """Build a copy of the computation on `arguments`, and give its root."""
    pairs = zip(block.args, arguments, strict=True)
    mapping: ValueMap = {p: with_layouts(x, layouts_of(p), b) for p, x in pairs if p.first_use}
    for op in instructions(block):
        b.insert(clone_op(op, mapping))
    return mapping[root(block)]


def inline_in_place_of(
    op: HloOp, block: Block, arguments: Sequence[SSAValue], b: Rewrite
) -> SSAValue:
    """`inline`, with a copy to hold the op's sharding if the root is just an argument."""
    value = inline(block, arguments, b)
    return b.copy(value) if b.new_op(value) is None and loses_sharding(op, value) else value


def with_layouts(value: SSAValue, layouts: Layouts, b: Builder) -> SSAValue:
    """A bitcast of a parameter means what that parameter's layout says, not the argument's."""
    return value if layouts_of(value) == layouts else b.copy(value, layout=layouts or None)
