"""`--find`: which instructions are meant."""

from __future__ import annotations

import re
from collections.abc import Callable

from xdsl.ir import SSAValue

from hlo_dialect.analysis.source_locations import source_stack
from hlo_dialect.computations import get_attribute, layouts_of, name_of
from hlo_dialect.ops.base import OPS_BY_OPCODE
from hlo_dialect.tools.diffing.spelling import attribute_texts, opcode_of
from hlo_dialect.tools.diffing.structure import PARAMETER
from hlo_dialect.values.layouts import spell_shape
from hlo_dialect.values.shapes import shape_of

_FIELDS: dict[str, Callable[[SSAValue], str]] = {
    "name": lambda value: name_of(value) or "",
    "op": opcode_of,
    "shape": lambda value: spell_shape(shape_of(value), layouts_of(value)),
    "source": lambda value: " ".join(map(str, source_stack(value))),
}


class Query:
    """Words, all of which must match, as in the explorer's search.

    `%copy.3` is a whole name, and an opcode means that opcode. `name:`, `op:`, `shape:` and
    `source:` narrow a word. Any other is looked for in those, the `op_name` and the attributes.
    """

    def __init__(self, text: str) -> None:
        self.has_name = any(word.startswith(("%", "name:")) for word in text.split())
        self._tests = list(map(_test, text.split()))

    def matches(self, value: SSAValue) -> bool:
        return all(test(value) for test in self._tests)


def _test(word: str) -> Callable[[SSAValue], object]:
    key, colon, wanted = word.partition(":")
    if word.startswith("%"):
        return lambda value: name_of(value) == word[1:]
    if not (colon and key in _FIELDS):
        key, wanted = "op" if word in (*OPS_BY_OPCODE, PARAMETER) else "", word
    if key == "op":
        return lambda value: opcode_of(value) == wanted
    # Line 4 is not line 48, nor is f16 bf16.
    start = r"(?<![a-z])" if key == "shape" or re.match(r"[fsuc]\d", wanted) else ""
    pattern = re.compile(start + re.escape(wanted) + r"(?!\d)" * wanted[-1:].isdigit())
    read = _FIELDS.get(key, _everything)
    return lambda value: pattern.search(read(value))


def _everything(value: SSAValue) -> str:
    attributes = attribute_texts(value)
    parts = [read(value) for read in _FIELDS.values()]
    parts.append((get_attribute(value, "metadata") or {}).get("op_name", ""))
    if "literal" in attributes:
        parts.append(f"constant({attributes['literal']})")
    return " ".join([*parts, *(f"{name}={text}" for name, text in attributes.items())])
