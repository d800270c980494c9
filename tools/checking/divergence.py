"""At which instruction two engines part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from hlo_dialect import ops
from hlo_dialect.analysis.devices import Spread
from hlo_dialect.builder import Builder
from hlo_dialect.computations import computation_name, entry, set_root, terminator
from hlo_dialect.errors import require
from hlo_dialect.interpreters.arguments import leaves, packed
from hlo_dialect.interpreters.devices.running import (
    Loader,
    Runner,
    for_each_device,
    pinned,
    spread_for,
)
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.ops.base import instructions
from hlo_dialect.passes.registry import run_passes
from hlo_dialect.passes.trimming.extraction import extract_computation
from hlo_dialect.tools.checking.activity import now_doing
from hlo_dialect.tools.checking.comparison import Difference, Tolerance
from hlo_dialect.tools.checking.verdicts import judge
from hlo_dialect.values.shapes import Shape, shape_of

# Fewer than for a verdict: each one is a run that keeps every value, and some will be wrong.
_NOISY_RUNS = 8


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
            differences = iter(self._differences(exposed, arguments, actual, expected))
        values: dict[Any, Any] = dict(zip(block.args, arguments, strict=True))
        for op, value in zip(instructions(block), expected, strict=True):
            values[op.result] = value
            for number, found in enumerate(islice(differences, len(op.shape.leaves()))):
                if not found.agrees:
                    name = f"result {number}" if op.shape.is_tuple else "result"
                    inner = self._inside(op, [values[operand] for operand in op.args])
                    return inner or Divergence(op, str(replace(found, name=name)))
        return None

    def _placed(self, module: ModuleOp) -> ModuleOp:
        return pinned(module, self.spread) if self.spread else module

    def _on_both(self, module: ModuleOp) -> tuple[Runner, Runner]:
        module = self._placed(module)
        return self.load_actual(module), self.load_expected(module)

    def _differences(
        self, module: ModuleOp, arguments: Sequence[Any], actual: Any, expected: Any
    ) -> Sequence[Difference]:
        judgement = judge(module, arguments, (actual, expected), self.tolerance, _NOISY_RUNS)
        require(not judgement.comparison.unlike_shapes, "the dynamic sizes of some values differ")
        return judgement.comparison.results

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
        actual_step, expected_step = self._on_both(body := extract_computation(op.body.block))
        while goes_on(state).all():
            with now_doing(f"comparing trip {trip:,} of a loop"):
                actual, following = actual_step(state), expected_step(state)
            if not all(each.agrees for each in self._differences(body, [state], actual, following)):
                found = self.within(op.body.block, [state])
                return found and found._replace(trips=(trip, *found.trips))
            state, trip = following, trip + 1
        return None
