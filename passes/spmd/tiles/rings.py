"""What collectives cost, if the devices of each group form a ring."""

from __future__ import annotations


def received_share(opcode: str, count: int) -> float:
    """What one of `count` devices receives for each byte of its operand."""
    others = (count - 1) / count
    shares = {
        "all-gather": count - 1,
        "all-reduce": 2 * others,
        "all-to-all": others,
        "ragged-all-to-all": others,
        "reduce-scatter": others,
    }
    return shares.get(opcode, 1)
