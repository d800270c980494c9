"""At which instruction two engines part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from hlo_dialect import ops
from hlo_dialect.analysis.devices import Spread
from hlo_dialect.builder import Builder
from hlo_dialect.computations import computation_name, entry, set_root, terminator
from hlo_dialect.interpreters.arguments import leaves, packed
from hlo_dialect.interpreters.devices.running import for_each_device, pinned, spread_for
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.ops.base import instructions
from hlo_dialect.passes.registry import run_passes
from hlo_dialect.passes.trimming.extraction import extract_computation
from hlo_dialect.tools.checking.activity import now_doing
from hlo_dialect.tools.checking.comparison import Tolerance, compare
from hlo_dialect.tools.engines.by_name import Runner
from hlo_dialect.values.shapes import Shape, shape_of

Loader = Callable[[ModuleOp], Runner]


class Divergence(NamedTuple):
    op: ops.HloOp
    difference: str
    # The trips of the loops around it, outermost first.
    trips: tuple[int, ...] = ()


def first_divergence(
    module: ModuleOp, arguments: Sequence[Any], loaders: Sequence[Loader], tolerance: Tolerance
) -> Divergence | None:
    """The first instruction whose values differ, looking inside calls, branches and loops.

    It makes every value a result, which changes what the engines fuse. So it finds nothing
    if the fault is in one particular fusion.
    """
    rows = leading_dimension(module)
    if spread := spread_for(module, rows):
        module = for_each_device(module, spread)
        run_passes(module, "sharding-remover")
        shape = Shape.tuple_of(map(shape_of, entry(module).args))
        arrays = (
            np.repeat(x if rows else x[np.newaxis], spread.devices // (rows or 1), 0)
            if leaf.is_array
            else x
            for x, leaf in zip(leaves(tuple(arguments)), shape.leaves(), strict=True)
        )
        arguments = packed(shape, arrays)
    return _Search(loaders[0], loaders[1], tolerance, spread).within(entry(module), arguments)


class _Search(NamedTuple):
    load_actual: Loader
    load_expected: Loader
    tolerance: Tolerance
    # If there is one, every array has a row for each of its devices.
    spread: Spread | None

    def within(self, block: Block, arguments: Sequence[Any]) -> Divergence | None:
        exposed = extract_computation(block)
        b = Builder.before(terminator(entry(exposed)))
        set_root(entry(exposed), b.tuple(*(op.result for op in instructions(entry(exposed)))))
        with now_doing(f"comparing every value of %{computation_name(block)}"):
            actual, expected = (run(*arguments) for run in self._on_both(exposed))
        values: dict[Any, Any] = dict(zip(block.args, arguments, strict=True))
        for op, a, b_value in zip(instructions(block), actual, expected, strict=True):
            values[op.result] = b_value
            if problem := self._difference(a, b_value):
                operands = [values[operand] for operand in op.args]
                return self._inside(op, operands) or Divergence(op, problem)
        return None

    def _placed(self, module: ModuleOp) -> ModuleOp:
        return pinned(module, self.spread) if self.spread else module

    def _on_both(self, module: ModuleOp) -> tuple[Runner, Runner]:
        module = self._placed(module)
        return self.load_actual(module), self.load_expected(module)

    def _difference(self, actual: Any, expected: Any) -> str | None:
        return compare(actual, expected, self.tolerance, by_device=bool(self.spread)).problem

    def _inside(self, op: ops.HloOp, operands: list[Any]) -> Divergence | None:
        """Not where the devices take different branches, or different numbers of trips."""
        if isinstance(op, ops.CallOp | ops.FusionOp):
            return self.within(op.called_blocks()[0], operands)
        if isinstance(op, ops.ConditionalOp):
            chosen, *others = {op.chosen_branch(each) for each in operands[0].reshape(-1)}
            return None if others else self.within(op.regions[chosen].block, [operands[1 + chosen]])
        if not isinstance(op, ops.WhileOp):
            return None
        (state,), trip = operands, 0
        goes_on = self.load_expected(self._placed(extract_computation(op.condition.block)))
        actual_step, expected_step = self._on_both(extract_computation(op.body.block))
        while goes_on(state).all():
            with now_doing(f"comparing trip {trip:,} of a loop"):
                actual, following = actual_step(state), expected_step(state)
            if self._difference(actual, following):
                found = self.within(op.body.block, [state])
                return found and found._replace(trips=(trip, *found.trips))
            state, trip = following, trip + 1
        return None
