"""Which results may take the memory of an argument or operand, as the text declares it."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from hlo_dialect.attributes import HloAttr
from hlo_dialect.errors import HloError, clipped
from hlo_dialect.spelling import heading_attribute
from hlo_dialect.values.shapes import Path
from hlo_dialect.values.syntax import read_integers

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
    name = "input_output_alias"
    return [_alias(name, entry) for entry in _ALIAS.finditer(heading_attribute(module, name))]


def aliased_parameters(module: ModuleOp) -> dict[Path, Slot]:
    """By the path of the result that takes their memory."""
    return {alias.result: alias.slot for alias in listed_aliases(module)}


def aliased_operands(op: Operation) -> dict[Path, Slot]:
    """By the path of the result that takes their memory."""
    name = "output_to_operand_aliasing"
    declared = op.attributes.get(name)
    entries = _ALIAS.finditer(declared.spelling if isinstance(declared, HloAttr) else "")
    aliases = (_alias(name, entry) for entry in entries)
    return {alias.result: alias.slot for alias in aliases}


def donors(module: ModuleOp) -> list[Slot]:
    """The parameters that are donated with no result named: the compiler chooses one."""
    name = "buffer_donor"
    entries = (_numbers(name, entry) for entry in _SLOT.finditer(heading_attribute(module, name)))
    return [(position, path) for (position,), path in entries]


def _alias(attribute: str, entry: re.Match[str]) -> Alias:
    result, (position,), path = _numbers(attribute, entry)
    return Alias(result, (position, path), entry[0])


def _numbers(attribute: str, entry: re.Match[str]) -> list[tuple[int, ...]]:
    try:
        return [read_integers(group) for group in entry.groups()]
    except HloError as error:
        raise HloError(f"{attribute} {clipped(entry[0])}: {error.message}") from None
