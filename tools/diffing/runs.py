"""Running the states of a module alike: on one engine, with the same arguments and constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.random_inputs import fill_elided_constants
from hlo_dialect.ops.base import blame
from hlo_dialect.tools.checking.comparison import Tolerance
from hlo_dialect.tools.diffing.matching import Matching
from hlo_dialect.tools.diffing.values import arguments_for
from hlo_dialect.tools.engines.by_name import Runner
from hlo_dialect.values.literals import ELIDED, Value
from hlo_dialect.xdsl_private import nested_ops


@dataclass(frozen=True)
class Trial:
    load: Callable[[ModuleOp], Runner]
    arguments: Sequence[Any]
    tolerance: Tolerance

    def run(self, module: ModuleOp) -> Value:
        result: Value = self.load(module)(*arguments_for(module, self.arguments))
        return result


def elided_constants(module: ModuleOp) -> list[ops.ConstantOp]:
    constants = (op for op in nested_ops(module) if isinstance(op, ops.ConstantOp))
    return [op for op in constants if op.literal.is_elided and op.result.uses]


def settle_constants(module: ModuleOp, seed: int | None) -> None:
    """Gives values to those that were dumped as `{...}`. Without a seed, they are an error."""
    if seed is not None:
        fill_elided_constants(module, seed)
    for op in elided_constants(module):
        raise blame(op, HloError(f"{ELIDED}; try --random-constants"))


def carry_constants(new: ModuleOp, matching: Matching) -> None:
    """Each `{...}` gets its partner's value. A made-up one would make the results differ."""
    gone = [each.owner for each in matching.removed if isinstance(each.owner, ops.ConstantOp)]
    for op in elided_constants(new):
        partner = getattr(matching.old_of.get(op.result), "owner", None)
        # One that has moved into a fusion is still known by its name.
        moved = (each for each in gone if each.instruction_name == op.instruction_name)
        partner = partner or next(moved, None)
        if not (isinstance(partner, ops.ConstantOp) and partner.shape == op.shape):
            advice = "it has no counterpart to take one from; use --xla_dump_large_constants"
            raise blame(op, HloError(f"its value was left out of the dump, and {advice}"))
        op.literal = partner.literal
