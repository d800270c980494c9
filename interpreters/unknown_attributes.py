"""The warning that a run goes on without an attribute that we do not know."""

import warnings

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.attributes import HloAttr
from hlo_dialect.computations import attributes_of, entry, nested_ops
from hlo_dialect.errors import HloWarning, clipped, printable, suggestion
from hlo_dialect.ops.base import HINTS_OF_EVERY_OP
from hlo_dialect.text.spelling import HEADING_ATTRIBUTES, MODULE_PREFIX


def warn_of_op(op: ops.HloOp) -> None:
    for name in op.unknown_attributes:
        attribute = op.attributes[name]
        assert isinstance(attribute, HloAttr)
        _warn(op.opcode, f"{name}={attribute.spelling}", suggestion(name, op.PROPERTIES))


def warn_of_signature(module: ModuleOp) -> None:
    """For the `HloModule` line and the entry's parameters."""
    for key, attribute in module.attributes.items():
        name = key.removeprefix(MODULE_PREFIX)
        if isinstance(attribute, HloAttr) and name not in HEADING_ATTRIBUTES:
            _warn("the module", f"{name}={attribute.spelling}")
    for parameter in entry(module).args:
        for name, attribute in attributes_of(parameter).items():
            if isinstance(attribute, HloAttr) and name not in HINTS_OF_EVERY_OP:
                _warn("parameter", f"{name}={attribute.spelling}")


def drop_unknown_attributes(module: ModuleOp) -> None:
    """Warn of each and remove it, for an engine's own copy of a module."""
    warn_of_signature(module)
    for op in nested_ops(module):
        if isinstance(op, ops.HloOp) and (names := op.unknown_attributes):
            warn_of_op(op)
            op.attributes = {key: each for key, each in op.attributes.items() if key not in names}


def _warn(owner: str, attribute: str, hint: str = "") -> None:
    # It names no instruction, so that Python shows it once for all that have the attribute.
    spelled = printable(clipped(attribute))
    message = f"{owner} runs without its unknown attribute {spelled}, so results may be wrong{hint}"
    warnings.warn(message, HloWarning, 1)
