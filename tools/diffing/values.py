"""`--values`: two modules run on the same arguments, and the error of each result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError, require
from hlo_dialect.interpreters.arguments import describe_parameter, describe_value, leaves, packed
from hlo_dialect.interpreters.devices.running import result_shape
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.interpreters.reference.numerics import element_of, widest
from hlo_dialect.tools.checking.comparison import Comparison, Difference, Tolerance, compare
from hlo_dialect.tools.checking.result_names import result_names
from hlo_dialect.tools.checking.updates import updated_arguments
from hlo_dialect.tools.checking.verdicts import verdict_lines
from hlo_dialect.tools.reports.rows import Row, counted
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.literals import Value
from hlo_dialect.values.shapes import Shape, shape_of

_MOST_RESULTS = 20


class Errors(NamedTuple):
    """How far the new results are from the old ones."""

    comparison: Comparison
    # For each result, the largest distance, and the norm of the distances over that of the old.
    sizes: list[tuple[float, float]]
    # The new results, as they were compared.
    result: Value = ()


def converted_arguments(module: ModuleOp, arguments: Sequence[Any]) -> list[Any]:
    """Another module's arguments. Floats are rounded, if this one takes them in another type."""
    block = entry(module)
    if len(block.args) != len(arguments):
        counts = f"{counted(len(arguments), 'argument')}, and the other {len(block.args)}"
        raise HloError(f"one module takes {counts}, so they cannot run on the same")
    converted = []
    for parameter, argument in zip(block.args, arguments, strict=True):
        shape, given = shape_of(parameter), leaves(argument)
        wanted = shape.leaves()
        require(
            len(given) == len(wanted) and all(map(_suits, given, wanted)),
            "the modules cannot run on the same arguments: {} is {} in one and {} in the other",
            describe_parameter(block, parameter.index),
            describe_value(argument),
            shape,
        )
        converted.append(packed(shape, map(_rounded, given, wanted)))
    return converted


def _suits(array: Array, shape: Shape) -> bool:
    if not shape.is_array:
        return True
    element = element_of(array)
    is_convertible = element is shape.element or (element.is_float and shape.element.is_float)
    return is_convertible and (array.shape == shape.dims or not shape.is_static)


@np.errstate(all="ignore")
def _rounded(array: Array, shape: Shape) -> Array:
    return array.astype(shape.element.dtype, copy=False) if shape.is_array else array


def errors_of(
    module: ModuleOp, arguments: Sequence[Any], old: Value, new: Value, tolerance: Tolerance
) -> Errors:
    """`module` gave the old results."""
    if len(leaves(old)) != len(leaves(new)):
        counts = f"{counted(len(leaves(new)), 'result')} against {len(leaves(old))}"
        return Errors(Comparison((), counts), [])
    pairs, names = list(map(_in_one_type, leaves(old), leaves(new))), result_names(module)
    for name, (a, b) in zip(names, pairs, strict=True):
        if describe_value(b) != describe_value(a):
            return Errors(
                Comparison((), f"{name} is {describe_value(b)} against {describe_value(a)}"), []
            )
    shape = result_shape(entry(module))
    old, new = packed(shape, (a for a, _ in pairs)), packed(shape, (b for _, b in pairs))
    by_device = bool(leading_dimension(module))
    earlier = updated_arguments(module, arguments, old)
    comparison = compare(new, old, tolerance, names, by_device=by_device, earlier=earlier)
    return Errors(comparison, [_sizes(*pair) for pair in pairs], new)


@np.errstate(all="ignore")
def _in_one_type(old: Array, new: Array) -> tuple[Array, Array]:
    """Floats in the old type, unless that would make the new ones overflow or vanish too."""
    if not (element_of(old).is_float and element_of(new).is_float):
        return old, new
    rounded = new.astype(old.dtype, copy=False)
    overflows = (np.isfinite(new) & ~np.isfinite(rounded)).any()
    vanishes = widest(new).any() and not widest(rounded).any()
    return (old.astype(new.dtype), new) if overflows or vanishes else (old, rounded)


@np.errstate(all="ignore")
def _sizes(old: Array, new: Array) -> tuple[float, float]:
    wide = complex if old.dtype.kind == "c" else float
    a, b = (widest(each).astype(wide).reshape(-1) for each in (old, new))
    distances = np.abs(a - b)[(a != b) & ~(np.isnan(a) & np.isnan(b))]
    if not distances.size:
        return 0.0, 0.0
    if not np.isfinite(distances).all():
        return math.inf, math.inf
    norm = np.linalg.norm(a[np.isfinite(a)])
    return float(distances.max()), float(np.linalg.norm(distances) / norm) if norm else math.inf


def errors_data(errors: Errors) -> Row:
    """JSON has no infinity, so that is null."""

    def finite(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return {
        "agree": errors.comparison.agrees,
        "problem": errors.comparison.problem,
        "results": [
            {
                "name": each.name,
                "shape": each.shape,
                "agrees": each.agrees,
                "error": finite(each.error),
                "largest_distance": finite(largest),
                "relative_rms": finite(rms),
                "beyond_bounds": int(np.count_nonzero(each.wrong)),
                "nan_in_both": each.nans,
            }
            for each, (largest, rms) in zip(errors.comparison.results, errors.sizes, strict=True)
        ],
    }


def error_lines(errors: Errors, *, whole: bool) -> Iterator[str]:
    """The verdict, then the results that are not identical, worst first."""
    comparison = errors.comparison
    sized = zip(comparison.results, errors.sizes, strict=True)
    results = [pair for pair in sized if pair[0].wrong.size]
    # Without the table that ends it, which is indented, and has only the worst few.
    yield from takewhile(lambda line: line[0] != " ", verdict_lines(comparison, "new and old"))
    unequal = [pair for pair in results if whole or pair[0].error]
    unequal.sort(key=lambda pair: (pair[0].agrees, -pair[0].error))
    shown = unequal if whole else unequal[:_MOST_RESULTS]
    if shown:
        yield f"{'error':>10} {'distance':>10} {'rms':>10} {'beyond':>7}  the worst element"
    yield from (_error_line(each, *sizes) for each, sizes in shown)
    if rest := len(unequal) - len(shown):
        yield f"and {rest:,} more; --all shows them"
    if shown and (identical := len(results) - len(unequal)):
        yield f"identical: {counted(identical, 'result')}"


def _error_line(result: Difference, largest: float, rms: float) -> str:
    beyond = 100 * np.count_nonzero(result.wrong) / max(result.wrong.size, 1)
    figures = f"{result.error:10.3g} {largest:10.3g} {rms:10.3g} {beyond:6.3g}%"
    return f"{figures}  {result.place}: {result.actual} against {result.expected}"
