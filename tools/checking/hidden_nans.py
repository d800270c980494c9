"""Watching a run for NaNs and infinities that may never reach a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlo_dialect import ops
from hlo_dialect.interpreters.arguments import leaves
from hlo_dialect.ops.elementwise import ElementwiseOp
from hlo_dialect.ops.movement import ViewOp
from hlo_dialect.tools.checking.nan_trace import Bad, Element, Spot, first_marked
from hlo_dialect.tools.checking.replay import Moment
from hlo_dialect.values.element_types import Array

# These compute nothing. A constant's NaN or infinity is there on purpose.
_ONLY_MOVING = (ViewOp, ops.ConstantOp, ops.TupleOp, ops.GetTupleElementOp, ops.SelectOp)


class Lookout:
    """A `Watcher` that keeps the first bad numbers of a run."""

    def __init__(self) -> None:
        # What each is-finite saw first. That is how a guard such as `apply_if_finite` asks.
        self.guarded: dict[ops.HloOp, Spot] = {}
        # The first of each kind that an op made of better numbers.
        self.arisen: dict[Bad, Spot] = {}

    def __call__(
        self, moment: Callable[[], Moment], op: ops.HloOp, operands: Sequence[Any], result: Any
    ) -> None:
        if isinstance(op, _ONLY_MOVING):
            return
        for bad in Bad:
            if isinstance(op, ops.IsFiniteOp):
                if op not in self.guarded and (element := bad.first_in(operands[0])):
                    self.guarded[op] = Spot(moment(), op.args[0], element, bad)
            elif bad not in self.arisen and (element := _made(op, operands, result, bad)):
                self.arisen[bad] = Spot(moment(), op.result, element, bad)


def _made(op: ops.HloOp, operands: Sequence[Any], result: Any, bad: Bad) -> Element | None:
    if (first := bad.first_in(result)) is None:
        return None
    arrays = leaves(tuple(operands))
    if not isinstance(op, ElementwiseOp) or any(x.shape != result.shape for x in arrays):
        return None if any(bad.mask(x).any() for x in arrays) else first

    def is_new(array: Array) -> Array:
        return np.asarray(bad.mask(array) & ~np.any([bad.mask(x) for x in arrays], 0))

    return first_marked(result, is_new)
