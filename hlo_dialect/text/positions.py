"""From an offset in a module's text to the location that its op keeps."""

import re
from bisect import bisect_right

from xdsl.dialects.builtin import FileLineColLoc, StringAttr

from hlo_dialect.xdsl_private import file_location


class Positions:
    """`first_line` is the line of the file that the text begins with."""

    def __init__(self, text: str, filename: str, first_line: int) -> None:
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self._filename, self._first_line = StringAttr(filename), first_line

    def at(self, offset: int) -> FileLineColLoc:
        line = bisect_right(self._line_starts, offset) - 1
        column = offset - self._line_starts[line] + 1
        return file_location(self._filename, line + self._first_line, column)


def source_line(filename: str, line: int) -> FileLineColLoc:
    """A line of the user's program. Unlike a place in a module's text, it has no column."""
    return file_location(StringAttr(filename), line, 0)


def is_source_line(location: object) -> bool:
    return isinstance(location, FileLineColLoc) and not location.column.data
