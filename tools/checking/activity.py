"""What a long search is doing just now, for a display of progress."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

# The outermost first. Another thread reads it, so it is no context variable.
_DOING: list[str] = []


@contextmanager
def now_doing(what: str) -> Iterator[None]:
    _DOING.append(what)
    try:
        yield
    finally:
        _DOING.pop()


def activity() -> str:
    return ", ".join(_DOING[-2:]) or "running"
