"""Running the states of a module alike: on one engine, with the same arguments and constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError
from hlo_dialect.ops.base import blame
from hlo_dialect.tools.checking.comparison import Tolerance
from hlo_dialect.tools.checking.partitions import Partition, is_partition
from hlo_dialect.tools.checking.verdicts import Judge
from hlo_dialect.tools.diffing.matching import Matching
from hlo_dialect.tools.diffing.values import Errors, converted_arguments, errors_of
from hlo_dialect.tools.engines.by_name import Runner
from hlo_dialect.values.literals import Value
from hlo_dialect.xdsl_private import nested_ops


class Trial:
    """Holds other modules against the results of `module`."""

    def __init__(
        self,
        module: ModuleOp,
        arguments: Sequence[Any],
        load: Callable[[ModuleOp], Runner],
        tolerance: Tolerance,
    ) -> None:
        self.module, self.tolerance = module, tolerance
        self._arguments, self._load = arguments, load
        self._expected: Value = load(module)(*arguments)
        self._judge = Judge(module, arguments, tolerance)

    def errors(self, other: ModuleOp) -> Errors:
        """If it is a partition of the module, its tiles are joined."""
        result = self.run(other)
        if is_partition(other, self.module):
            result = Partition(self.module, other).join(result, self._expected).value
        return errors_of(self.module, self._arguments, self._expected, result, self.tolerance)

    def run(self, other: ModuleOp, variant: ModuleOp | None = None) -> Any:
        """A `variant` has the same parameters as `other`, and runs in its place."""
        if is_partition(other, self.module):
            partition = Partition(self.module, other)
            run = self._load(partition.on_all_devices(variant or other))
            return run(*partition.cut(self._arguments))
        is_alike = entry(other).arg_types == entry(self.module).arg_types
        arguments = self._arguments if is_alike else converted_arguments(other, self._arguments)
        return self._load(variant or other)(*arguments)

    def allowing_for_rounding(self, errors: Errors) -> tuple[Errors, bool]:
        """As `hlo-run` would judge them, and whether rounding explains all that differs."""
        if errors.comparison.unlike_shapes:
            return errors, False
        comparison, is_rounding = self._judge(errors.result, self._expected)
        if comparison.unlike_shapes:
            return errors, False
        return errors._replace(comparison=comparison), is_rounding


def carry_constants(new: ModuleOp, matching: Matching) -> None:
    """Each `{...}` gets its partner's value. A made-up one would make the results differ."""
    gone = [each.owner for each in matching.removed if isinstance(each.owner, ops.ConstantOp)]
    constants = (op for op in nested_ops(new) if isinstance(op, ops.ConstantOp))
    for op in [each for each in constants if each.literal.is_elided and each.result.uses]:
        partner = getattr(matching.old_of.get(op.result), "owner", None)
        # One that has moved into a fusion is still known by its name.
        moved = (each for each in gone if each.instruction_name == op.instruction_name)
        partner = partner or next(moved, None)
        if not (isinstance(partner, ops.ConstantOp) and partner.shape == op.shape):
            advice = "it has no counterpart to take one from; use --xla_dump_large_constants"
            raise blame(op, HloError(f"its value was left out of the dump, and {advice}"))
        op.literal = partner.literal
