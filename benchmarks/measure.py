"""Times this package beside XLA:CPU, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import programs
from plot import plot_ratios

import hlo_dialect as hlo
from hlo_dialect.tools.xla import jaxlib_private

HERE = Path(__file__).parent
SIZE = 8
# With glibc's defaults, both sides spend much of a call on faulting in the pages of its results.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_ARENA_MAX": "1",
}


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


class Contest:
    """One program, as both sides are given it."""

    def __init__(self, program: Callable[[int], Any], size: int = SIZE) -> None:
        function, arguments = program(size)
        self.lowered = jax.jit(function, keep_unused=True).lower(*arguments)
        self.text = self.lowered.as_text("hlo")
        self.arrays = [np.asarray(each) for each in jax.tree.leaves(arguments)]
        self.on_device = jax.block_until_ready(jax.device_put(arguments))

    def start_ours(self) -> None:
        self.ours = partial(hlo.compile(hlo.parse(self.text)), *self.arrays)
        self.ours()

    def start_xla(self) -> None:
        self.compiled = self.lowered.compile()
        self.xla()

    def xla(self) -> Any:
        return jax.block_until_ready(self.compiled(*self.on_device))

    def check(self) -> None:
        for ours, theirs in zip(*map(jax.tree.leaves, (self.ours(), self.xla())), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3 * np.abs(theirs).max())


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*titles: str) -> str:
    return f"{row(*titles)}\n|---|{'--:|' * (len(titles) - 1)}"


def ms(taken: float) -> str:
    return f"{taken * 1e3:,.{1 if taken < 0.1 else 0}f}"


def running() -> Iterator[str]:
    warm_up = Contest(lambda _: (jax.numpy.negative, [np.ones(64, "f4")]))
    warm_up.start_ours()
    warm_up.start_xla()
    yield heading("ms", "first: ours", "XLA", "ratio", "steady: ours", "XLA", "ratio", "reference")
    ratios = {}
    for program in programs.TIMED:
        contest = Contest(program)
        first = seconds(contest.start_ours), seconds(contest.start_xla)
        contest.check()
        steady = fastest(contest.ours, contest.xla)
        reference = seconds(partial(hlo.evaluate, hlo.parse(contest.text), *contest.arrays))
        ratios[program.__name__] = [ours / theirs for ours, theirs in (first, steady)]
        cells = [each for a, b in (first, steady) for each in (ms(a), ms(b), f"{a / b:.2f}")]
        yield row(program.__name__, *cells, ms(reference))
    means = [
        f"**{statistics.geometric_mean(each):.2f}**" for each in zip(*ratios.values(), strict=True)
    ]
    yield row("geometric mean", "", "", means[0], "", "", means[1], "")
    plot_ratios(ratios, HERE.parent / "docs" / "performance.svg")


def starting() -> Iterator[str]:
    example = HERE.parent / "examples" / "attention.hlo"
    commands = [Path(sys.executable).with_name("hlo-run")], [sys.executable, HERE / "with_jax.py"]
    runs = (
        partial(subprocess.run, [*each, example], check=True, capture_output=True)
        for each in commands
    )
    ours, theirs = fastest(*runs, calls=1)
    yield heading("ms", "`hlo-run`", "JAX script", "ratio")
    yield row(example.name, ms(ours), ms(theirs), f"{ours / theirs:.2f}")


def memory() -> Iterator[str]:
    yield heading("MiB", "ours", "XLA", "ratio", "growth over 1,000 calls")
    for program in (programs.transformer_grad, programs.cnn_grad):
        contest = Contest(program)
        contest.start_xla()
        buffers = contest.compiled.memory_analysis()
        theirs = buffers.temp_size_in_bytes + buffers.output_size_in_bytes
        run = partial(hlo.compile(hlo.parse(contest.text)), *contest.arrays)
        tracemalloc.start()
        run()
        ours = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        before = resident_bytes()
        for _ in range(1000):
            run()
        sizes = [f"{each / 2**20:.1f}" for each in (ours, theirs, resident_bytes() - before)]
        yield row(program.__name__, *sizes[:2], f"{ours / theirs:.2f}", sizes[2])


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def loading() -> Iterator[str]:
    function, arguments = programs.transformer_grad(1, depth=160)
    text = jax.jit(function).lower(*arguments).as_text("hlo", debug_info=True)
    module = hlo.parse(text)
    size = sum(1 for _ in module.walk())
    work = {
        "read": lambda: hlo.parse(text, verify=False),
        "verify": lambda: hlo.verify(module),
        "write": lambda: hlo.to_hlo_text(module),
    }
    theirs, *ours = fastest(
        lambda: jaxlib_private.text_to_proto(text), *work.values(), turns=3, calls=1
    )
    yield heading(f"{size:,} ops", "ms", "times XLA's reading")
    taken = dict(zip(work, ours, strict=True))
    for pipeline in ("optimize", "fusion"):
        taken[f"`{pipeline}`"] = seconds(partial(hlo.run_passes, hlo.parse(text), pipeline))
    yield from (row(name, ms(each), f"{each / theirs:.1f}") for name, each in taken.items())


def main() -> None:
    tables = {each.__name__: each for each in (running, starting, memory, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    only = parser.parse_args().only
    for name in [only] if only else tables:
        print(f"\n{name}\n")
        for line in tables[name]():
            print(line, flush=True)


if __name__ == "__main__":
    if any(os.environ.get(name) != value for name, value in KEEP_MEMORY.items()):
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | KEEP_MEMORY))
    main()
