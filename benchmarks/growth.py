"""How time and memory grow with the size of a module, on the shapes that test it hardest.

Each case runs at two sizes, ten times apart, in a process of its own.
"""

import gc
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import hlo_dialect as hlo

# Ten times the size may cost this many times the time, and the memory.
MOST_GROWTH = 13


def backward_pass(count: int) -> str:
    """Products that all stay live, until they are used again in reverse."""
    lines = ["w = f32[16,16] parameter(0)", "f0 = f32[16,16] parameter(1)"]
    contracting = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    lines += [f"f{n + 1} = f32[16,16] dot(f{n}, w), {contracting}" for n in range(count)]
    lines.append(f"b{count} = f32[16,16] negate(f{count})")
    lines += [
        f"b{n} = f32[16,16] dot(b{n + 1}, f{n}), {contracting}" for n in reversed(range(count))
    ]
    return _entry(lines)


def wide_concatenate(count: int) -> str:
    """Each operand becomes a fusion."""
    lines = [
        f"p{n} = f32[4] parameter({n})\ne{n} = f32[4] exponential(p{n})\nn{n} = f32[4] negate(e{n})"
        for n in range(count)
    ]
    operands = ", ".join(f"n{n}" for n in range(count))
    return _entry([*lines, f"c = f32[{4 * count}] concatenate({operands}), dimensions={{0}}"])


def wide_loop(count: int) -> str:
    """Each array of the state is updated from itself and the next."""
    state = f"(s32[]{', f32[4]' * count})"
    taken = [f"x{n} = f32[4] get-tuple-element(s), index={n + 1}" for n in range(count)]
    updated = [f"y{n} = f32[4] add(x{n}, x{(n + 1) % count})" for n in range(count)]
    counter = f"s = {state} parameter(0)\ni = s32[] get-tuple-element(s), index=0"
    body = [counter, "one = s32[] constant(1)", "j = s32[] add(i, one)", *taken, *updated]
    body.append(f"t = {state} tuple(j, {', '.join(f'y{n}' for n in range(count))})")
    condition = [counter, "n = s32[] constant(9)", "c = pred[] compare(i, n), direction=LT"]
    entry = [f"s = {state} parameter(0)", f"w = {state} while(s), condition=more, body=step"]
    return _computation("step", body) + _computation("more", condition) + _entry(entry)


def _computation(name: str, lines: list[str]) -> str:
    return name + " {\n" + "\n".join(lines) + "\n}\n"


def _entry(lines: list[str]) -> str:
    return _computation("ENTRY main", lines)


# For each case: the module, its smaller size, and the work.
CASES: dict[str, tuple[Callable[[int], str], int, Callable[[Any], object]]] = {
    "hlo.compile, dots used again in reverse": (backward_pass, 800, hlo.compile),
    "fusion, operands of a concatenate": (
        wide_concatenate,
        1200,
        lambda module: hlo.run_passes(module, "fusion"),
    ),
    "copy-insertion, arrays in a loop's state": (
        wide_loop,
        1000,
        lambda module: hlo.run_passes(module, "copy-insertion"),
    ),
}


def measure(name: str, count: int) -> tuple[float, float]:
    """The seconds of the work, and how much the module and the work add to the peak memory."""
    make, _, work = CASES[name]
    work(hlo.parse(make(4)))  # So that imports do not count.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    module = hlo.parse(make(count))
    gc.collect()
    started = time.process_time()
    work(module)
    seconds = time.process_time() - started
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def _in_own_process(name: str, count: int) -> list[float]:
    """The least of three runs."""
    command = [sys.executable, __file__, name, str(count)]
    runs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(3)]
    return [
        min(column)
        for column in zip(*(map(float, run.stdout.split()) for run in runs), strict=True)
    ]


def growths() -> Iterator[tuple[str, int, float, float]]:
    """For each case, its smaller size, and the factors by which time and memory grow."""
    for name, (_, count, _) in CASES.items():
        small, large = (_in_own_process(name, size) for size in (count, 10 * count))
        yield name, count, large[0] / small[0], large[1] / small[1]


def main() -> int:
    print("| Work | Sizes | Time grows | Memory grows |\n|---|---|--:|--:|")
    worst = 0.0
    for name, count, time_factor, memory_factor in growths():
        print(f"| {name} | {count:,} to {10 * count:,} | {time_factor:.1f} | {memory_factor:.1f} |")
        worst = max(worst, time_factor, memory_factor)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(*measure(sys.argv[1], int(sys.argv[2])))
    else:
        sys.exit(main())
