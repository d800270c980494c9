"""Which results may take the memory of an argument or operand, as the text declares it."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from hlo_dialect.attributes import HloAttr
from hlo_dialect.spelling import heading_attribute
from hlo_dialect.values.shapes import Path
from hlo_dialect.values.syntax import read_integer, read_integers

# An array among an op's operands, or a computation's parameters: its position and path.
Slot: TypeAlias = tuple[int, Path]

_PATH = r"\{([\d,\s]*)\}"
# `(1, {0})` or `(1, {0}, may-alias)`
_SLOT = re.compile(rf"\(\s*(\d+)\s*,\s*{_PATH}[^()]*\)")
_ALIAS = re.compile(rf"{_PATH}\s*:\s*{_SLOT.pattern}")


class Alias(NamedTuple):
    result: Path
    slot: Slot
    spelling: str


def listed_aliases(module: ModuleOp) -> list[Alias]:
    """The entries of its `input_output_alias`."""
    return _read_aliases(heading_attribute(module, "input_output_alias"))


def aliased_parameters(module: ModuleOp) -> dict[Path, Slot]:
    """By the path of the result that takes their memory."""
    return {alias.result: alias.slot for alias in listed_aliases(module)}


def aliased_operands(op: Operation) -> dict[Path, Slot]:
    """By the path of the result that takes their memory."""
    declared = op.attributes.get("output_to_operand_aliasing")
    aliases = _read_aliases(declared.spelling) if isinstance(declared, HloAttr) else []
    return {alias.result: alias.slot for alias in aliases}


def donors(module: ModuleOp) -> list[Slot]:
    """The parameters that are donated with no result named: the compiler chooses one."""
    return [_slot(*found) for found in _SLOT.findall(heading_attribute(module, "buffer_donor"))]


def _read_aliases(text: str) -> list[Alias]:
    return [
        Alias(read_integers(found[1]), _slot(found[2], found[3]), found[0])
        for found in _ALIAS.finditer(text)
    ]


def _slot(position: str, path: str) -> Slot:
    return read_integer(position), read_integers(path)
