"""Ctrl-C in the middle of a long kernel.

Python sees a signal only when its main thread runs Python code. So a program that has a long
kernel runs on another thread while the main one waits. After Ctrl-C the run is *abandoned*: a flag
is set, and long kernels, which look at it as they go, return at once.
"""

import threading
from collections.abc import Callable

from hlo_dialect.interpreters.native.buffers import Buffer, Home
from hlo_dialect.interpreters.native.llvm.assembler import Value

# The cost from which a kernel is long: about a fifth of a second.
LONG_KERNEL = 400_000_000
ABANDONED_FLAG = Buffer(8, Home.TABLE)
# Waiting without end cannot be interrupted on Windows.
_SECONDS_BETWEEN_LOOKS = 0.1


def return_if_abandoned(flag: Value) -> None:
    function = flag.function
    is_set = function.emit("i64", 1, f"load volatile i64, {flag}, align 8").compare("ne", 0)
    stop, go_on = function.label("abandoned"), function.label("wanted")
    function.branch(is_set, stop, go_on, rarely=True)
    function.begin(stop)
    function.do("ret void")
    function.begin(go_on)


def run_interruptibly(run: Callable[[], int], abandon: Callable[[], None]) -> int:
    if threading.current_thread() is not threading.main_thread():
        return run()
    results: list[int] = []
    finished = threading.Event()

    def work() -> None:
        results.append(run())
        finished.set()

    threading.Thread(target=work, daemon=True).start()
    try:
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            pass
    except BaseException:
        abandon()
        _wait_through_signals(finished)
        raise
    return results[0]


def _wait_through_signals(finished: threading.Event) -> None:
    """The machine code must be out of the run's memory before that is freed."""
    while not finished.is_set():
        try:
            finished.wait()
        except KeyboardInterrupt:
            continue
