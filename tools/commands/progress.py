"""A line on the terminal that shows that long work is still going on."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0


@contextmanager
def showing_progress(status: Callable[[], str]) -> Iterator[None]:
    """After a second, and only on a terminal, keeps `status()` and the time taken on one line."""
    if not sys.stderr.isatty():
        yield
        return
    started, finished = time.monotonic(), threading.Event()

    def show() -> None:
        wait = _QUIET_SECONDS
        while not finished.wait(wait):
            print(
                f"\r\x1b[K{status()} ({time.monotonic() - started:.0f} s)",
                end="",
                file=sys.stderr,
                flush=True,
            )
            wait = 0.25
        if wait != _QUIET_SECONDS:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
