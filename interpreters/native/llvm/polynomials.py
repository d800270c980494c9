"""Near-minimax polynomials, derived from Taylor series by Chebyshev economisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from hlo_dialect.interpreters.native.llvm.assembler import Value


class Series(NamedTuple):
    """A power series, the interval where it is wanted, and the degrees that f32 and f64 need."""

    coefficient: Callable[[int], float]
    terms: int
    low: float
    high: float
    degrees: dict[str, int]

    def __hash__(self) -> int:
        return hash(self.coefficient)

    def __call__(self, x: Value) -> Value:
        return _evaluate(_economized(self, self.degrees[x.scalar]), x)


def _evaluate(coefficients: list[float], x: Value) -> Value:
    """Horner's rule on the even and the odd powers apart, which halves the chain of latencies."""

    def horner(terms: list[float], at: Value) -> Value:
        total = at.like(terms[-1])
        for term in reversed(terms[:-1]):
            total = total.multiply_add(at, term)
        return total

    if len(coefficients) < 5:
        return horner(coefficients, x)
    square = x * x
    return horner(coefficients[1::2], square).multiply_add(x, horner(coefficients[::2], square))


@cache
def _economized(series: Series, degree: int) -> list[float]:
    """Trades each highest power for the lower ones that differ least from it on the interval."""
    scale, shift = (
        2 / (series.high - series.low),
        (series.high + series.low) / (series.low - series.high),
    )
    chebyshev = [[1.0], [shift, scale]]
    while len(chebyshev) < series.terms:
        older, last = chebyshev[-2:]
        rows = zip([*last, 0], [0, *last], [*older, 0, 0], strict=True)
        chebyshev.append([2 * (shift * same + scale * lower) - old for same, lower, old in rows])
    coefficients = [series.coefficient(power) for power in range(series.terms)]
    for power in reversed(range(degree + 1, series.terms)):
        amount = coefficients.pop() / chebyshev[power][power]
        coefficients = [
            c - amount * t for c, t in zip(coefficients, chebyshev[power], strict=False)
        ]
    return coefficients


# (exp(r) - 1 - r) / r^2
EXP = Series(lambda k: 1 / math.factorial(k + 2), 16, -0.347, 0.347, {"float": 4, "double": 10})
# (2 atanh(s) - 2 s) / s^3, in s^2
LOG = Series(lambda k: 2 / (2 * k + 3), 14, 0, 0.0295, {"float": 2, "double": 7})
# (sin(r) - r) / r^3, in r^2
SIN = Series(
    lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 3), 13, 0, 2.5, {"float": 3, "double": 8}
)
# (atan(t) - t) / t^3, in t^2
ATAN = Series(lambda k: (-1) ** (k + 1) / (2 * k + 3), 26, 0, 0.172, {"float": 4, "double": 11})
# erf(x) / x, in x^2. Its terms cancel, so it is good for f32 results in f64 arithmetic.
ERF = Series(
    lambda k: 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)),
    64,
    0,
    15.5,
    {"double": 16},
)
