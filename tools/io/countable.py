"""The reports know HLO ops alone, so unchecked they would take a lowered module for a free one."""

from __future__ import annotations

import warnings

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.errors import HloError, HloWarning
from hlo_dialect.xdsl_private import nested_ops

_STRUCTURE = (func.FuncOp, func.ReturnOp, ops.ReturnOp)


def check_countable(module: ModuleOp) -> None:
    """An error if all its work is in other dialects, and a warning if some is."""
    work = [op for op in nested_ops(module) if not isinstance(op, _STRUCTURE)]
    foreign = [op for op in work if not isinstance(op, ops.HloOp)]
    if not foreign:
        return
    name = foreign[0].name
    if len(foreign) == len(work):
        message = f"{name} is not HLO, so it cannot be counted; measure the module before lowering"
        raise HloError(message, op=foreign[0])
    message = f"the figures leave out all ops that are not HLO, such as {name}, and their regions"
    warnings.warn(message, HloWarning, 1)
