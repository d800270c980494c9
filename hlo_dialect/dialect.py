"""The `hlo` dialect, to load into an xDSL context."""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.ir import Dialect

from hlo_dialect.attributes import ATTRIBUTES
from hlo_dialect.ops import ReturnOp
from hlo_dialect.ops.base import OPS_BY_OPCODE
from hlo_dialect.values.types import (
    BoundsAttr,
    BufferType,
    Float8E5M3FNUType,
    OpaqueType,
    TokenType,
)

HLO = Dialect(
    "hlo",
    [*OPS_BY_OPCODE.values(), ReturnOp],
    [*ATTRIBUTES, BoundsAttr, TokenType, OpaqueType, BufferType, Float8E5M3FNUType],
)


def make_context() -> Context:
    """A context with this dialect and xDSL's own, each loaded when first used."""
    context = Context()
    for name, factory in get_all_dialects().items():
        context.register_dialect(name, factory)
    context.load_dialect(HLO)
    for name in ("builtin", "func"):
        context.load_registered_dialect(name)
    return context
