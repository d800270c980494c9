"""Where a picture spells a piece of an instruction otherwise than our HLO text does."""

from __future__ import annotations

import re

from hlo_dialect.values.literals import Literal
from hlo_dialect.values.syntax import STRING, unquote

# Of a constant with more elements than the first number, only the second are spelled.
_MOST_SPELLED, _FIRST_SPELLED = 1000, 16
_STRING = re.compile(STRING)
# Where a sharding came from, which the whole line has: one group in braces, or a list of them.
_GROUP = rf'\{{(?:{STRING}|[^{{}}"])*+\}}'
_SHARDING_METADATA = re.compile(rf" metadata=(?:{_GROUP}|\{{(?:{_GROUP}|, )*+\}})")
# As XLA does, a long tuple or list of operands gives the position of every so many.
_INDEX_EVERY = 5
_PUNCTUATION = re.compile(r"[(){}]|, ")


def indexed(text: str) -> str:
    """With `/*index=5*/` before the sixth item in parentheses, and so on."""
    if text.count(", ") < _INDEX_EVERY:
        return text
    # The position in each open bracket. Braces hold a constant's elements, which get no marks.
    positions: list[int | None] = []

    def marked(found: re.Match[str]) -> str:
        if found[0] in "({":
            positions.append(0 if found[0] == "(" else None)
        elif found[0] in ")}":
            del positions[-1:]
        elif positions and (previous := positions[-1]) is not None:
            positions[-1] = position = previous + 1
            if position % _INDEX_EVERY == 0:
                return f", /*index={position}*/"
        return found[0]

    return _PUNCTUATION.sub(marked, text)


def literal_text(literal: Literal) -> str:
    if literal.elements:
        return f"({', '.join(map(literal_text, literal.elements))})"
    if literal.is_elided or literal.shape.size <= _MOST_SPELLED:
        return str(literal)
    return str(Literal.of(literal.array.reshape(-1)[:_FIRST_SPELLED])).removesuffix("}") + ", ...}"


def readable(key: str, spelling: str) -> str:
    """HLO text escapes all but ASCII in a string; a picture need not."""
    return f'{key}="{unquote(spelling)}"' if _STRING.fullmatch(spelling) else f"{key}={spelling}"


def without_metadata(sharding: str) -> str:
    return _SHARDING_METADATA.sub("", sharding)
