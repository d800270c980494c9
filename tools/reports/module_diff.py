"""What differs between two states of a module, instruction by instruction."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator

from hlo_dialect.errors import clipped

_HEADING = re.compile(r"(?:ENTRY )?(%\S+) \(")
_INSTRUCTION = re.compile(r"  (?:ROOT )?(%\S+) = ")
_LONGEST_CONSTANT = 200


def _computations(text: str) -> dict[str, dict[str, str]]:
    """From HLO text as our writer spells it: each instruction's line, by computation and name."""
    found: dict[str, dict[str, str]] = {}
    lines: dict[str, str] = {}
    for line in text.split("\n"):
        if heading := _HEADING.match(line):
            lines = found[heading[1]] = {}
        elif instruction := _INSTRUCTION.match(line):
            lines[instruction[1]] = line.strip()
    return found


def _shown(mark: str, line: str) -> str:
    return f"{mark} {clipped(line, _LONGEST_CONSTANT) if ' constant(' in line else line}"


def instruction_diff(before: str, after: str) -> Iterator[str]:
    """The lines of a report on two HLO texts. Instructions are paired by name, not by place."""
    old, new = _computations(before), _computations(after)
    counts: Counter[str] = Counter()
    for name in old | new:
        lines = list(_changes(old.get(name, {}), new.get(name, {}), counts))
        if lines:
            yield f"{name}{' (new)' * (name not in old)}{' (removed)' * (name not in new)}:"
            yield from lines
    kinds = ("removed", "added", "changed", "unchanged")
    yield "instructions: " + ", ".join(f"{counts[kind]} {kind}" for kind in kinds)


def _changes(old: dict[str, str], new: dict[str, str], counts: Counter[str]) -> Iterator[str]:
    # A new instruction is shown before the next one that was there already.
    added_before: dict[str | None, list[str]] = {}
    waiting: list[str] = []
    for name, line in new.items():
        if name in old:
            added_before[name], waiting = waiting, []
        else:
            waiting.append(_shown("+", line))
            counts["added"] += 1
    for name, line in old.items():
        yield from added_before.get(name, ())
        kind = "removed" if name not in new else "unchanged" if new[name] == line else "changed"
        counts[kind] += 1
        if kind != "unchanged":
            yield _shown("-", line)
        if kind == "changed":
            yield _shown("+", new[name])
    yield from waiting


def line_diff(before: str, after: str) -> Iterator[str]:
    """For a module that only MLIR can spell."""
    lines = before.split("\n"), after.split("\n")
    return difflib.unified_diff(*lines, "before", "after", n=0, lineterm="")
