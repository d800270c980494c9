"""Taking complex values apart and putting them together, also inside tuples and computations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from xdsl.ir import Block, Region, SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import Builder, build_computation
from hlo_dialect.computations import computation_name
from hlo_dialect.ops.base import understood_op
from hlo_dialect.passes.editing.inlining import inline
from hlo_dialect.passes.editing.tuples import element
from hlo_dialect.values.shapes import Shape, shape_of


# Each read of a wide tuple asks about all of it.
@lru_cache(maxsize=1 << 12)
def has_complex(shape: Shape) -> bool:
    return shape.element.is_complex or any(map(has_complex, shape.elements))


def parts(b: Builder, value: SSAValue) -> tuple[SSAValue, ...]:
    """The real and the imaginary part of a complex array. Any other array is its one part."""
    shape = shape_of(value)
    if not shape.element.is_complex:
        return (value,)
    if isinstance(made := understood_op(value), ops.ComplexOp):
        return tuple(b.cast(part, shape.element.component) for part in made.args)
    return b.real(value), b.imag(value)


def part_shapes(shape: Shape) -> list[Shape]:
    return [shape.with_element(shape.element.component)] * (1 + shape.element.is_complex)


def whole(b: Builder, shape: Shape, pieces: Iterator[SSAValue]) -> SSAValue:
    """The inverse of `parts`: it takes as many `pieces` as an array of `shape` has."""
    return b.complex(next(pieces), next(pieces)) if shape.element.is_complex else next(pieces)


def paired_shape(shape: Shape) -> Shape:
    """With a tuple of two arrays in the place of each complex one."""
    if shape.element.is_complex:
        return Shape.tuple_of(part_shapes(shape))
    return Shape.tuple_of(map(paired_shape, shape.elements)) if shape.is_tuple else shape


def paired(b: Builder, value: SSAValue) -> SSAValue:
    """The value in its `paired_shape`."""
    shape = shape_of(value)
    if not has_complex(shape):
        return value
    if not shape.is_tuple:
        return b.tuple(*parts(b, value))
    return b.tuple(*(paired(b, element(b, value, n)) for n in range(len(shape.elements))))


def unpaired(b: Builder, value: SSAValue, shape: Shape) -> SSAValue:
    """The inverse of `paired`."""
    if not has_complex(shape):
        return value
    if not shape.is_tuple:
        return b.complex(element(b, value, 0), element(b, value, 1))
    inner = (unpaired(b, element(b, value, n), each) for n, each in enumerate(shape.elements))
    return b.tuple(*inner)


def wrapped(
    block: Block,
    parameters: Sequence[Shape],
    enter: Callable[[Builder, Sequence[SSAValue]], Sequence[SSAValue]],
    leave: Callable[[Builder, SSAValue], SSAValue],
) -> Region:
    """A copy of a computation that takes `parameters`, with more ops at its two ends."""
    return build_computation(
        parameters,
        lambda b, *given: leave(b, inline(block, enter(b, given), b)),
        computation_name(block),
    )
