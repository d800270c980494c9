"""At which instruction two engines part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from hlo_dialect import ops
from hlo_dialect.builder import Builder
from hlo_dialect.computations import entry, set_root, terminator
from hlo_dialect.ops.base import instructions
from hlo_dialect.passes.trimming.extraction import extract_computation
from hlo_dialect.tools.checking.comparison import Tolerance, difference
from hlo_dialect.tools.engines.by_name import Runner


class Divergence(NamedTuple):
    op: ops.HloOp
    difference: str
    # The trips of the loops around it, outermost first.
    trips: tuple[int, ...] = ()


class Engines(NamedTuple):
    load_actual: Callable[[ModuleOp], Runner]
    load_expected: Callable[[ModuleOp], Runner]
    tolerance: Tolerance

    def first_divergence(self, block: Block, arguments: Sequence[Any]) -> Divergence | None:
        """The first instruction whose values differ, looking inside calls, branches and loops.

        It makes every value a result, which changes what the engines fuse. So it finds nothing
        if the fault is in one particular fusion.
        """
        exposed = extract_computation(block)
        b = Builder.before(terminator(entry(exposed)))
        set_root(entry(exposed), b.tuple(*(op.result for op in instructions(entry(exposed)))))
        actual = self.load_actual(exposed)(*arguments)
        expected = self.load_expected(exposed)(*arguments)
        values: dict[Any, Any] = dict(zip(block.args, arguments, strict=True))
        for op, a, b_value in zip(instructions(block), actual, expected, strict=True):
            values[op.result] = b_value
            if problem := difference(a, b_value, self.tolerance):
                return self._inside(op, [values[operand] for operand in op.args]) or Divergence(
                    op, problem
                )
        return None

    def _inside(self, op: ops.HloOp, operands: list[Any]) -> Divergence | None:
        if isinstance(op, ops.CallOp | ops.FusionOp):
            return self.first_divergence(op.called_blocks()[0], operands)
        if isinstance(op, ops.ConditionalOp):
            chosen = op.chosen_branch(operands[0])
            return self.first_divergence(op.regions[chosen].block, [operands[1 + chosen]])
        if not isinstance(op, ops.WhileOp):
            return None
        body, (state,), trip = extract_computation(op.body.block), operands, 0
        goes_on = self.load_expected(extract_computation(op.condition.block))
        actual_step, expected_step = self.load_actual(body), self.load_expected(body)
        while goes_on(state):
            following = expected_step(state)
            if difference(actual_step(state), following, self.tolerance):
                found = self.first_divergence(op.body.block, [state])
                return found and found._replace(trips=(trip, *found.trips))
            state, trip = following, trip + 1
        return None
