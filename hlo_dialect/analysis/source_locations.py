"""The line of the user's program that an instruction came from.

Older dumps give each instruction a `source_file` and a `source_line`. Newer ones give it a
`stack_frame_id`, which points into tables at the head of the module.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect.attributes import HloAttr
from hlo_dialect.computations import get_attribute
from hlo_dialect.spelling import STACK_FRAMES
from hlo_dialect.values.syntax import STRING, unquote

_HEADING_OR_ROW = re.compile(rf"([A-Za-z]+)|(\d{{1,18}})\s*(?:({STRING})|\{{([^{{}}]*+)\}})")
_FIELD = re.compile(r"(\w+)\s*=\s*(\d{1,18})")
# Packages, the standard library, and the scripts that pip writes to start a package's command.
_INSTALLED = re.compile(
    r"(?:^|/)(?:site|dist)-packages/|/lib(?:64)?/python\d[\d.]*t?/|/Python\d+/Lib/|^<frozen "
    r"|/bin/[^/.]+$"
)
_FRAMEWORK = re.compile(
    r"-packages/(?:jax|jaxlib|flax|optax|equinox|haiku|chex|keras|tensorflow|torch|torch_xla)/"
)


class SourceLocation(NamedTuple):
    """Prints as `file:line`. `line` is 0, and `function` empty, where the module does not say."""

    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def remoteness(self) -> int:
        """0 for the user's own file, 1 for an installed one, 2 for a framework or Python's."""
        return _remoteness(self.file)


@lru_cache(maxsize=1 << 12)
def _remoteness(file: str) -> int:
    path = file.replace("\\", "/")
    if not _INSTALLED.search(path):
        return 0
    return 1 if "-packages/" in path and not _FRAMEWORK.search(path) else 2


class _Frame(NamedTuple):
    location: SourceLocation
    caller: int


def source_location(value: SSAValue) -> SourceLocation | None:
    """The user's line that the instruction came from, if the module says."""
    return users_frame(source_stack(value))


def users_frame(stack: Sequence[SourceLocation]) -> SourceLocation | None:
    """The innermost outside installed libraries. Failing that, the innermost outside frameworks."""
    return min(stack, key=attrgetter("remoteness"), default=None)


def source_stack(value: SSAValue, limit: int | None = None) -> list[SourceLocation]:
    """The innermost line, then those of its callers. Ids that point nowhere end the list."""
    if not (metadata := get_attribute(value, "metadata")):
        return []
    stack: dict[int, SourceLocation] = {}
    if number := _number(metadata.get("stack_frame_id", "")):
        frames = _frames_around(value)
        while number in frames and number not in stack and len(stack) != limit:
            location, caller = frames[number]
            stack[number], number = location, caller
    if not stack and (file := metadata.get("source_file")):
        return [SourceLocation(file, _number(metadata.get("source_line", "")))]
    return list(stack.values())


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def _frames_around(value: SSAValue) -> dict[int, _Frame]:
    module = value.owner.get_toplevel_object()
    tables = module.attributes.get(STACK_FRAMES) if isinstance(module, ModuleOp) else None
    return _read_frames(tables.spelling) if isinstance(tables, HloAttr) else {}


@lru_cache(maxsize=8)
def _read_frames(text: str) -> dict[int, _Frame]:
    names: dict[tuple[str, int | None], str] = {}
    rows: dict[str, dict[int, dict[str, int]]] = {"FileLocations": {}, "StackFrames": {}}
    table = ""
    for heading, number, name, fields in _HEADING_OR_ROW.findall(text):
        if heading:
            table = heading
        elif name:
            names[table, int(number)] = unquote(name)
        elif table in rows:
            rows[table][int(number)] = {key: int(each) for key, each in _FIELD.findall(fields)}
    # XLA prints a parent's id plus one, so that 1 stands for none; its protos have 0 for that.
    parents = {number: row.get("parent_frame_id", 0) for number, row in rows["StackFrames"].items()}
    shift = 0 not in parents.values()
    frames = {}
    for number, row in rows["StackFrames"].items():
        place = rows["FileLocations"].get(row.get("file_location_id", 0), {})
        if (file := names.get(("FileNames", place.get("file_name_id")))) is not None:
            function = names.get(("FunctionNames", place.get("function_name_id")), "")
            location = SourceLocation(file, place.get("line", 0), function)
            frames[number] = _Frame(location, parents[number] - shift)
    return frames
