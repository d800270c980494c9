"""How far two values are apart, result by result, and whether that is within bounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hlo_dialect.interpreters.arguments import describe_value, leaves
from hlo_dialect.interpreters.reference.numerics import element_of, widest
from hlo_dialect.values.element_types import F32, Array, ElementType
from hlo_dialect.values.literals import Value

_BOUND_FOR_DOUBLES, _BOUND_FOR_SINGLES = 1e-9, 1e-3
_EPSILONS_FOR_NARROW_FLOATS = 4
_EPSILONS_OF_AN_UPDATED_VALUE = 16
# An element counts towards its array's scale with at most this many times the median.
_OUTLIER = 10


@dataclass(frozen=True)
class Tolerance:
    """As in XLA, two floats differ only if they are beyond both bounds.

    Unless they are given, the relative bound suits the type, and the absolute one is the relative
    one times the `scale_of` the expected array.
    """

    absolute: float | None = None
    relative: float | None = None

    @property
    def is_given(self) -> bool:
        return self.absolute is not None or self.relative is not None

    def bounds(self, element: ElementType, scale: float) -> tuple[float, float]:
        """The absolute bound, and the relative one."""
        relative = _usual_bound(element) if self.relative is None else self.relative
        if self.absolute is not None:
            return self.absolute, relative
        return max(relative * scale, _noise_floor(element) if relative else 0), relative


def _usual_bound(element: ElementType) -> float:
    if element.component.bits == 64:
        return _BOUND_FOR_DOUBLES
    epsilon = float(element.component.float_info.eps)
    if element.component.bits <= 8:
        return epsilon  # Four steps of an f8 can take it to half its value, or to zero.
    return max(_BOUND_FOR_SINGLES, _EPSILONS_FOR_NARROW_FLOATS * epsilon)


def _noise_floor(element: ElementType) -> float:
    """The type's least step, or the subnormals that XLA flushes to zero."""
    part = element.component
    computed_in = part if part.bits == 64 else F32
    return max(float(part.float_info.smallest_subnormal), float(computed_in.float_info.tiny))


def scale_of(array: Array) -> float:
    """The mean magnitude. Zeros, NaNs and infinities are left out, and outliers are capped."""
    with np.errstate(all="ignore"):
        magnitudes = np.abs(widest(array))
        magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
        if not magnitudes.size:
            return 0.0
        middle = (magnitudes.size - 1) // 2
        median = np.partition(magnitudes, middle)[middle]
        return float(median * np.minimum(magnitudes / median, _OUTLIER).mean())


@dataclass(frozen=True)
class Difference:
    """How one result differs from what was expected of it.

    An element's *error* is its distance from the expected one, over the magnitude of that or the
    array's scale, whichever is larger. Integers, infinities and NaNs that do not match have an
    infinite one.
    """

    name: str
    shape: str
    is_float: bool
    # Where it is beyond the bounds.
    wrong: Array
    # Of the wrong element with the largest error, or of all if none is wrong.
    error: float = 0.0
    index: tuple[int, ...] = ()
    actual: str = ""
    expected: str = ""
    # How many elements are NaN on both sides, and whether all are zero on both.
    nans: int = 0
    is_zero: bool = False
    # Whether the first dimension counts devices.
    by_device: bool = False
    # For a whole array that was joined from tiles: the device that gave the element.
    device: int | None = None
    # How many elements are beyond the bounds, and yet not `wrong`.
    excused: int = 0

    @property
    def agrees(self) -> bool:
        return not self.wrong.any()

    @property
    def place(self) -> str:
        place = spell_place(self.name, self.index, by_device=self.by_device)
        return place if self.device is None else f"{place} on device {self.device}"

    @property
    def share(self) -> str:
        return f"{np.count_nonzero(self.wrong)} of {self.wrong.size} elements differ"

    def __str__(self) -> str:
        return f"{self.place} is {self.actual} against {self.expected}; {self.share}"


def spell_place(name: str, index: Sequence[int], *, by_device: bool = False) -> str:
    """`result 1 (%sum)[2, 0] on device 3`"""
    device, index = (f" on device {index[0]}", index[1:]) if by_device and index else ("", index)
    return f"{name}{list(index) if index else ''}{device}"


@dataclass(frozen=True)
class Comparison:
    """A `Difference` for each leaf of two values; or none, if their shapes do not match."""

    results: tuple[Difference, ...] = ()
    unlike_shapes: str = ""

    @property
    def agrees(self) -> bool:
        return not self.unlike_shapes and all(each.agrees for each in self.results)

    @property
    def worst_first(self) -> list[Difference]:
        return sorted(self.results, key=lambda each: (each.agrees, -each.error))

    @property
    def problem(self) -> str | None:
        """The worst way in which they disagree, in a line."""
        return None if self.agrees else self.unlike_shapes or str(self.worst_first[0])


