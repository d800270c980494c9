"""Index maps: which elements of its operands one element of an op's result is made from.

Fusion uses them to see what would be computed twice, and code generation to address memory.
They need static shapes that are not empty. A point may lie outside its array, where padding is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch
from typing import NamedTuple

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.affine import (
    ZERO,
    Index,
    Point,
    Runtime,
    Var,
    delinearize,
    fresh_point,
    linearize,
    point_vars,
    weighted_sum,
)
from hlo_dialect.errors import require
from hlo_dialect.ops.base import dimension_rule_of
from hlo_dialect.ops.indexing import IndexSpace
from hlo_dialect.values.dimension_rules import (
    Factor,
    Factors,
)
from hlo_dialect.values.geometry import WindowDim
from hlo_dialect.values.shapes import reshape_groups, shape_of

# An index, and the size that it must stay within.
Bound = tuple[Index, int]


class Read(NamedTuple):
    value: SSAValue
    point: Point


class Reads(NamedTuple):
    """`data` is read for every value of `loops`. It counts only where all `bounds` hold."""

    data: list[Read]
    # Read once: initial and padding values, and start indices.
    others: Sequence[Read] = ()
    loops: tuple[Var, ...] = ()
    bounds: Sequence[Bound] = ()


def _by_dimension_rule(op: ops.HloOp, point: Point) -> Reads:
    if not op.args:
        return Reads([])
    rule = dimension_rule_of(op)
    require(not rule.has_opaque_factors, "{} has no index map", op.opcode)
    indices: dict[Factor | None, Index] = {None: ZERO}
    for factors, index in zip(rule.results[0], point, strict=True):
        indices.update(zip(factors, delinearize(index, [f.size for f in factors]), strict=True))
    loops: tuple[Var, ...] = ()
    if rule.reduced:
        loops, within = fresh_point([factor.size for factor in rule.reduced], point_vars(point))
        indices.update(zip(rule.reduced, within, strict=True))
    bounds: list[Bound] = []
    for factor in rule.windowed:
        assert factor.window is not None
        tap, window = indices[factor.taps], factor.window
        tap = tap * -1 + (window.size - 1) if window.reversed else tap
        indices[factor], limits = in_window(indices[factor.positions], tap, window, factor.size)
        bounds += limits

    def point_in(array: Factors) -> Point:
        if array == rule.results[0]:
            return point
        return tuple([linearize([indices[f] for f in d], [f.size for f in d]) for d in array])

    found = [Read(x, point_in(array)) for x, array in zip(op.args, rule.operands, strict=True)]
    data = [read for position, read in enumerate(found) if position not in rule.fillers]
    return Reads(data, [found[position] for position in sorted(rule.fillers)], loops, bounds)


@singledispatch
def reads(op: ops.HloOp, point: Point) -> Reads:
    """An op whose dimension rule has an opaque factor must register its own."""
    return _by_dimension_rule(op, point)


def has_index_map(op: ops.HloOp) -> bool:
    is_registered = reads.dispatch(type(op)) is not reads.dispatch(object)
    return is_registered or not dimension_rule_of(op).has_opaque_factors


def in_window(
    position: Index, tap: Index, window: WindowDim, size: int
) -> tuple[Index, list[Bound]]:
    """Where the place `tap` of the window at `position` lies, in a dimension of `size`."""
    dilated = weighted_sum([(position, window.stride), (tap, window.window_dilation)], -window.low)
    index = dilated // window.base_dilation
    # A dilated array has holes between its elements.
    holes = [(dilated % window.base_dilation, 1)] if window.base_dilation > 1 else []
    return index, [(index, size), *holes]


@reads.register
def _(op: ops.ReverseOp, point: Point) -> Reads:
    dims = op.shape.dims
    moved = (i * -1 + (dims[d] - 1) if d in op.dimensions else i for d, i in enumerate(point))
    return Reads([Read(op.operand, tuple(moved))])


@reads.register
def _(op: ops.ReshapeOp, point: Point) -> Reads:
    return Reads([Read(op.operand, reshaped(point, op.shape.dims, shape_of(op.operand).dims))])


def reshaped(point: Point, dims: Sequence[int], new_dims: Sequence[int]) -> Point:
    """The same element of an array of `dims`, when it is seen as one of `new_dims`."""
    result = [ZERO] * len(new_dims)
    for old, new in reshape_groups(dims, new_dims):
        offset = linearize([point[d] for d in old], [dims[d] for d in old])
        for d, index in zip(new, delinearize(offset, [new_dims[d] for d in new]), strict=True):
            result[d] = index
    return tuple(result)


@reads.register
def _(op: ops.ConcatenateOp, point: Point) -> Reads:
    """Here there is one bound for each operand."""
    (axis,), start, data, bounds = op.dimensions, 0, [], []
    for operand in op.args:
        size = shape_of(operand).dims[axis]
        data.append(Read(operand, (*point[:axis], point[axis] - start, *point[axis + 1 :])))
        bounds.append((point[axis] - start, size))
        start += size
    return Reads(data, bounds=bounds)


def clamped(start: Read, high: int) -> Index:
    """The integer that `start` reads, clamped to `0..high`."""
    return Index.of(Runtime(start, high, point_vars(start.point)))


def start_reads(starts: Sequence[SSAValue]) -> list[Read]:
    """The start indices of a dynamic slice or update, be they scalars or one vector."""
    if starts and (dims := shape_of(starts[0]).dims):
        return [Read(starts[0], (Index(d),)) for d in range(dims[0])]
    return [Read(start, ()) for start in starts]


def shifted(
    point: Point, starts: Sequence[Read], sizes: Sequence[int], dims: Sequence[int]
) -> Point:
    """Where `point` of a slice of `sizes` lies in an array of `dims`."""
    return tuple(point[d] + clamped(starts[d], dims[d] - sizes[d]) for d in range(len(dims)))


@reads.register
def _(op: ops.DynamicSliceOp, point: Point) -> Reads:
    starts = start_reads(op.args[1:])
    inner = shifted(point, starts, op.shape.dims, shape_of(op.operand).dims)
    return Reads([Read(op.operand, inner)], starts)


def indexed(
    space: IndexSpace, indices: SSAValue, point: Point, sizes: Sequence[int], dims: Sequence[int]
) -> tuple[Point, list[Read]]:
    """Where `point` of gather's result, or of scatter's updates, lies in the operand.

    It also gives the reads of the start indices, in the order of `space.index_map`.
    """
    rank = shape_of(indices).rank
    batch = [point[d] for d in space.slices_batch_dims(len(point))]
    by_dim = dict(zip(space.indices_batch_dims(rank), batch, strict=True))
    inner = [ZERO] * len(dims)
    for dim, window_dim in zip(
        space.operand_window_dims(len(dims)), space.window_dims, strict=True
    ):
        inner[dim] = point[window_dim]
    for dim, paired in zip(space.operand_batching_dims, space.indices_batching_dims, strict=True):
        inner[dim] = by_dim[paired]
    starts = []
    for position, dim in enumerate(space.index_map):
        starts.append(Read(indices, tuple(by_dim.get(d, Index(position)) for d in range(rank))))
        inner[dim] += clamped(starts[-1], dims[dim] - max(sizes[dim], 1))
    return tuple(inner), starts


@reads.register
def _(op: ops.GatherOp, point: Point) -> Reads:
    inner, starts = indexed(op.space, op.indices, point, op.slice_sizes, shape_of(op.operand).dims)
    return Reads([Read(op.operand, inner)], starts)
