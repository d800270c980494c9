"""Places the temporaries of a program in one block of memory."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from hlo_dialect.interpreters.native.plan.buffer_sharing import Slot
from hlo_dialect.rounding import round_up
from hlo_dialect.values.element_types import Array

ALIGNMENT = 64
# Where a NumPy array keeps the address of its data: just after the header of any Python object.
DATA_FIELD = object.__basicsize__
# Finding gaps takes quadratic time, so only this many slots, the largest, are fitted into them.
_MOST_FITTED = 2000


class Arena(NamedTuple):
    nbytes: int
    offsets: dict[Slot, int]


def _padded(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def plan_arena(slots: Iterable[Slot]) -> Arena:
    ordered = sorted(slots, key=lambda slot: (-slot.buffer.nbytes, slot.first))
    largest = _into_gaps(ordered[:_MOST_FITTED])
    others = _by_size(ordered[_MOST_FITTED:], largest.nbytes)
    return Arena(others.nbytes, largest.offsets | others.offsets)


def _into_gaps(ordered: Sequence[Slot]) -> Arena:
    """Each in the lowest gap among those before it that are in use at the same time."""
    offsets: dict[Slot, int] = {}
    # A column for each slot that has its place, lowest first.
    placed = np.zeros((4, len(ordered)), np.int64)
    for count, slot in enumerate(ordered):
        starts, ends, firsts, lasts = placed[:, :count]
        is_neighbour = (firsts <= slot.last) & (lasts >= slot.first)
        size = _padded(slot.buffer.nbytes)
        gap_starts = np.maximum.accumulate(np.append(0, ends[is_neighbour]))
        fits = np.append(gap_starts[:-1] + size <= starts[is_neighbour], True)
        offsets[slot] = offset = int(gap_starts[fits.argmax()])
        at = int(starts.searchsorted(offset, "right"))
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = offset, offset + size, slot.first, slot.last
    return Arena(int(placed[1].max(initial=0)), offsets)


def _by_size(slots: Sequence[Slot], top: int) -> Arena:
    """Above `top`, each in the place of one of its size that is no longer in use."""
    offsets: dict[Slot, int] = {}
    # For each size, a heap of its places by the last step that uses them.
    places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for slot in sorted(slots, key=lambda slot: slot.first):
        alike = places[size := _padded(slot.buffer.nbytes)]
        if alike and alike[0][0] < slot.first:
            offsets[slot] = heappop(alike)[1]
        else:
            offsets[slot], top = top, top + size
        heappush(alike, (slot.last, offsets[slot]))
    return Arena(top, offsets)


def address_of(array: Array) -> int:
    """Four times as fast as `array.ctypes.data`."""
    return ctypes.c_size_t.from_address(id(array) + DATA_FIELD).value


def aligned_bytes(nbytes: int) -> tuple[Array, int]:
    """Fresh memory that begins on a cache line, and its address."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    address = address_of(raw)
    skipped = -address % ALIGNMENT
    return raw[skipped : skipped + nbytes], address + skipped
