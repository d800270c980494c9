"""Which arrays take turns in one buffer: updates in place, loop state, and donated arguments."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlo_dialect import ops
from hlo_dialect.passes.memory.aliasing import can_reuse
from hlo_dialect.passes.memory.usage.timeline import Array, Step, Timeline, Wish


@dataclass(eq=False, slots=True)
class Buffer:
    arrays: list[Array]
    first: int
    last: int
    is_writable: bool = True
    is_argument: bool = False
    is_result: bool = False
    # The steps during which it holds something, as ranges that are apart and in order.
    spans: list[tuple[int, int]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.arrays[0].nbytes

    @property
    def memory_space(self) -> int:
        layout = self.arrays[0].layout
        return layout.memory_space if layout else 0


class Sharing:
    """In a compiled module, XLA has made the copies that it takes to grant every wish.

    In any other, a wish is granted if that overwrites nothing that is yet to be read.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._steps = timeline, timeline.steps
        self.buffer_of = {each: Buffer([each], each.first, each.last) for each in timeline.arrays}
        self._origins: dict[Array, Array] = {}
        constants = [each for arrays in timeline.constants.values() for each in arrays.values()]
        for array in (*constants, *timeline.arguments.values()):
            self.buffer_of[array].is_writable = array in timeline.donated
        for array in timeline.arguments.values():
            self.buffer_of[array].is_argument = True
        for array in timeline.results.values():
            self.buffer_of[array].is_result = True
        for wish in timeline.wishes:
            if self._grant(wish) and wish.is_same_data:
                self._origins.setdefault(wish.later, self.origin_of(wish.earlier))
        left_out = {self.buffer_of[array] for array in constants}
        self.buffers = [x for x in dict.fromkeys(self.buffer_of.values()) if x not in left_out]
        self._overwritten = self._overwritten_by_last_readers()
        for buffer in self.buffers:
            buffer.spans = _merged(sorted((x.first, self.end_of(x)) for x in buffer.arrays))

    def origin_of(self, array: Array) -> Array:
        """Where its data was written, if it only goes on holding that of another."""
        return self._origins.get(array, array)

    def end_of(self, array: Array) -> int:
        """The first step at which its memory can hold something else."""
        if not self.buffer_of[array].is_writable:
            return len(self._steps)
        return array.last + (array not in self._overwritten)

    def _grant(self, wish: Wish) -> bool:
        one, other = self.buffer_of[wish.earlier], self.buffer_of[wish.later]
        if one is other:
            return True
        if not (one.is_writable and other.is_writable) or _kind(one) != _kind(other):
            return False
        if (one.is_result and other.is_result) or (one.is_argument and other.is_argument):
            return False
        if not (self._timeline.is_compiled or self._take_turns(one, other, wish)):
            return False
        large, small = (one, other) if len(one.arrays) >= len(other.arrays) else (other, one)
        large.arrays += small.arrays
        large.first, large.last = min(one.first, other.first), max(one.last, other.last)
        large.is_argument |= small.is_argument
        large.is_result |= small.is_result
        self.buffer_of |= dict.fromkeys(small.arrays, large)
        return True

    def _take_turns(self, one: Buffer, other: Buffer, wish: Wish) -> bool:
        """Whether one of them is done with by the time that the other is first written."""
        earlier, later = (one, other) if one.first <= other.first else (other, one)
        now = later.first
        if earlier.first == now:
            return False
        if earlier.last > now and any(
            read > now and not _exclude_each_other(self._steps[now], self._steps[read])
            for array in reversed(earlier.arrays)
            for read in reversed(array.reads)
        ):
            return False
        if earlier.last < now or (wish.is_in_place and wish.later.first == now):
            return True
        written = next(array for array in later.arrays if array.first == now)
        return self._can_overwrite(earlier, written)

    def _can_overwrite(self, buffer: Buffer, written: Array) -> bool:
        """Whether the writer of an array reads each element of a buffer before it replaces that."""
        step = self._steps[written.first]
        if step.op is None or written.value is not step.op.result:
            return False
        return all(
            can_reuse(step.op, (position, path), written.path)
            for position, operand in enumerate(step.operands[: len(step.op.args)])
            for path, array in operand.items()
            if self.buffer_of[array] is buffer
        )

    def _overwritten_by_last_readers(self) -> set[Array]:
        """An element-wise op may write over an operand that nothing else needs."""
        overwritten: set[Array] = set()
        for written in self._timeline.arrays:
            step, home = self._steps[written.first], self.buffer_of[written]
            if (
                not isinstance(step.op, ops.ElementwiseOp | ops.FusionOp | ops.SortOp)
                or not home.is_writable
            ):
                continue
            dying = [
                (array, self.buffer_of[array])
                for operand in step.operands
                for array in operand.values()
                if array.last == written.first and array.nbytes == written.nbytes
            ]
            if any(buffer is home for _, buffer in dying):
                continue
            for array, buffer in dying:
                is_free = buffer.is_writable and array not in overwritten
                if (
                    is_free
                    and _kind(buffer) == _kind(home)
                    and self._can_overwrite(buffer, written)
                ):
                    overwritten.add(array)
                    break
        return overwritten


def _kind(buffer: Buffer) -> tuple[int, int]:
    return buffer.nbytes, buffer.memory_space


def _exclude_each_other(one: Step, other: Step) -> bool:
    """Whether they are in different branches of a conditional."""
    branches = {}
    while one.caller:
        branches[one.caller], one = one.branch, one.caller
    while other.caller and other.caller not in branches:
        other = other.caller
    return other.caller is not None and branches[other.caller] != other.branch


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged = ranges[:1]
    for start, end in ranges[1:]:
        if start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
