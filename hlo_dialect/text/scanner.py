"""A position in HLO text, and the small pieces that can be read there."""

from __future__ import annotations

import re
from typing import NoReturn

from hlo_dialect.errors import HloError, clipped
from hlo_dialect.values.layouts import Layouts, scan_shape
from hlo_dialect.values.shapes import Shape
from hlo_dialect.values.syntax import INSTRUCTION_AHEAD, NAME, value_end

_SPACE = re.compile(r"\s*+")
_NAME = re.compile(rf"\s*+%?({NAME})")
_WORD = re.compile(r"[\w.%-]+|\S")
_SHAPE_AHEAD = re.compile(r"\s*+(?:\w++\s*\[|b?\()")
# In a paste, a line may end in a comma although no attribute follows.
_LAST_COMMA = rf",[ \t\r]*+(?=\Z|\n\s*+(?:\Z|\}}|%|ENTRY\b|{INSTRUCTION_AHEAD}))"
_ATTRIBUTE = re.compile(rf"\s*+(?!{_LAST_COMMA}),\s*+({NAME})\s*=[ \t]*+")
_STRAY_COMMA = re.compile(_LAST_COMMA)


class Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def here(self) -> int:
        """The position of the next character that is not a space."""
        self.take(_SPACE)
        return self.position

    def at(self, characters: str) -> bool:
        return self.text.startswith(characters, self.here())

    def at_end(self) -> bool:
        return self.here() == len(self.text)

    def skip(self, characters: str) -> bool:
        found = self.at(characters)
        self.position += len(characters) * found
        return found

    def expect(self, characters: str, purpose: str) -> None:
        if not self.skip(characters):
            self.fail(f"'{characters}' {purpose}")

    def fail(self, expected: str) -> NoReturn:
        if self.at("/*"):
            raise HloError("this comment is never closed", offset=self.position)
        word = _WORD.match(self.text, self.here())
        found = repr(clipped(word[0])) if word else "the end of the input"
        raise HloError(f"expected {expected}, found {found}", offset=self.position)

    def name(self, what: str) -> str:
        if not (found := self.take(_NAME)):
            self.fail(what)
        return found[1]

    def optional_shape(self) -> tuple[Shape | None, Layouts]:
        if not _SHAPE_AHEAD.match(self.text, self.position):
            return None, ()
        shape, layouts, self.position = scan_shape(self.text, self.position)
        return shape, layouts

    def attribute_name(self) -> str | None:
        """Reads `, name=` if that comes next."""
        found = self.take(_ATTRIBUTE)
        return found[1] if found else None

    def skip_last_comma(self) -> bool:
        return self.take(_STRAY_COMMA) is not None

    def attribute_value(self, name: str) -> str:
        start = self.position
        if name == "padding" and self.text.startswith(("\n", "\r"), start):
            return ""  # That of a scalar.
        start = self.here()
        if name == "literal" and not self.at("("):
            self.optional_shape()
            self.here()
        self.position = value_end(self.text, self.position)
        if self.position == start and name != "padding":
            self.fail(f"a value for {name}")
        return self.text[start : self.position]