def compare(
    actual: Value,
    expected: Value,
    tolerance: Tolerance | None = None,
    names: Sequence[str] = (),
    *,
    by_device: bool = False,
    excused: Sequence[Array] = (),
    earlier: Sequence[Array | None] = (),
) -> Comparison:
    """`names` has one for each leaf; `result_names` gives those of a module.

    With `by_device`, the first dimension of every array counts devices. `excused` has a mask
    for each leaf, of the elements that may be beyond the bounds if they are finite floats.
    `earlier` has for each leaf the array that it may be an update of, or None.
    """
    if describe_value(actual) != describe_value(expected):
        return Comparison((), f"{describe_value(actual)} against {describe_value(expected)}")
    count = len(leaves(expected))
    results = zip(
        names or _numbered(expected),
        leaves(actual),
        leaves(expected),
        excused or [np.array(False)] * count,
        earlier or [None] * count,
        strict=True,
    )
    return Comparison(
        tuple(_difference(*each, tolerance or Tolerance(), by_device) for each in results)
    )


def _numbered(value: Value) -> list[str]:
    if not isinstance(value, tuple):
        return ["result"]
    return [f"result {position}" for position in range(len(leaves(value)))]


@np.errstate(all="ignore")
def _difference(
    name: str,
    actual: Array,
    expected: Array,
    excused: Array,
    earlier: Array | None,
    tolerance: Tolerance,
    by_device: bool,
) -> Difference:
    element, nans, spared = element_of(expected), 0, 0
    a, b = widest(actual), widest(expected)
    if element.is_inexact:
        both_nan = np.isnan(a) & np.isnan(b)
        is_same, nans = (a == b) | both_nan, int(np.count_nonzero(both_nan))
        apart, magnitude, scale = np.abs(a - b), np.abs(b), scale_of(b)
        absolute, relative = tolerance.bounds(element, scale)
        is_near = np.isfinite(b) & (apart <= np.fmax(absolute, relative * magnitude))
        size = np.maximum(magnitude, scale)
        if earlier is not None and earlier.shape == b.shape and not tolerance.is_given:
            size = np.fmin(size, _size_of_update(widest(earlier), b, element, relative))
            is_near &= apart <= np.fmax(relative * size, _noise_floor(element))
        is_spared = ~is_near & excused & np.isfinite(apart)
        wrong, spared = (
            np.asarray(~(is_same | is_near | is_spared)),
            int(np.count_nonzero(is_spared)),
        )
        errors = apart / size
        errors = np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))
    else:
        wrong = np.asarray(a != b)
        errors = np.where(wrong, np.inf, 0)
    outline = (name, describe_value(expected), element.is_inexact, wrong)
    if not wrong.size:
        return Difference(*outline)
    worst = np.where(wrong, errors, -1).argmax() if wrong.any() else errors.argmax()
    at = tuple(map(int, np.unravel_index(worst, wrong.shape)))
    is_zero = not (a.any() or b.any())
    return Difference(
        *outline,
        float(errors[at]),
        at,
        str(actual[at]),
        str(expected[at]),
        nans,
        is_zero,
        by_device,
        excused=spared,
    )


def _size_of_update(old: Array, new: Array, element: ElementType, relative: float) -> Array:
    """A training step moves a weight by less than the bound, so the step is what to measure by."""
    update = new - old
    rounding = _EPSILONS_OF_AN_UPDATED_VALUE * float(element.component.float_info.eps) * np.abs(new)
    return np.asarray(np.maximum(np.maximum(np.abs(update), scale_of(update)), rounding / relative))


def identical(actual: Array, expected: Array) -> Array:
    """Where they are the same, down to the sign of a zero. One NaN is as good as another."""
    if not element_of(expected).is_inexact:
        return np.asarray(actual == expected)
    if expected.dtype.kind == "c":
        return identical(actual.real, expected.real) & identical(actual.imag, expected.imag)
    with np.errstate(all="ignore"):
        a, b = widest(actual), widest(expected)
        return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))


def distance(actual: Array, expected: Array) -> Array:
    """Negative where they are `identical`, and infinite where it cannot be measured."""
    with np.errstate(all="ignore"):
        is_float = element_of(expected).is_inexact
        apart = np.abs(widest(actual) - widest(expected)) if is_float else np.inf
    apart = np.nan_to_num(apart, nan=np.inf, posinf=np.inf)
    return np.where(identical(actual, expected), -1, apart)


def difference(actual: Value, expected: Value, tolerance: Tolerance) -> str | None:
    """The worst way in which `actual` is not `expected`, or None."""
    return compare(actual, expected, tolerance).problem
