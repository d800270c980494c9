"""`a * b + c` with one rounding, which NumPy lacks.

It follows Boldo and Melquiond, "Emulation of FMA and correctly rounded sums" (2008). To *round to
odd* is to take, of the two floats around an inexact value, the one whose last bit is set. Rounding
that once more, to fewer bits, gives the same as rounding the value itself.
"""

import math
from fractions import Fraction

import numpy as np

from hlo_dialect.interpreters.reference.numerics import convert, widest
from hlo_dialect.values.element_types import F64, Array, ElementType

# Multiplying by it splits an f64 into halves whose products are exact.
_SPLITTER = 2.0**27 + 1
# Between these magnitudes no step of the emulation overflows, or loses bits to underflow.
_LEAST, _GREATEST = 2.0**-400, 2.0**400


def multiply_add(a: Array, b: Array, c: Array, result: ElementType) -> Array:
    is_narrow = result is not F64 and max(a.itemsize, b.itemsize) < 8
    a, b, c = np.broadcast_arrays(*map(widest, (a, b, c)))
    if is_narrow:
        return convert(_odd_sum(a * b, c), result)  # That product is exact.
    product, product_error = _exact_product(a, b)
    total, total_error = _exact_sum(c, product)
    rest = _odd_sum(total_error, product_error)
    # Adding a zero could change the sign of another.
    fused = np.where(rest == 0, total, total + rest)
    is_safe = np.all([(x == 0) | (abs(x) > _LEAST) & (abs(x) < _GREATEST) for x in (a, b, c)], 0)
    unsafe = (x[~is_safe].tolist() for x in (a, b, c))
    fused[~is_safe] = list(map(_with_fractions, *unsafe))
    return fused


def _exact_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding took from it."""
    total = x + y
    part_of_y = total - x
    return total, (x - (total - part_of_y)) + (y - part_of_y)


def _exact_product(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded product, and what rounding took from it."""
    x_high, y_high = (each * _SPLITTER - (each * _SPLITTER - each) for each in (x, y))
    x_low, y_low, product = x - x_high, y - y_high, x * y
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _odd_sum(x: Array, y: Array) -> Array:
    total, error = map(np.asarray, _exact_sum(x, y))
    must_move = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)


def _with_fractions(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
