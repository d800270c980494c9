"""Timing rivals in turns, and printing the tables."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def fastest(*rivals: Callable[[], Any], turns: int = 5, calls: int = 3) -> list[float]:
    """The rivals take turns, and each waits for the other's threads to stop spinning."""
    best = [float("inf")] * len(rivals)
    for _ in range(turns):
        for number, rival in enumerate(rivals):
            time.sleep(0.1)
            best[number] = min(best[number], *(seconds(rival) for _ in range(calls)))
    return best


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*titles: str) -> str:
    return f"{row(*titles)}\n|---|{'--:|' * (len(titles) - 1)}"


def ms(taken: float) -> str:
    return f"{taken * 1e3:,.{3 if taken < 1e-3 else 1 if taken < 0.1 else 0}f}"
