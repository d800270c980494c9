"""Joins the page's files, so that it needs nothing beside it and no tool to build it."""

from __future__ import annotations

import posixpath
import re
from importlib import resources

_IMPORT = re.compile(r'^import \{[\w\s,]*\} from "([^"]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)
_STYLES = ("theme", "frame", "panels", "graph", "overview")


def read(path: str) -> str:
    return resources.files(__package__).joinpath(f"page/{path}").read_text(encoding="utf-8")


def script() -> str:
    """`main.js` after all that it imports. They share one scope, so no name may be in two."""
    linked: dict[str, str] = {}

    def link(path: str) -> None:
        if path not in linked:
            text = read(path)
            for imported in _IMPORT.findall(text):
                link(posixpath.normpath(posixpath.join(posixpath.dirname(path), imported)))
            linked[path] = _EXPORT.sub("", _IMPORT.sub("", text))

    link("main.js")
    return "\n".join(linked.values())


def style() -> str:
    return "\n".join(read(f"styles/{name}.css") for name in _STYLES)


def layout_library() -> str:
    # The map that the library names is not there for a debugger to fetch.
    library = read("dagre/dagre.min.js").partition("//# sourceMappingURL")[0]
    return f"/* dagre and graphlib\n\n{read('dagre/LICENSE')}*/\n{library}"
