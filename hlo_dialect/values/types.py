"""The MLIR types that HLO needs beyond the builtin `tensor` and `tuple`."""

from __future__ import annotations

from xdsl.ir import Attribute, Data, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer


@irdl_attr_definition
class BoundsAttr(Data[tuple[int | None, ...]]):
    """A tensor's encoding: the bound of each dynamic dimension, `?` for the others."""

    name = "hlo.bounds"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int | None, ...]:
        def parse_bound() -> int | None:
            if parser.parse_optional_punctuation("?"):
                return None
            return parser.parse_integer(allow_boolean=False, allow_negative=False)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_bound))

    def print_parameter(self, printer: Printer) -> None:
        bounds = ("?" if bound is None else str(bound) for bound in self.data)
        printer.print_string(f"<{', '.join(bounds)}>")


@irdl_attr_definition
class TokenType(ParametrizedAttribute, TypeAttribute):
    """Orders side effects; holds no data."""

    name = "hlo.token"


@irdl_attr_definition
class OpaqueType(ParametrizedAttribute, TypeAttribute):
    """A handle that only custom calls understand."""

    name = "hlo.opaque"


@irdl_attr_definition
class BufferType(ParametrizedAttribute, TypeAttribute):
    """An array pinned to one place in memory, `b(f32[16])` in HLO text."""

    name = "hlo.buffer"

    array: Attribute


@irdl_attr_definition
class Float8E5M3FNUType(ParametrizedAttribute, TypeAttribute):
    """The one element type of HLO that xDSL's builtin dialect lacks."""

    name = "hlo.f8E5M3FNU"
