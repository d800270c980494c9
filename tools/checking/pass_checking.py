"""Finding the first pass that changes what a module computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.analysis.devices import running_spread, spread_of
from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError, require_module
from hlo_dialect.interpreters.arguments import describe_parameter, describe_value, leaves
from hlo_dialect.interpreters.budget import check_limits, check_memory, peak_memory
from hlo_dialect.interpreters.devices.running import on_devices, pinned
from hlo_dialect.interpreters.devices.shards import (
    leading_dimension,
    shapes_to_draw,
    stacked_arguments,
)
from hlo_dialect.interpreters.random_inputs import random_arguments, special_arguments
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.interpreters.reference.semantics import state_of
from hlo_dialect.passes.registry import Pipeline, parse_passes, run_pass
from hlo_dialect.structure import block_key, clone_module
from hlo_dialect.tools.checking.activity import now_doing
from hlo_dialect.tools.checking.allowed_differences import Reach
from hlo_dialect.tools.checking.comparison import Tolerance, compare, spell_place
from hlo_dialect.tools.checking.partitions import Partition, is_partition
from hlo_dialect.tools.checking.result_names import result_names
from hlo_dialect.tools.reports.summaries import summary
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.literals import Value
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.verifier import verify
from hlo_dialect.xdsl_private import nested_ops

MOST_STEPS = 25_000
# A cheap module runs on many inputs, so that even a scalar meets every special value. The cost
# is counted in elements, and running an op at all costs as much as _OP_WORK of them.
_FEWEST_INPUTS, _MOST_INPUTS = 7, 96
_WORK = 1 << 23
_OP_WORK = 1 << 11
_SHOWN_ARGUMENTS = 8
_ORDINARY, _SPECIAL, _GIVEN = "ordinary values", "special values", "the given inputs"


@dataclass(frozen=True)
class Miscompile:
    """A pass, and what it did wrong. The `arguments` are None if it left an invalid module."""

    pass_name: str
    position: int
    problem: str
    arguments: tuple[Value, ...] | None = None
    inputs: str = ""

    def __str__(self) -> str:
        heading = f"pass {self.position + 1}, {self.pass_name}, {self.problem}"
        return f"{heading}\n{self.inputs}" if self.inputs else heading


class _Case(NamedTuple):
    title: str
    make_arguments: Callable[[], tuple[Value, ...]]
    expected: Value
    steps: int


def _run(module: ModuleOp, arguments: Sequence[Value], max_steps: int) -> tuple[Value, int]:
    """The result, and the most trips that a device took."""
    steps = []

    def run(each: ModuleOp, *given: Value) -> Any:
        interpreter = ReferenceInterpreter(each, max_steps=max_steps)
        result = interpreter.run(given)
        steps.append(state_of(interpreter).steps.taken)
        return result

    run_all = on_devices(module, lambda each: partial(run, each), leading_dimension(module))
    return run_all(*arguments), max(steps)


def _generous(steps: int) -> int:
    return 4 * steps + 1000


class PassChecker:
    """Remembers what a module computes, and compares that with what it does after each pass.

    Once a pass has partitioned the module, it and all later ones answer to the last whole module.
    Raises `HloError` if the module cannot be run to begin with.
    """

    def __init__(
        self,
        module: ModuleOp,
        *,
        seed: int = 0,
        arguments: Sequence[Value] | None = None,
        max_steps: int | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        self._before = clone_module(module)
        self._key = _key(self._before)
        self._names = result_names(module)
        self._tolerance = tolerance or Tolerance()
        self._partition: Partition | None = None
        # Each pass so far, and whether it changed the module.
        self._passes: list[tuple[str, bool]] = []
        self._cases: list[_Case] = []
        try:
            steps = MOST_STEPS if max_steps is None else max_steps
            self._run_before_the_passes(seed, arguments, steps)
        except HloError as error:
            message = f"the passes cannot be checked, as the module does not run: {error.message}"
            raise HloError(message, op=error.op) from None

    def summary(self) -> Iterator[str]:
        """What has been shown, if no pass went wrong."""
        sets = f"{len(self._cases)} set{'s' * (len(self._cases) != 1)}"
        beyond = " beyond the given bounds" * self._tolerance.is_given
        yield f"no pass changes a result{beyond}, on {sets} of inputs"
        if self._partition:
            yield from self._partition.remarks()
        busy = {name for name, changed in self._passes if changed}
        if idle := list(dict.fromkeys(name for name, _ in self._passes if name not in busy)):
            yield f"not put to the test, for changing nothing in this module: {', '.join(idle)}"

    def _run_before_the_passes(
        self, seed: int, given: Sequence[Value] | None, max_steps: int
    ) -> None:
        module, block = self._before, entry(self._before)
        verify(module)
        peak = peak_memory(block)
        needed = peak.nbytes + sum(shape_of(each).nbytes for each in block.args)
        check_memory(needed * running_spread(module).copies, peak.op, None)
        shapes = shapes_to_draw(module)

        def drawn(make: Callable[..., Any], *numbers: int) -> Callable[[], tuple[Value, ...]]:
            return lambda: stacked_arguments(module, make(module, *numbers, shapes))

        if given is not None:
            self._add(_GIVEN, partial(stacked_arguments, module, given), max_steps)
            max_steps = _generous(self._cases[0].steps)
        # Inputs on which the module fails, or loops for long, prove nothing; one must be good.
        failures = [self._try(_ORDINARY, drawn(random_arguments, seed), max_steps)]
        steps = max((case.steps for case in self._cases), default=0)
        sizes = (op.shape.size for op in nested_ops(module) if isinstance(op, ops.HloOp))
        # A whole module may be partitioned later, and is then run once for each device.
        work = (1 + steps) * spread_of(module).devices * sum(_OP_WORK + abs(size) for size in sizes)
        count = min(max(_WORK // max(work, 1), _FEWEST_INPUTS), _MOST_INPUTS)
        for number in range(count - 1 if block.args else 0):
            # A change of rounding shows only on ordinary values, and a scalar is just one of them.
            if number < count - 1 - count // 4:
                title, make = _SPECIAL, drawn(special_arguments, seed, number)
            else:
                title, make = _ORDINARY, drawn(random_arguments, seed + number)
            failures.append(self._try(title, make, _generous(steps) // 4))
        if not self._cases and failures[0]:
            raise failures[0]

    def _add(self, title: str, make: Callable[[], tuple[Value, ...]], max_steps: int) -> None:
        with now_doing(
            f"running the module before the passes, on set {len(self._cases) + 1} of inputs"
        ):
            self._cases.append(_Case(title, make, *_run(self._before, make(), max_steps)))

    def _try(
        self, title: str, make: Callable[[], tuple[Value, ...]], max_steps: int
    ) -> HloError | None:
        try:
            self._add(title, make, max_steps)
        except HloError as error:
            return error
        return None

    def after(self, pass_name: str, module: ModuleOp) -> Miscompile | None:
        """What is wrong with `module`, which the named pass has just had."""
        blame = partial(Miscompile, pass_name, len(self._passes))
        before, self._key = self._key, _key(module)
        self._passes.append((pass_name, self._key != before))
        if self._key == before:
            return None
        try:
            verify(module)
            if self._partition is None and is_partition(module, self._before):
                self._partition = Partition(self._before, module)
        except HloError as error:
            return blame(f"leaves an invalid module: {error.message}")
        if self._partition:
            module = self._partition.on_all_devices(module)
        elif leading_dimension(self._before) and not leading_dimension(module):
            # The pass has removed the last collective, but the inputs are still for each device.
            module = pinned(clone_module(module), running_spread(self._before))
        for number, case in enumerate(self._cases):
            arguments = case.make_arguments()
            with now_doing(f"checking {pass_name} on set {number + 1} of {len(self._cases)}"):
                problem, wrong = self._check(number, module, arguments)
            if problem:
                inputs = "\n".join(self._describe(case.title, arguments, wrong))
                return blame(problem, arguments, inputs)
        if self._partition is None:
            self._before = clone_module(module)
        return None

    def _check(
        self, number: int, module: ModuleOp, arguments: Sequence[Value]
    ) -> tuple[str | None, list[Array]]:
        """What is wrong on one set of inputs, and where in each leaf."""
        case, partition = self._cases[number], self._partition
        devices: list[Array] = []
        try:
            if partition:
                pieces, _ = _run(module, partition.cut(arguments), _generous(case.steps))
                actual, devices = partition.join(pieces, case.expected)
            else:
                actual, steps = _run(module, arguments, _generous(case.steps))
                self._cases[number] = case._replace(expected=actual, steps=max(steps, case.steps))
        except HloError as error:
            return f"leaves a module that does not run: {error.message}", []
        old, new = describe_value(case.expected), describe_value(actual)
        if old != new:
            return f"changes the result's shape from {old} to {new}", []
        wrong = self._wrong_elements(case, arguments, actual)
        for position, mask in enumerate(wrong):
            if mask.any():
                at = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
                by_device = bool(leading_dimension(self._before))
                place = spell_place(self._names[position], at, by_device=by_device)
                place += f" on device {devices[position][at]}" if devices and not by_device else ""
                old, new = (str(leaves(each)[position][at]) for each in (case.expected, actual))
                share = f"{np.count_nonzero(mask)} of {mask.size} elements differ"
                return f"changes {place} from {old} to {new}; {share}", wrong
        return None, []

    def _wrong_elements(
        self, case: _Case, arguments: Sequence[Value], actual: Value
    ) -> list[Array]:
        beyond = []
        if self._tolerance.is_given:
            beyond = [x.wrong for x in compare(actual, case.expected, self._tolerance).results]
            # No bound is meant for a sum that overflows in one order and not in another.
            if case.title != _SPECIAL:
                return beyond
        reach = Reach(
            self._before,
            arguments,
            case.expected,
            max_steps=_generous(case.steps),
            regroups=self._partition is not None,
        )
        return reach.exceeded_by(actual, is_ordinary=case.title == _ORDINARY, among=beyond)

    def _describe(
        self, title: str, arguments: Sequence[Value], wrong: list[Array]
    ) -> Iterator[str]:
        """The arguments, and for a large one of the result's shape the element to look at."""
        yield f"on {title}:" if arguments else "the module takes no inputs"
        mask = next((each for each in wrong if each.any()), None)
        for number, argument in enumerate(arguments[:_SHOWN_ARGUMENTS]):
            for array in leaves(argument):
                text = summary(array)
                if "..." in text and mask is not None and mask.shape == array.shape:
                    text += f"\n  at that index: {array.reshape(-1)[mask.argmax()]!s}"
                name = describe_parameter(entry(self._before), number)
                yield f"  {name}: {text}".replace("\n", "\n  ")
        if len(arguments) > _SHOWN_ARGUMENTS:
            yield f"  and {len(arguments) - _SHOWN_ARGUMENTS} more"


