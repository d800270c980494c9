"""The lexical pieces of HLO text that the reader and every attribute's spelling share."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable

from hlo_dialect.errors import HloError, clipped

NAME = r"[A-Za-z_][\w.-]*+"
STRING = r'"(?:[^"\\]++|\\[\s\S])*+"'
INTEGER = r"-?[0-9]{1,20}"
# How an instruction begins, as far as it takes to tell it from an attribute, or from prose.
ASSIGNMENT = rf"(?:ROOT\s+)?%?{NAME}\s*=\s*"
SHAPE_AND_OPCODE = r"(?:[a-z]\w*+\[[^\]\n]*+\](?:\{[^{}\n]*+\})?\S*+|\([^\n]*?\))\s+[a-z][\w-]*+\("
INSTRUCTION_AHEAD = rf"{ASSIGNMENT}(?:{SHAPE_AND_OPCODE}|[a-z][a-z0-9-]*+\((?!['\"]))"


def _group(depth: int) -> str:
    nested = f"|{_group(depth - 1)}" if depth > 1 else ""
    return rf'[{{(\[](?:[^"{{}}()\[\]]++|{STRING}{nested})*+[}})\]]'


_SHALLOW_GROUP = re.compile(_group(3))
_BRACKET = re.compile(rf'{STRING}|["{{}}()\[\]]')
_CLOSER = {"{": "}", "(": ")", "[": "]"}
_WORD_RUN = re.compile(rf'(?:[^\s,"{{}}()\[\]]++|{STRING})*+')
# A value runs over spaces only into something that cannot begin an instruction.
_VALUE_GOES_ON = re.compile(r"\s*+(?:(?=[{(\[]|<=|T\()|,\s*device_ids\s*=\s*)")
_FIELD = re.compile(rf"[\s,]*+({NAME})\s*=\s*")
_INTEGER = re.compile(rf"\s*{INTEGER}\s*")
_ESCAPED = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def group_end(text: str, start: int) -> int:
    """Where the bracket at `start` is closed."""
    if (found := _SHALLOW_GROUP.match(text, start)) and found[0][-1] == _CLOSER[text[start]]:
        return found.end()
    expected: list[str] = []
    for token in _BRACKET.finditer(text, start):
        if token[0] in _CLOSER:
            expected.append(_CLOSER[token[0]])
        elif token[0] == '"':
            raise HloError("this string has no closing quote", offset=token.start())
        elif len(token[0]) == 1:
            if token[0] != expected[-1]:
                raise HloError(f"expected '{expected[-1]}'", offset=token.start())
            expected.pop()
            if not expected:
                return token.end()
    raise HloError(f"expected '{expected[-1]}', found the end of the input", offset=len(text))


def value_end(text: str, start: int) -> int:
    """Where the attribute value that begins at `start` ends."""
    position = start
    while True:
        run = _WORD_RUN.match(text, position)
        position = run.end() if run else position
        if text.startswith('"', position):
            raise HloError("this string has no closing quote", offset=position)
        if not (more := _VALUE_GOES_ON.match(text, position)):
            return position
        position = more.end()
        if text.startswith(("{", "(", "["), position):
            position = group_end(text, position)


def unbraced(text: str) -> str:
    text = text.strip()
    if not (text.startswith("{") and text.endswith("}")):
        raise HloError(f"expected a value in braces, found '{clipped(text)}'")
    return text[1:-1].strip()


def read_fields(text: str) -> dict[str, str]:
    """`a=1 b="x", c={...}` as a dictionary of spellings."""
    fields = {}
    position = 0
    while key := _FIELD.match(text, position):
        position = value_end(text, key.end())
        fields[key[1]] = text[key.end() : position]
    if rest := text[position:].strip(", \t\r\n"):
        raise HloError(f"expected name=value, found '{clipped(rest)}'")
    return fields


def read_groups(text: str) -> list[str]:
    """The members of `{a}, {b}`, with their brackets."""
    groups = []
    position = 0
    while position < len(text):
        if text[position] in _CLOSER:
            start, position = position, group_end(text, position)
            groups.append(text[start:position])
        elif text[position] == "," or text[position].isspace():
            position += 1
        else:
            raise HloError(f"expected a bracket, found '{clipped(text[position:])}'")
    return groups


def read_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise HloError(f"expected an integer, found '{clipped(text.strip())}'")
    return int(text)


def read_integers(text: str, separator: str = ",") -> tuple[int, ...]:
    return tuple(map(read_integer, text.split(separator))) if text.strip() else ()


def joined(values: Iterable[object], separator: str = ",") -> str:
    return separator.join(map(str, values))


def unquote(text: str) -> str:
    """The contents of a string with C escapes. Bytes that are not UTF-8 survive as surrogates."""
    if not re.fullmatch(STRING, text):
        raise HloError(f"expected a string in double quotes, found '{clipped(text)}'")
    if "\\" not in text:
        return text[1:-1]
    known_escapes = re.sub(
        r"""(\\(?:[abfnrtv\\'"]|[0-3][0-7]{2}|[0-7]{1,2}(?![0-7])|x[0-9a-fA-F]{2}))|\\""",
        lambda escape: escape[1] or "",
        text[1:-1],
    )
    unescaped = codecs.decode(known_escapes.encode(errors="surrogateescape"), "unicode_escape")
    return unescaped.encode("latin-1").decode(errors="surrogateescape")


def quote(text: str) -> str:
    def escape(found: re.Match[str]) -> str:
        encoded = found[0].encode(errors="surrogateescape")
        return _ESCAPED.get(found[0]) or "".join(f"\\{byte:03o}" for byte in encoded)

    return '"' + re.sub(r'[^ -~]|["\\]', escape, text) + '"'
