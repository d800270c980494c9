"""Comments, and which of the two text forms a module is in."""

import re

from hlo_dialect.values.syntax import STRING

_COMMENT = re.compile(rf"{STRING}|//[^\n]*+|/\*(?:[^*]++|\*(?!/))*+(\*/)?")
_MLIR = re.compile(
    r"""(?:\s++|//[^\n]*+)*+
    (?: "?(?:builtin\.module|func\.func)\b(?![\w.-])
      | module\s*(?:@|attributes\b|\{(?:\s++|//[^\n]*+)*+(?:["}]|\w+\.\w+\s+(?!=)))
      | [\#!][\w.]+\s*= )""",
    re.VERBOSE,
)


def blank(text: str) -> str:
    """As long as `text` and with the same lines, so that no offset moves."""
    return "\n".join(" " * len(line) for line in text.split("\n"))


def without_comments(text: str) -> str:
    def blank_comment(found: re.Match[str]) -> str:
        # A comment that is never closed stays: in the text after a module, it may be a path.
        is_kept = found[0].startswith('"') or (found[0].startswith("/*") and not found[1])
        return found[0] if is_kept else blank(found[0])

    return _COMMENT.sub(blank_comment, text) if "//" in text or "/*" in text else text


def is_mlir(text: str) -> bool:
    return _MLIR.match(text) is not None
