"""What a sort's comparator sorts by, if it compares some function of each side."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Block, BlockArgument, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.reducers import is_elementwise
from hlo_dialect.computations import root
from hlo_dialect.ops.base import defining_op
from hlo_dialect.structure import op_key

# Comparators larger than this are not searched for keys.
_LARGEST_COMPARATOR = 200


class SortKey(NamedTuple):
    value: SSAValue
    is_descending: bool
    order: str


def sort_keys(comparator: Block) -> list[SortKey] | None:
    """The most significant first. Each is a value in the comparator, made from the left side."""
    is_small = len(comparator.ops) <= _LARGEST_COMPARATOR and is_elementwise(comparator)
    return _find_keys(root(comparator)) if is_small else None


def _find_keys(less: SSAValue) -> list[SortKey] | None:
    """Matches `key(a) < key(b)`, and `that or (key(a) == key(b) and ...)` for several keys."""
    op = defining_op(less)
    if isinstance(op, ops.CompareOp) and op.direction not in ("EQ", "NE"):
        for key, other, swapped in ((op.lhs, op.rhs, False), (op.rhs, op.lhs, True)):
            if _mirrors(key, other, set()):
                return [SortKey(key, op.direction.startswith("G") != swapped, op.float_order)]
    if isinstance(op, ops.OrOp) and isinstance(tie := defining_op(op.rhs), ops.AndOp):
        first, equal = defining_op(op.lhs), defining_op(tie.lhs)
        if (
            isinstance(first, ops.CompareOp)
            and isinstance(equal, ops.CompareOp)
            and (first.direction in ("LT", "GT") and equal.direction == "EQ")
            and (first.args, first.float_order) == (equal.args, equal.float_order)
        ):
            head, rest = _find_keys(op.lhs), _find_keys(tie.rhs)
            return head + rest if head and rest else None
    return None


def _mirrors(left: SSAValue, right: SSAValue, proven: set[tuple[SSAValue, SSAValue]]) -> bool:
    """Whether `right` is to the odd parameters what `left` is to the even ones."""
    if isinstance(left, BlockArgument) and isinstance(right, BlockArgument):
        return left.index % 2 == 0 and right.index == left.index + 1
    if (left, right) not in proven:
        a, b = defining_op(left), defining_op(right)
        if a is None or b is None or op_key(a, len(a.args)) != op_key(b, len(b.args)):
            return False
        if not all(_mirrors(*pair, proven) for pair in zip(a.args, b.args, strict=True)):
            return False
        proven.add((left, right))
    return True