def _key(module: ModuleOp) -> object:
    return block_key(module.body.block, exact=True)


def check_passes(
    module: ModuleOp,
    pipeline: Pipeline,
    *,
    seed: int = 0,
    arguments: Sequence[Value] | None = None,
    max_steps: int | None = None,
    abs_error_bound: float | None = None,
    rel_error_bound: float | None = None,
) -> Miscompile | None:
    """The first pass that changes a result, or None. The module is left as it was.

    The inputs are seeded, with special values among them; any `arguments` are tried first.
    `max_steps` bounds the trips of all loops in a run, at 25,000 unless given.
    With an error bound, a float may change as far as that allows, and no further.
    Raises `HloError` if the module does not run before the passes, or if a pass raises it.
    """
    require_module(module)
    check_limits(
        max_steps=max_steps, abs_error_bound=abs_error_bound, rel_error_bound=rel_error_bound
    )
    passes = parse_passes(pipeline)
    tolerance = Tolerance(abs_error_bound, rel_error_bound)
    checker = PassChecker(
        module, seed=seed, arguments=arguments, max_steps=max_steps, tolerance=tolerance
    )
    module = clone_module(module)
    for each in passes:
        run_pass(each, module)
        if miscompile := checker.after(each.name, module):
            return miscompile
    return None
