"""How much memory a compiled module's temporaries need, when they are placed by XLA's rules.

XLA gives each argument and result an allocation for the whole run. Largest first, a temporary
borrows one of those while it is idle, or else gets a fixed offset in one block for all the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from hlo_dialect.passes.memory.usage.sharing import Buffer

# Finding gaps takes quadratic time. So only the largest are placed, and the others fill gaps.
_MOST_PLACED = 2000


def live_bytes(buffers: Iterable[Buffer], step_count: int) -> list[int]:
    """For each step, the bytes of the buffers that hold something."""
    changes = [0] * (step_count + 1)
    for buffer in buffers:
        for start, end in buffer.spans:
            changes[start] += buffer.nbytes
            changes[end] -= buffer.nbytes
    return list(accumulate(changes[:-1]))


def temporary_bytes(buffers: Sequence[Buffer], step_count: int) -> int:
    """What is needed beside the arguments and the results."""
    lasting = [each for each in buffers if each.is_argument or each.is_result]
    temporaries = [each for each in buffers if not (each.is_argument or each.is_result)]
    temporaries.sort(key=lambda each: -each.nbytes)
    left = _not_borrowing(temporaries, lasting, step_count)
    largest = left[:_MOST_PLACED]
    longest_first = sorted(largest, key=lambda each: each.first - each.last)
    # XLA tries both orders too.
    height = min(_height(largest), _height(longest_first))
    return max(height, *live_bytes(left, step_count))


def _not_borrowing(
    temporaries: Sequence[Buffer], lasting: Iterable[Buffer], step_count: int
) -> list[Buffer]:
    idle = [
        (buffer.nbytes, start, end)
        for buffer in lasting
        for (_, start), (end, _) in zip(
            [(0, 0), *buffer.spans], [*buffer.spans, (step_count, 0)], strict=True
        )
        if start < end
    ]
    # A column for each time that an allocation is idle. Borrowing it cuts such a time in two.
    times = np.zeros((3, len(idle) + len(temporaries)))
    times[:, : len(idle)] = np.array(idle, float).reshape(-1, 3).T
    count, left = len(idle), []
    for buffer in temporaries:
        start, end = buffer.spans[0][0], buffer.spans[-1][1]
        sizes, starts, ends = times[:, :count]
        (fitting,) = ((starts <= start) & (ends >= end) & (sizes >= buffer.nbytes)).nonzero()
        if not fitting.size:
            left.append(buffer)
            continue
        chosen = fitting[sizes[fitting].argmin()]
        times[:, count] = sizes[chosen], end, ends[chosen]
        ends[chosen], count = start, count + 1
    return left


def _height(buffers: Sequence[Buffer]) -> int:
    """That of the block, if each in turn takes the smallest gap that is free while it lives."""
    placed = np.zeros((4, sum(len(each.spans) for each in buffers)))
    count = 0
    for buffer in buffers:
        starts, ends, bottoms, tops = placed[:, :count]
        is_neighbour = np.zeros(count, bool)
        for start, end in buffer.spans:
            is_neighbour |= (starts < end) & (ends > start)
        bottoms, tops = bottoms[is_neighbour], tops[is_neighbour]
        order = bottoms.argsort()
        floors = np.maximum.accumulate(np.append(0, tops[order]))
        gaps = np.append(bottoms[order], np.inf) - floors
        (fitting,) = (gaps >= buffer.nbytes).nonzero()
        bottom = floors[fitting[gaps[fitting].argmin()]]
        for span in buffer.spans:
            placed[:, count] = *span, bottom, bottom + buffer.nbytes
            count += 1
    return int(placed[3].max(initial=0))
