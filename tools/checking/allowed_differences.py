"""Whether two results differ by more than the three freedoms can explain.

No one tolerance would do: a sum that cancels has no correct digits, while `x + 0` must keep even
the sign of a zero. So the module is run again with noise in just the ops that have a freedom.
An element that the noise never moves must be equal bit for bit; the others may stray as far as
the noise took them, and a little further.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import Interpreter, OpImplResult, PythonValues
from xdsl.ir import Operation

from hlo_dialect import ops
from hlo_dialect.analysis.kernel_kinds import is_transcendental
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.arguments import leaves
from hlo_dialect.interpreters.devices.running import on_devices
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.interpreters.reference.numerics import convert, element_of, widest
from hlo_dialect.ops.collectives import ReducingCollectiveOp
from hlo_dialect.tools.checking.activity import now_doing
from hlo_dialect.tools.checking.comparison import distance
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.literals import Value
from hlo_dialect.xdsl_private import Intercepting, nested_ops

TRIALS = 24
# Noise makes a sum that cancels larger. In the last trials it comes out as zero instead.
_CANCELLING_TRIALS = 2
_MOST_BYTES_OF_SUMS = 1 << 28
_MANY_ELEMENTS = 1000
_FEW_TERMS = 8
# The noise is up to this many units in the last place, and the margin this many times its effect.
_ULPS = 4
_MARGIN = 4
# What stands in, in turn, for a value that an overflow could have made anything.
_ANYTHING = (np.nan, 0.0, np.inf, -np.inf, 1.0, -1.0)

_SUMMING = (
    ops.BatchNormOp,
    ops.CholeskyOp,
    ops.ConvolutionOp,
    ops.DotLikeOp,
    ops.FftOp,
    ops.TriangularSolveOp,
)
_COMBINING = (ops.ReducingOp, ops.ScatterOp, ops.SelectAndScatterOp, ReducingCollectiveOp)
_ADDING = (ops.AddOp, ops.SubtractOp)
# A partitioner may apply these to each term of a sum. A total of zero can then have either sign.
_SCALING = (ops.NegateOp, ops.MultiplyOp, ops.DivideOp)


def _has_free_order(op: Operation) -> bool:
    if isinstance(op, _COMBINING):
        return any(
            isinstance(inner, (*_ADDING, ops.MultiplyOp, ops.CallOp)) for inner in nested_ops(op)
        )
    return isinstance(op, _SUMMING)


def _may_be_fused(op: Operation) -> bool:
    uses = op.results[0].uses if isinstance(op, ops.MultiplyOp) else ()
    return any(isinstance(use.operation, _ADDING) for use in uses)


class _SumKeeper(Interpreter.Listener):
    """Keeps what each op with a free order gave, in each of its runs."""

    def __init__(self) -> None:
        self.sums: defaultdict[Operation, deque[Any]] = defaultdict(deque)
        self._nbytes = 0

    def did_interpret_op(self, op: Operation, results: PythonValues) -> None:
        if _has_free_order(op) and self._nbytes < _MOST_BYTES_OF_SUMS:
            self._nbytes += sum(array.nbytes for array in leaves(results))
            self.sums[op].append(results[0])


class _NoisyInterpreter(Intercepting, ReferenceInterpreter):
    """Trials come in pairs, with the same noise in opposite directions."""

    def __init__(
        self, module: ModuleOp, trial: int, max_steps: int | None, overflows: bool, regroups: bool
    ) -> None:
        super().__init__(module, max_steps=max_steps)
        self.listeners = (Interpreter.Listener(),)
        self._generator = np.random.default_rng(trial // 2)
        self._direction = (-1) ** trial
        self._overflows, self._regroups = overflows, regroups
        self.exact_sums: Mapping[Operation, deque[Any]] = {}
        self._anything = _ANYTHING[trial % len(_ANYTHING)]

    def intercept(
        self, op: Operation, inputs: PythonValues, run: Callable[..., OpImplResult]
    ) -> OpImplResult:
        is_reordered = _has_free_order(op)
        is_by_terms = self._regroups and isinstance(op, _ADDING + _SCALING)
        is_regrouped = is_by_terms and isinstance(op, _ADDING)
        if not (is_reordered or is_by_terms or is_transcendental(op) or _may_be_fused(op)):
            return run(op, inputs)
        with np.errstate(all="ignore"):
            outcome = run(op, self._noisy(inputs) if is_reordered or is_regrouped else inputs)
            flips_zeros = is_by_terms or isinstance(op, _SUMMING)
            result = self._noisy(outcome.values[0], flips_zeros=flips_zeros)
            if exact := self.exact_sums.get(op):
                result = _cancelled(exact.popleft(), result)
            if not self._overflows:
                return outcome._replace(values=(result,))
            if is_reordered and any(map(_may_overflow, leaves(inputs))):
                result = self._unknown(result, True)
            elif isinstance(op, ops.MultiplyOp):
                result = self._unknown(result, _left_the_range(outcome.values[0], inputs))
            elif is_regrouped:
                (total,) = run(op, inputs).values
                result = self._unknown(result, _order_decides_overflow(total, inputs))
        return outcome._replace(values=(result,))

    def _noisy(self, value: Any, *, flips_zeros: bool = False) -> Any:
        if isinstance(value, tuple):
            return tuple(self._noisy(each, flips_zeros=flips_zeros) for each in value)
        if not (element := element_of(value)).is_inexact:
            return value
        wide = widest(value)
        ulps = self._direction * self._generator.uniform(-_ULPS, _ULPS, (2, *value.shape))
        ulps += np.sign(ulps)
        step = (ulps[0] + 1j * ulps[1] if element.is_complex else ulps[0]) * _ulp(value)
        zeros = np.where(ulps[0] < 0, -wide, wide) if flips_zeros else wide
        moved = np.where(wide == 0, zeros, np.where(np.isfinite(wide), wide + step, wide))
        return convert(moved, element)

    def _unknown(self, value: Any, where: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._unknown(each, where) for each in value)
        element = element_of(value)
        return (
            convert(np.where(where, self._anything, widest(value)), element)
            if element.is_inexact
            else value
        )


def _noisy_run(
    module: ModuleOp,
    arguments: Sequence[Value],
    trial: int,
    max_steps: int | None,
    overflows: bool,
    regroups: bool,
) -> Any:
    def run(each: ModuleOp, *given: Value) -> Any:
        noisy = _NoisyInterpreter(each, trial, max_steps, overflows, regroups)
        if trial >= TRIALS - _CANCELLING_TRIALS:
            exact, keeper = ReferenceInterpreter(each, max_steps=max_steps), _SumKeeper()
            exact.listeners = (keeper,)
            exact.run(given)
            noisy.exact_sums = keeper.sums
        return noisy.run(given)

    return on_devices(module, lambda each: partial(run, each), leading_dimension(module))(
        *arguments
    )


def _cancelled(exact: Any, noisy: Any) -> Any:
    if isinstance(exact, tuple):
        return tuple(map(_cancelled, exact, noisy))
    if exact.shape != noisy.shape:
        return noisy
    is_all_noise = distance(noisy, exact) > np.abs(widest(exact))
    return np.where(is_all_noise, np.zeros_like(noisy), noisy)


def _ulp(array: Array) -> Any:
    info = element_of(array).component.float_info
    return np.maximum(np.abs(widest(array)) * float(info.eps), float(info.smallest_subnormal))


def _may_overflow(array: Array) -> bool:
    """Whether a sum of products of such elements could overflow in one order and not in another."""
    if not (element := element_of(array)).is_inexact:
        return False
    magnitudes = np.abs(widest(array))
    limit = float(element.component.float_info.max) ** 0.5 / 2
    return bool(((magnitudes > limit) & np.isfinite(magnitudes)).any())


def _order_decides_overflow(total: Array, terms: Sequence[Array]) -> Any:
    """Where two terms overflowed, or are so large that they might with a third between them."""
    if not (element := element_of(total)).is_inexact:
        return False
    x, y, result = (np.abs(widest(each)) for each in (*terms, total))
    are_large = np.minimum(x, y) > float(element.component.float_info.max) / _FEW_TERMS
    return np.isfinite(x) & np.isfinite(y) & (are_large | np.isinf(result))


def _left_the_range(product: Array, factors: Sequence[Array]) -> Any:
    """Where a product overflowed or vanished, which inside a fused multiply-add it would not."""
    x, y, result = map(widest, (*factors, product))
    is_ordinary = np.isfinite(x) & np.isfinite(y) & (x != 0) & (y != 0)
    return is_ordinary & (~np.isfinite(result) | (result == 0))


class _Leeway:
    """How far each element of one result has been seen to move."""

    def __init__(self, expected: Array, overflows: bool) -> None:
        self.expected = expected
        self.is_float = element_of(expected).is_inexact
        self._is_bounded = self.is_float and not overflows
        # Negative where it has not moved at all, and infinite where it may be anything.
        self.distance = np.full(expected.shape, -1.0)

    def widen(self, noisy: Array) -> None:
        if noisy.shape != self.expected.shape:
            self.distance[...] = np.inf
        else:
            moved = distance(noisy, self.expected)
            moved = np.where(np.isinf(moved) & self._is_bounded, -1, moved)
            self.distance = np.asarray(np.maximum(self.distance, moved))

    def exceeded_by(self, actual: Array) -> Array:
        rounding = 2 * np.nan_to_num(_ulp(self.expected), posinf=0) if self.is_float else 0
        with np.errstate(all="ignore"):
            allowed = np.where(self.distance < 0, -1, _MARGIN * self.distance + rounding)
        return np.asarray(distance(actual, self.expected) > allowed)


class Reach:
    """How far rounding moves a module's results. It makes noisy runs only as a question needs them.

    `expected` is the reference engine's result, from which the noise is measured. Without
    `overflows`, a float that the noise takes out of range is not free to be anything. With
    `regroups`, a chain of additions is one sum in any order, as it is for a partitioner.
    """

    def __init__(
        self,
        module: ModuleOp,
        arguments: Sequence[Value],
        expected: Value,
        *,
        max_steps: int | None = None,
        overflows: bool = True,
        regroups: bool = False,
    ) -> None:
        self._run = partial(
            _noisy_run,
            module,
            arguments,
            max_steps=max_steps,
            overflows=overflows,
            regroups=regroups,
        )
        self._leeways = [_Leeway(each, overflows) for each in leaves(expected)]
        self._runs = 0

    def exceeded_by(
        self,
        *actuals: Value,
        is_ordinary: bool = False,
        among: Sequence[Array] = (),
        trials: int = TRIALS,
    ) -> list[Array]:
        """For each leaf, where any of the `actuals` is further away than it is free to be.

        On ordinary arguments, which meet no overflow, a gross difference is believed sooner.
        `among` has a mask for each leaf, if only some elements are in question.
        """
        wrong = self._exceeding(actuals, among)
        gross = max(sum(map(np.count_nonzero, wrong)) // 2, _MANY_ELEMENTS)
        for trial in range(self._runs, trials):
            left = sum(map(np.count_nonzero, wrong))
            if not left or (is_ordinary and trial >= 2 and left > gross):
                break
            self._runs += 1
            try:
                with now_doing(f"asking whether rounding explains it: run {trial + 1} of {trials}"):
                    noisy = self._run(trial)
            except HloError:
                continue  # The noise kept a loop going.
            for array, leeway in zip(leaves(noisy), self._leeways, strict=True):
                leeway.widen(array)
            wrong = self._exceeding(actuals, among)
        return wrong

    def _exceeding(self, actuals: Sequence[Value], among: Sequence[Array]) -> list[Array]:
        masks = [
            np.asarray(np.any([leeway.exceeded_by(array) for array in arrays], 0))
            for leeway, *arrays in zip(self._leeways, *map(leaves, actuals), strict=True)
        ]
        return [np.asarray(a & b) for a, b in zip(masks, among, strict=True)] if among else masks
