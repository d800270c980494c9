"""Bounds on what a run may take: memory, and trips round loops."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from hlo_dialect import ops
from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.arguments import describe_parameter
from hlo_dialect.interpreters.devices.cluster import stop_if_abandoned
from hlo_dialect.limits import MAX_RANK
from hlo_dialect.ops.base import blame
from hlo_dialect.ops.values import BarrierOp
from hlo_dialect.values.shapes import Shape, shape_of
from hlo_dialect.xdsl_private import nested_ops

# With elements of 16 bytes, the widest, the size in bytes still fits 63 bits.
_MOST_BESIDE_A_ZERO = (1 << 59) - 1
_ALIASES = (ops.TupleOp, ops.GetTupleElementOp, BarrierOp)
_SHARERS = ContextVar("devices that share the memory", default=1)


def spell_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} PiB"


def physical_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 1 << 62
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_limits(**limits: object) -> None:
    """For the public functions that take `max_steps` or `max_memory`."""
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
            raise HloError(f"{name} must be a number, zero or more, not {limit!r}")


@contextmanager
def memory_shared_by(devices: int) -> Iterator[None]:
    """Within it, whatever `check_memory` is asked for is needed by each of the devices."""
    before = _SHARERS.set(devices)
    try:
        yield
    finally:
        _SHARERS.reset(before)


def check_memory(needed: int, op: Operation | None, max_memory: int | None) -> None:
    """Refuse a run that needs `needed` bytes when it reaches `op`."""
    limit = physical_memory() if max_memory is None else max_memory
    if needed * (devices := _SHARERS.get()) > limit:
        each = f" for each of {devices} devices" * (devices > 1)
        allowed = "the machine has" if max_memory is None else "the limit is"
        problem = f"the run needs {spell_bytes(needed)} of memory{each}"
        error = HloError(f"{problem}, but {allowed} {spell_bytes(limit)}")
        raise blame(op, error) if op else error


def check_array_fits(shape: Shape) -> None:
    """NumPy has limits that XLA has not, and applies one of them even to an empty array."""
    for leaf in shape.leaves() if shape.elements else [shape]:
        if leaf.rank > MAX_RANK:
            raise HloError(f"{leaf.rank} dimensions are more than a run's limit of {MAX_RANK}")
        if not leaf.size and math.prod(filter(None, leaf.dims)) > _MOST_BESIDE_A_ZERO:
            raise HloError(
                f"{leaf} is empty, but its other sizes multiply to more than a run's limit of 2**59"
            )


def check_arrays_fit(module: ModuleOp) -> None:
    for parameter in entry(module).args:
        try:
            check_array_fits(shape_of(parameter))
        except HloError as error:
            raise HloError(
                f"{describe_parameter(entry(module), parameter.index)}: {error}"
            ) from None
    for op in nested_ops(module):
        try:
            if isinstance(op, ops.HloOp):
                check_array_fits(op.shape)
        except HloError as error:
            raise blame(op, error) from None


class Peak(NamedTuple):
    nbytes: int
    op: Operation | None


def peak_memory(block: Block, known: dict[Block, Peak] | None = None) -> Peak:
    """The most bytes that are live at once, parameters aside, when ops run one by one in order."""
    known = {} if known is None else known
    if block in known:
        return known[block]
    # Tuples hold no memory of their own; they keep that of their operands alive.
    holds: dict[SSAValue, list[SSAValue]] = {}
    readers: Counter[SSAValue] = Counter()
    for op in block.ops:
        read = [owner for operand in op.operands for owner in holds.get(operand, ())]
        readers.update(read)
        if isinstance(op, ops.HloOp):
            holds[op.result] = (
                list(dict.fromkeys(read)) if isinstance(op, _ALIASES) else [op.result]
            )
    live, peak = 0, Peak(0, None)
    for op in block.ops:
        here = Peak(live, op)
        if isinstance(op, ops.HloOp) and not isinstance(op, _ALIASES):
            inner = max(
                (peak_memory(each, known) for each in op.called_blocks()),
                default=here._replace(nbytes=0),
                key=_size,
            )
            own = max(op.shape.nbytes, 0)
            here = Peak(live + max(own, inner.nbytes), inner.op if inner.nbytes > own else op)
            live += own * bool(readers[op.result])
        peak = max(peak, here, key=_size)
        for owner in (owner for operand in op.operands for owner in holds.get(operand, ())):
            readers[owner] -= 1
            live -= 0 if readers[owner] else max(shape_of(owner).nbytes, 0)
    known[block] = peak
    return peak


def _size(peak: Peak) -> int:
    return peak.nbytes


@dataclass
class Steps:
    """Counts the trips of all loops in a run."""

    limit: int | None = None
    taken: int = 0

    def take(self, count: int = 1) -> None:
        global _latest
        _latest = self
        stop_if_abandoned()
        self.taken += count
        if self.limit is not None and self.taken > self.limit:
            raise HloError(f"loops ran for more than the limit of {self.limit} steps")


_latest = Steps()


def trips_so_far() -> int:
    """Those of the run that looped last, for a display of progress."""
    return _latest.taken
