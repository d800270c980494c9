"""Arrays in a line or two, for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hlo_dialect.interpreters.arguments import describe_value, leaves
from hlo_dialect.interpreters.reference.numerics import widest
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.literals import Literal, Value
from hlo_dialect.values.shapes import Shape

_SHOWN_WHOLE = 24
_SHOWN_FIRST = 6


def summary(array: Array) -> str:
    """A small array whole, as HLO spells it; of a large one the first elements and statistics."""
    if array.size <= _SHOWN_WHOLE and max(array.shape, default=0) <= _SHOWN_WHOLE:
        return f"{describe_value(array)} {Literal.of(array)}"
    if not array.size:
        return describe_value(array)
    first = str(Literal.of(array.reshape(-1)[:_SHOWN_FIRST])).removesuffix("}")
    return f"{describe_value(array)} {first}, ...}}\n  {_statistics(array)}"


def _statistics(array: Array) -> str:
    if array.dtype == bool:
        return f"{int(array.sum())} true"
    values = widest(array)
    is_nan, is_finite = np.isnan(values), np.isfinite(values)
    finite, prefix = (
        (np.abs(values[is_finite]), "magnitude ")
        if values.dtype.kind == "c"
        else (values[is_finite], "")
    )
    parts = []
    if finite.size:
        spec = ".6g" if finite.dtype.kind == "f" else "d"
        with np.errstate(all="ignore"):
            extremes = f"{prefix}min {finite.min():{spec}}, max {finite.max():{spec}}"
            parts.append(f"{extremes}, mean {finite.mean():.6g}")
    counts = {"NaN": int(is_nan.sum()), "infinite": int((~is_nan & ~is_finite).sum())}
    return ", ".join(parts + [f"{count} {what}" for what, count in counts.items() if count])


def result_lines(result: Value, shape: Shape, names: Sequence[str]) -> Iterator[str]:
    for name, array, leaf in zip(names, leaves(result), shape.leaves(), strict=True):
        yield f"{name}: {summary(array) if leaf.is_array else leaf}"
    if not shape.leaves():
        yield "result: ()"
