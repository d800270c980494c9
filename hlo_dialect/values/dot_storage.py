"""How a dot-general's operand is stored: with a scale for each block, sparsely, or both."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlo_dialect.errors import HloError, require
from hlo_dialect.values.shapes import Shape
from hlo_dialect.values.syntax import read_fields, read_integer, read_integers, unbraced

_SIDES = ("lhs", "rhs")


class Scaling(NamedTuple):
    """An element stands for `(element - zero point) * scale`, with those of its block.

    The first two are numbers of the op's operands. The others have an entry for each dimension,
    or are empty: a block has `block_sizes` elements, in runs of `steps` that begin `strides` apart.
    """

    scale_idx: int
    zero_idx: int | None = None
    block_sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    def blocks(self, dim: int, stored: Shape, scale: Shape) -> list[int]:
        """The block of each index along one dimension."""
        length = stored.dims[dim]
        size = self.block_sizes[dim] if self.block_sizes else length // max(scale.dims[dim], 1)
        step, stride = (each[dim] if each else 0 for each in (self.steps, self.strides))
        if not (0 < step < stride and size % step == stride % step == 0):
            return [index // size for index in range(length)]
        interleaved = stride // step
        return [
            index // (size * interleaved) * interleaved + index % stride // step
            for index in range(length)
        ]

    def check(self, stored: Shape, operands: Sequence[Shape]) -> None:
        scale = _operand(self.scale_idx, operands)
        zero = scale if self.zero_idx is None else _operand(self.zero_idx, operands)
        lists = (self.block_sizes, self.strides, self.steps)
        fits = (
            zero.dims == scale.dims
            and scale.rank == stored.rank
            and all(len(each) in (0, stored.rank) for each in lists)
            and all(
                count * self.block_sizes[d] >= size
                if self.block_sizes
                else size == count or (count and size % count == 0)
                for d, (size, count) in enumerate(zip(stored.dims, scale.dims, strict=True))
            )
        )
        require(fits, "the scale {} does not divide {} into blocks", scale, stored)


class Sparsity(NamedTuple):
    """Along `dimension`, `kept` of every `group` elements are stored, and the rest are zero.

    Operand number `idx` has the place of each in its group, whose members lie `stride` apart.
    """

    kept: int
    group: int
    dimension: int
    stride: int
    idx: int

    def dense_shape(self, stored: Shape, operands: Sequence[Shape]) -> Shape:
        places = _operand(self.idx, operands)
        require(
            places.element.is_integer and 0 <= self.dimension < stored.rank,
            "the indices {} do not fit dimension {} of {}",
            places,
            self.dimension,
            stored,
        )
        size, counts = stored.dims[self.dimension], (self.kept, self.stride)
        require(
            min(counts) > 0 and self.group >= self.kept and size % math.prod(counts) == 0,
            "{} does not hold whole groups of {} in {}",
            stored,
            self.kept,
            self.group,
        )
        dense = size // self.kept * self.group
        return stored.with_dims(
            dense if d == self.dimension else n for d, n in enumerate(stored.dims)
        )


class Storage(NamedTuple):
    scaling: Scaling | None
    sparsity: Sparsity | None

    def dense_shape(self, stored: Shape, operands: Sequence[Shape]) -> Shape:
        """Check the op's `operands`, and give the shape of what `stored` stands for."""
        if self.scaling:
            self.scaling.check(stored, operands)
        return self.sparsity.dense_shape(stored, operands) if self.sparsity else stored


def read_storage(side: int, scaling_config: str | None, sparsity_config: str | None) -> Storage:
    """From the two attributes, each spelled as `{lhs={...} rhs={...}}`."""
    scaling, sparsity = (_fields_of(side, each) for each in (scaling_config, sparsity_config))
    try:
        return Storage(
            _scaling(**scaling) if scaling else None, _sparsity(**sparsity) if sparsity else None
        )
    except TypeError:
        names = ", ".join([*scaling, *sparsity])
        raise HloError(
            f"the fields of {_SIDES[side]}, {names}, are not those that we know"
        ) from None


def _fields_of(side: int, config: str | None) -> dict[str, str]:
    by_side = read_fields(unbraced(config or "{}"))
    require(by_side.keys() <= {*_SIDES}, "{} may describe only lhs and rhs", config)
    return read_fields(unbraced(by_side.get(_SIDES[side], "{}")))


def _scaling(scale_idx: str, zero_idx: str | None = None, **lists: str) -> Scaling:
    numbers = {name: read_integers(spelled, "x") for name, spelled in lists.items()}
    return Scaling(read_integer(scale_idx), read_integer(zero_idx) if zero_idx else None, **numbers)


def _sparsity(sparsity: str, idx: str, dimension: str = "0", stride: str = "1") -> Sparsity:
    kept, _, group = sparsity.partition("x")
    return Sparsity(*map(read_integer, (kept, group, dimension, stride, idx)))


def _operand(number: int, operands: Sequence[Shape]) -> Shape:
    require(
        len(_SIDES) <= number < len(operands), "operand {} cannot hold scales or indices", number
    )
    return operands[number]
