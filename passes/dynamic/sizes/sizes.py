"""Sizes that are known at run time, and arithmetic that builds no more ops than it must."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import Builder
from hlo_dialect.errors import require
from hlo_dialect.values.element_types import S32
from hlo_dialect.values.geometry import PadDim, SliceDim, WindowDim
from hlo_dialect.values.shapes import Shape


@dataclass(frozen=True)
class Size:
    """`scale * base + offset`, where `base` is an s32[]. Without a base it is a constant.

    Adding or multiplying by a Python number builds nothing, so a dimension that is merged and
    split again, or padded and cropped, gets the very size that it had.
    """

    base: SSAValue | None
    scale: int
    offset: int
    low: int = field(compare=False)
    high: int = field(compare=False)
    # The value that holds it, once there is one.
    held: SSAValue | None = field(default=None, compare=False)
    # It comes from slices, which are short only if they reach past the live elements.
    is_sliced: bool = field(default=False, compare=False)

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def constant(number: int) -> Size:
        return Size(None, 0, int(number), int(number), int(number), is_sliced=True)

    @staticmethod
    def of(value: SSAValue, bound: int) -> Size:
        return Size(value, 1, 0, 0, int(bound), value)

    def __add__(self, number: int) -> Size:
        if not number:
            return self
        offset, low, high = (each + number for each in (self.offset, self.low, self.high))
        return replace(self, offset=offset, low=low, high=high, held=None)

    def __sub__(self, number: int) -> Size:
        return self + -number

    def __mul__(self, number: int) -> Size:
        if number in (0, 1):
            return self if number else Size.constant(0)
        low, high = sorted((self.low * number, self.high * number))
        scale, offset = self.scale * number, self.offset * number
        return replace(self, scale=scale, offset=offset, low=low, high=high, held=None)


# For an array, a `Size` for each dimension. For a tuple, the same for each element.
Sizes: TypeAlias = tuple[Any, ...]
# Tuple indices, then a dimension.
SizePath: TypeAlias = tuple[int, ...]


@lru_cache(maxsize=1 << 12)
def full_sizes(shape: Shape) -> Sizes:
    return (*map(Size.constant, shape.dims), *map(full_sizes, shape.elements))


def size_at(sizes: Sizes, path: SizePath) -> Any:
    return reduce(operator.getitem, path, sizes)


def dynamic_sizes(shape: Shape, sizes: Sizes) -> dict[SizePath, Size]:
    """Those that are not simply the bound."""
    return {
        path: size
        for path, bound in _dimensions(shape)
        if (size := size_at(sizes, path)) != Size.constant(bound)
    }


def declared_dynamic(shape: Shape) -> list[SizePath]:
    return [(*index, d) for index, leaf in shape.indexed_leaves() for d in leaf.dynamic_dims]


def _dimensions(shape: Shape) -> Iterator[tuple[SizePath, int]]:
    for index, leaf in shape.indexed_leaves():
        for d, bound in enumerate(leaf.dims):
            yield (*index, d), bound


def sizes_with(shape: Shape, dynamic: Mapping[SizePath, Size], prefix: SizePath = ()) -> Sizes:
    """The inverse of `dynamic_sizes`."""
    return (
        *(dynamic.get((*prefix, d)) or Size.constant(n) for d, n in enumerate(shape.dims)),
        *(sizes_with(each, dynamic, (*prefix, i)) for i, each in enumerate(shape.elements)),
    )


class SizeBuilder(Builder):
    """It builds each piece of arithmetic once, so it must only move forwards in one block."""

    def __init__(self, insert: Callable[[Any], object]) -> None:
        super().__init__(insert)
        self._built: dict[Hashable, SSAValue] = {}

    def value(self, size: Size) -> SSAValue:
        """The s32[] that holds `size`."""
        if size.held is not None:
            return size.held
        if size.base is None:
            return self._number(size.offset)
        value = size.base
        if size.scale != 1:
            value = self._binary(ops.MultiplyOp, value, self._number(size.scale))
        return self._binary(ops.AddOp, value, self._number(size.offset)) if size.offset else value

    def _number(self, number: int) -> SSAValue:
        require(abs(number) < 1 << 31, "its sizes reach {}, which does not fit s32", number)
        if number not in self._built:
            self._built[number] = self.constant(number, S32)
        return self._built[number]

    def _binary(self, op_type: type[ops.HloOp], lhs: SSAValue, rhs: SSAValue) -> SSAValue:
        key = (
            op_type,
            frozenset((lhs, rhs)) if issubclass(op_type, ops.CommutativeOp) else (lhs, rhs),
        )
        if key not in self._built:
            self._built[key] = self.make(op_type, lhs, rhs)
        return self._built[key]

    def _computed(self, op_type: type[ops.HloOp], x: Size, y: Size, low: int, high: int) -> Size:
        if low == high:
            return Size.constant(low)
        value = self._binary(op_type, self.value(x), self.value(y))
        return Size(value, 1, 0, low, high, value, x.is_sliced and y.is_sliced)

    def plus(self, x: Size, y: Size) -> Size:
        low, high = x.low + y.low, x.high + y.high
        if x.base is None or y.base is None:
            return y + x.offset if x.base is None else x + y.offset
        if x.base is not y.base:
            return self._computed(ops.AddOp, x, y, low, high)
        scale, offset = x.scale + y.scale, x.offset + y.offset
        return (
            Size(x.base, scale, offset, low, high, None, x.is_sliced)
            if scale
            else Size.constant(offset)
        )

    def minus(self, x: Size, y: Size) -> Size:
        return self.plus(x, y * -1)

    def product(self, factors: Sequence[Size]) -> Size:
        """Of sizes that are not negative."""
        known = 1
        rest = one = Size.constant(1)
        for size in factors:
            common = math.gcd(size.scale, size.offset)
            known *= common
            if size.base is not None:
                size = self.quotient(size, common)
                ends = rest.low * size.low, rest.high * size.high
                rest = size if rest == one else self._computed(ops.MultiplyOp, rest, size, *ends)
        return rest * known

    def quotient(self, x: Size, divisor: int) -> Size:
        """Of a size that is not negative, rounded down."""
        low, high = max(x.low, 0) // divisor, x.high // divisor
        if divisor == 1:
            return x
        if x.scale % divisor:
            return self._computed(ops.DivideOp, x, Size.constant(divisor), low, high)
        return Size(x.base, x.scale // divisor, x.offset // divisor, low, high, None, x.is_sliced)

    def least(self, sizes: Sequence[Size]) -> Size:
        def lesser(x: Size, y: Size) -> Size:
            ends = min(x.low, y.low), min(x.high, y.high)
            return _ordered(x, y)[0] or self._computed(ops.MinimumOp, x, y, *ends)

        return reduce(lesser, sizes)

    def at_least(self, size: Size, number: int) -> Size:
        limit, high = Size.constant(number), max(size.high, number)
        return _ordered(size, limit)[1] or self._computed(ops.MaximumOp, size, limit, number, high)

    def at_most(self, size: Size, number: int) -> Size:
        return self.least([size, Size.constant(number)])

    def padded(self, size: Size, padding: PadDim) -> Size:
        """As `PadDim.padded_size`, and so perhaps negative."""
        spread = size * (padding.interior + 1) - padding.interior
        return self.at_least(spread, 0) + (padding.low + padding.high)

    def windows(self, size: Size, window: WindowDim) -> Size:
        """As `WindowDim.positions`."""
        room = self.padded(size, window.padding) - window.span + window.stride
        return self.quotient(self.at_least(room, 0), window.stride)

    def sliced(self, size: Size, taken: SliceDim) -> Size:
        """How many live elements a slice holds. A slice of one element is static."""
        if taken.size <= 1:
            return Size.constant(taken.size)
        beyond_start = self.at_least(size - taken.start + (taken.stride - 1), 0)
        available = self.quotient(beyond_start, taken.stride)
        is_cut = available.high > taken.size
        return replace(self.at_most(available, taken.size), is_sliced=is_cut or size.is_sliced)


def _ordered(x: Size, y: Size) -> tuple[Size | None, Size | None]:
    """The lesser and the greater, if that is known without running."""
    is_parallel = (x.base, x.scale) == (y.base, y.scale)
    if x.high <= y.low or (is_parallel and x.offset <= y.offset):
        return x, y
    return (y, x) if y.high <= x.low or is_parallel else (None, None)
