"""Gives the two buffers of a copy the same memory, wherever that is safe, and drops the copy.

It is register coalescing, on arrays: two buffers may be one if neither is written while the
other is still needed.

The pass `copy-insertion` answers a like question, but for XLA: it follows XLA's rules of aliasing,
may reorder instructions, and writes the copies that are needed into the module. This works on our
own steps, in their fixed order, and knows which of our kernels may overwrite their input.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from hlo_dialect.interpreters.native.buffers import Buffer, Home
from hlo_dialect.interpreters.native.plan.live_ranges import Ticks, live_ticks, write_tick
from hlo_dialect.interpreters.native.steps import Copy, Program, Step


@dataclass(eq=False)
class Slot:
    """The memory of one or more buffers. `buffer` is the one that decides where that is."""

    buffer: Buffer
    members: list[Buffer]
    live: Ticks
    written: Ticks = field(default_factory=Ticks)
    writers: list[Step] = field(default_factory=list)

    @property
    def first(self) -> int:
        """The position of the first step during which it is in use."""
        return self.live.edges[0] // 2 if self.live.edges else 0

    @property
    def last(self) -> int:
        return (self.live.edges[-1] - 1) // 2 if self.live.edges else -1


def share_buffers(program: Program) -> dict[Buffer, Slot]:
    """Give each buffer its slot, and drop from the program the copies within one."""
    mentioned = (
        buffer for step in program.steps for buffer in (*step.reads, *step.writes, *step.buffers)
    )
    live = live_ticks(program)
    buffers = dict.fromkeys([*program.arguments, *program.results, *mentioned])
    slots = {buffer: Slot(buffer, [buffer], live[buffer]) for buffer in buffers}
    for position, step in enumerate(program.steps):
        step.position = position
        for buffer in step.writes:
            slots[buffer].written.add(write_tick(position), write_tick(position) + 1)
            slots[buffer].writers.append(step)
    # One merge may rule another out, so the copies that would cost most come first.
    copies = [step for step in program.steps if isinstance(step, Copy)]
    for copy in sorted(copies, key=lambda copy: (-copy.depth, -copy.writes[0].nbytes)):
        kept, merged = slots[copy.reads[0]], slots[copy.writes[0]]
        if merged.buffer.home is not Home.ARENA:
            kept, merged = merged, kept
        if kept is not merged and _may_merge(kept, merged, slots):
            _merge(kept, merged, slots)
    program.steps = [
        step
        for step in program.steps
        if not isinstance(step, Copy) or slots[step.reads[0]] is not slots[step.writes[0]]
    ]
    return slots


def _may_merge(kept: Slot, merged: Slot, slots: dict[Buffer, Slot]) -> bool:
    if (
        merged.buffer.home is not Home.ARENA
        or kept.written.meets(merged.live)
        or merged.written.meets(kept.live)
    ):
        return False
    return not kept.buffer.is_read_only or all(
        isinstance(step, Copy) and slots[step.reads[0]] in (kept, merged) for step in merged.writers
    )


def _merge(kept: Slot, merged: Slot, slots: dict[Buffer, Slot]) -> None:
    # The larger takes the smaller in, or a long chain of updates would cost quadratic time.
    small, large = sorted((kept, merged), key=lambda slot: len(slot.members))
    large.buffer = kept.buffer
    large.members += small.members
    large.writers += small.writers
    large.live = Ticks.union(large.live, small.live)
    large.written = Ticks.union(large.written, small.written)
    slots.update(dict.fromkeys(small.members, large))
