"""Changes of type and of layout."""

from __future__ import annotations

from xdsl.ir import SSAValue

from hlo_dialect import matchers as m
from hlo_dialect import ops
from hlo_dialect.computations import is_placed_in_memory, layouts_of
from hlo_dialect.passes.editing.rewriting import Rewrite, can_forward, rule
from hlo_dialect.passes.simplify.algsimp.common import _, element_of, is_float, x, y, z
from hlo_dialect.values.element_types import BF16, F16, F32, F64, PRED, ElementType
from hlo_dialect.values.shapes import shape_of

# The bits of a significand, and of an exponent.
_FORMATS = {BF16: (8, 8), F16: (11, 5), F32: (24, 8), F64: (53, 11)}


def holds_integers(element: ElementType, low: int, high: int) -> bool:
    """Whether the type has every integer from `low` to `high`."""
    if element in _FORMATS:
        return max(-low, high) <= 1 << _FORMATS[element][0]
    if element.is_inexact:
        return False
    return element.integer_range[0] <= low and high <= element.integer_range[1]


def _is_lossless(old: ElementType, new: ElementType) -> bool:
    if not old.is_inexact:
        return holds_integers(new, *old.integer_range)
    if old.is_complex or new.is_complex:
        return old.is_complex and new.is_complex and old.bits <= new.bits
    return new in _FORMATS and old.bits < new.bits and (new.bits > 16 or "e8" not in old.name)


@rule(m.instruction((ops.ConvertOp, ops.BitcastConvertOp), x))
def conversion_to_same_type(op: ops.HloOp, b: Rewrite, x: SSAValue) -> SSAValue | None:
    """convert(x) => x"""
    return x if element_of(x) is op.shape.element else None


@rule(m.convert(m.convert(x).named("inner")))
def successive_conversions(
    op: ops.ConvertOp, b: Rewrite, x: SSAValue, inner: ops.ConvertOp
) -> SSAValue | None:
    """convert(convert(x)) => convert(x), unless the first rounds, or decides how to overflow"""
    first, middle, last = element_of(x), inner.shape.element, op.shape.element
    if first.is_integer and middle.is_integer and last.is_integer and last.bits <= middle.bits:
        return b.cast(x, last)
    # From a float, an integer saturates; from another integer, it wraps around.
    saturates = middle.is_float and not first.is_float and last.is_integer
    if not _is_lossless(first, middle) or (saturates and not _is_lossless(first, last)):
        return None
    return b.cast(x, last)


@rule(m.convert(m.iota().named("iota")))
def converted_iota(op: ops.ConvertOp, b: Rewrite, iota: ops.IotaOp) -> SSAValue | None:
    """convert(iota) => iota, if both types hold every index"""
    last = iota.shape.dims[iota.iota_dimension] - 1
    elements = (iota.shape.element, op.shape.element)
    if PRED in elements or not all(holds_integers(each, 0, last) for each in elements):
        return None
    return b.iota(op.shape, iota.iota_dimension)


@rule(m.reduce_precision(x.where(is_float)))
def precision_not_reduced(op: ops.ReducePrecisionOp, b: Rewrite, x: SSAValue) -> SSAValue | None:
    """reduce-precision(x) => x, if it keeps all the bits that x has"""
    significand, exponent = _FORMATS[op.shape.element]
    return x if op.mantissa_bits >= significand - 1 and op.exponent_bits >= exponent else None


@rule(m.bitcast_convert(m.bitcast_convert(x).named("inner")))
def successive_reinterpretations(
    op: ops.BitcastConvertOp, b: Rewrite, x: SSAValue, inner: ops.BitcastConvertOp
) -> SSAValue | None:
    """bitcast-convert(bitcast-convert(x)) => bitcast-convert(x)"""
    first, middle, last = element_of(x), inner.shape.element, op.shape.element
    if PRED in (first, middle, last) or not (
        middle.bits in (first.bits, last.bits) or first.bits == last.bits
    ):
        return None
    return x if first is last else b.bitcast_convert(x, shape=op.shape)


@rule(m.bitcast_convert(m.concatenate(m.bitcast_convert(_), ...).named("joined").used_once()))
def reinterpreted_around_concatenate(
    op: ops.BitcastConvertOp, b: Rewrite, joined: ops.ConcatenateOp
) -> SSAValue | None:
    """bitcast-convert(concatenate(bitcast-convert(x), ...)) => concatenate(x, ...)"""
    old, new = joined.shape.element, op.shape.element
    if old.bits != new.bits or PRED in (old, new):
        return None
    undone = m.bitcast_convert(x.where(lambda source: element_of(source) is new))
    found = [bindings for operand in joined.args if (bindings := undone.match(operand, user=op))]
    return (
        b.like(joined, *(each["x"] for each in found)) if len(found) == len(joined.args) else None
    )


@rule(m.real(m.complex(x, _)), m.imag(m.complex(_, x)), m.real(x.where(is_float)))
def part_of_complex(op: ops.HloOp, b: Rewrite, x: SSAValue) -> SSAValue:
    """real(complex(x, y)), imag(complex(y, x)), and the real part of a real x => x"""
    return x


@rule(m.imag(_.where(is_float)))
def imaginary_part_of_real(op: ops.ImagOp, b: Rewrite) -> SSAValue:
    """imag(x) => 0"""
    return b.full(op.shape, 0)


@rule(m.complex(m.real(z), m.imag(z)))
def complex_of_parts(op: ops.ComplexOp, b: Rewrite, z: SSAValue) -> SSAValue | None:
    """complex(real(z), imag(z)) => z"""
    return z if element_of(z).is_complex else None


@rule(m.instruction((ops.CopyOp, ops.BitcastOp), x))
def same_memory(op: ops.HloOp, b: Rewrite, x: SSAValue) -> SSAValue | None:
    """copy(x), bitcast(x) => x, if the shape and the layout stay"""
    return x if shape_of(x) == op.shape and can_forward(op, x) else None


@rule(m.copy(m.copy(x)))
def successive_copies(op: ops.CopyOp, b: Rewrite, x: SSAValue) -> SSAValue | None:
    """copy(copy(x)) => copy(x), unless either moves to another memory"""
    return None if is_placed_in_memory(x) or is_placed_in_memory(op.result) else b.copy(x)


@rule(m.bitcast(m.bitcast(x)))
def successive_bitcasts(op: ops.BitcastOp, b: Rewrite, x: SSAValue) -> SSAValue:
    """bitcast(bitcast(x)) => bitcast(x)"""
    return b.bitcast(x, shape=op.shape, layout=layouts_of(op.result) or None)


@rule(m.bitcast(m.broadcast(y.where(lambda value: not shape_of(value).rank))))
def bitcast_of_uniform_array(op: ops.BitcastOp, b: Rewrite, y: SSAValue) -> SSAValue | None:
    """bitcast(broadcast(scalar)) => broadcast(scalar)"""
    return b.broadcast(y, op.shape.dims) if element_of(y) is op.shape.element else None
