"""Which ops of a module with dynamic dimensions are out of their reach.

Types need not say: a value may be declared `f32[8]` and have fewer elements at run time, until
dynamic dimension inference has marked it.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.dynamic_dims import RESIZING, has_dynamic_type
from hlo_dialect.bindings import bindings_of
from hlo_dialect.computations import entry, nested_blocks
from hlo_dialect.ops.base import instructions
from hlo_dialect.ops.control_flow import CONTROL_FLOW
from hlo_dialect.values.shapes import shape_of

_CALLING = (ops.AsyncStartOp, *CONTROL_FLOW)


def surely_static_ops(module: ModuleOp) -> set[Operation]:
    """The ops that depend on no value that may be dynamic."""
    main = entry(module)
    bound = {binding.parameter for binding in bindings_of(main)}
    values: set[SSAValue] = {
        parameter
        for parameter in main.args
        if parameter.index not in bound and not has_dynamic_type(parameter)
    }
    found: set[Operation] = set()
    for block in nested_blocks(module):
        values.update(filter(_has_only_scalars, block.args))
        for op in instructions(block):
            may_resize = isinstance(op, RESIZING) or (
                isinstance(op, _CALLING) and not _has_only_scalars(op.result)
            )
            if op.shape.is_static and not may_resize and values.issuperset(op.args):
                values.add(op.result)
                found.add(op)
    return found


def _has_only_scalars(value: SSAValue) -> bool:
    try:
        return not any(leaf.rank for leaf in shape_of(value).leaves())
    except ValueError:  # Another dialect's type.
        return False
