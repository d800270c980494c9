"""What older versions of XLA printed, in today's words. We read both, and write today's."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from hlo_dialect import ops
from hlo_dialect.attributes import VerbatimAttr
from hlo_dialect.errors import HloError
from hlo_dialect.ops.base import OPS_BY_OPCODE, blame
from hlo_dialect.spelling import OURS_ALONE
from hlo_dialect.xdsl_private import nested_ops

# Each of these was an opcode, and is now a direction of `compare`.
COMPARISONS = {
    "equal-to": "EQ",
    "not-equal-to": "NE",
    "less-than": "LT",
    "less-than-or-equal-to": "LE",
    "greater-than": "GT",
    "greater-than-or-equal-to": "GE",
}
OPCODES = {
    **dict.fromkeys(COMPARISONS, "compare"),
    "cross-replica-sum": "all-reduce",
    "generate-token": "after-all",
}
GATHER_ATTRIBUTES = {
    "output_window_dims": "offset_dims",
    "elided_window_dims": "collapsed_slice_dims",
    "gather_dims_to_operand_dims": "start_index_map",
    "window_bounds": "slice_sizes",
}


def upgrade_stored_ops(module: ModuleOp) -> None:
    """Give their meaning to the opcodes and attributes that an earlier release kept verbatim."""
    for op in nested_ops(module):
        if isinstance(op, ops.UnknownOp):
            op = _as_known(op)
        if isinstance(op, ops.HloOp):
            for name in op.attributes.keys() & op.PROPERTIES.keys():
                _make_property(op, name)


def _as_known(op: ops.UnknownOp) -> ops.HloOp:
    known = OPS_BY_OPCODE.get(OPCODES.get(op.opcode, op.opcode))
    if known is None or known.REGIONS or op.mentions or op.opcode in OURS_ALONE:
        return op
    new = known.create(operands=op.args, result_types=op.result_types, attributes=op.attributes)
    if op.opcode in COMPARISONS:
        new.attributes["direction"] = VerbatimAttr(COMPARISONS[op.opcode])
    Rewriter.replace_op(op, new)
    return new


def _make_property(op: ops.HloOp, name: str) -> None:
    attribute = op.attributes[name]
    if not isinstance(attribute, VerbatimAttr) or name in op.properties:
        return
    if not op.PROPERTIES[name].is_newer_choice(attribute.data):
        try:
            setattr(op, name, attribute.data)
        except HloError as error:
            raise blame(op, error) from None
        del op.attributes[name]
