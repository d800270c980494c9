"""Finding the first pass that changes what a module computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError, require_module
from hlo_dialect.interpreters.arguments import describe_parameter, describe_value, leaves
from hlo_dialect.interpreters.budget import check_limits, check_memory, peak_memory
from hlo_dialect.interpreters.random_inputs import random_arguments, special_arguments
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.interpreters.reference.semantics import state_of
from hlo_dialect.passes.registry import Pipeline, parse_passes, run_pass
from hlo_dialect.structure import block_key, clone_module
from hlo_dialect.tools.checking.allowed_differences import unexplained_differences
from hlo_dialect.tools.checking.comparison import first_mismatch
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
_ORDINARY = "ordinary values"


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
    interpreter = ReferenceInterpreter(module, max_steps=max_steps)
    return interpreter.run(arguments), state_of(interpreter).steps.taken


def _generous(steps: int) -> int:
    return 4 * steps + 1000


class PassChecker:
    """Remembers what a module computes, and compares that with what it does after each pass.

    Raises `HloError` if the module cannot be run to begin with.
    """

    def __init__(
        self,
        module: ModuleOp,
        *,
        seed: int = 0,
        arguments: Sequence[Value] | None = None,
        max_steps: int | None = None,
    ) -> None:
        self._before = clone_module(module)
        self._position = -1
        self._cases: list[_Case] = []
        try:
            steps = MOST_STEPS if max_steps is None else max_steps
            self._run_before_the_passes(seed, arguments, steps)
        except HloError as error:
            message = f"the passes cannot be checked, as the module does not run: {error.message}"
            raise HloError(message, op=error.op) from None

    @property
    def input_count(self) -> int:
        return len(self._cases)

    def _run_before_the_passes(
        self, seed: int, given: Sequence[Value] | None, max_steps: int
    ) -> None:
        module, block = self._before, entry(self._before)
        verify(module)
        peak = peak_memory(block)
        check_memory(peak.nbytes + sum(shape_of(each).nbytes for each in block.args), peak.op, None)
        if given is not None:
            self._add("the given inputs", lambda: tuple(given), max_steps)
            max_steps = _generous(self._cases[0].steps)
        # Inputs on which the module fails, or loops for long, prove nothing; one must be good.
        failures = [self._try(_ORDINARY, partial(random_arguments, module, seed), max_steps)]
        steps = max((case.steps for case in self._cases), default=0)
        sizes = (op.shape.size for op in nested_ops(module) if isinstance(op, ops.HloOp))
        work = (1 + steps) * sum(_OP_WORK + abs(size) for size in sizes)
        count = min(max(_WORK // max(work, 1), _FEWEST_INPUTS), _MOST_INPUTS)
        for number in range(count - 1 if block.args else 0):
            # A change of rounding shows only on ordinary values, and a scalar is just one of them.
            if number < count - 1 - count // 4:
                title, make = "special values", partial(special_arguments, module, seed, number)
            else:
                title, make = _ORDINARY, partial(random_arguments, module, seed + number)
            failures.append(self._try(title, make, _generous(steps) // 4))
        if not self._cases and failures[0]:
            raise failures[0]

    def _add(self, title: str, make: Callable[[], tuple[Value, ...]], max_steps: int) -> None:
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
        self._position += 1
        blame = partial(Miscompile, pass_name, self._position)
        if _key(module) == _key(self._before):
            return None
        try:
            verify(module)
        except HloError as error:
            return blame(f"leaves an invalid module: {error.message}")
        for number, case in enumerate(self._cases):
            arguments = case.make_arguments()
            try:
                actual, steps = _run(module, arguments, _generous(case.steps))
            except HloError as error:
                problem: str | None = f"leaves a module that does not run: {error.message}"
                wrong: list[Array] = []
            else:
                problem, wrong = self._compare(case, arguments, actual)
                self._cases[number] = case._replace(expected=actual, steps=max(steps, case.steps))
            if problem:
                inputs = "\n".join(self._describe(case.title, arguments, wrong))
                return blame(problem, arguments, inputs)
        self._before = clone_module(module)
        return None

    def _compare(
        self, case: _Case, arguments: Sequence[Value], actual: Value
    ) -> tuple[str | None, list[Array]]:
        old, new = describe_value(case.expected), describe_value(actual)
        if old != new:
            return f"changes the result's shape from {old} to {new}", []
        wrong = unexplained_differences(
            self._before,
            arguments,
            case.expected,
            actual,
            max_steps=_generous(case.steps),
            is_ordinary=case.title == _ORDINARY,
        )
        if (found := first_mismatch(actual, case.expected, wrong)) is None:
            return None, []
        return (
            f"changes {found.place} from {found.expected} to {found.actual}; {found.share}",
            wrong,
        )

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
) -> Miscompile | None:
    """The first pass that changes a result, or None. The module is left as it was.

    The inputs are seeded, with special values among them; any `arguments` are tried first.
    `max_steps` bounds the trips of all loops in a run, at 25,000 unless given.
    Raises `HloError` if the module does not run before the passes, or if a pass raises it.
    """
    require_module(module)
    check_limits(max_steps=max_steps)
    passes = parse_passes(pipeline)
    checker = PassChecker(module, seed=seed, arguments=arguments, max_steps=max_steps)
    module = clone_module(module)
    for each in passes:
        run_pass(each, module)
        if miscompile := checker.after(each.name, module):
            return miscompile
    return None
