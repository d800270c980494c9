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
)
from hlo_dialect.ops.indexing import IndexSpace
from hlo_dialect.values.geometry import PadDim, WindowDim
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


# These only move elements, so an index map is all there is to them.
VIEWS = (ops.BroadcastOp, ops.ReshapeOp, ops.TransposeOp, ops.SliceOp, ops.ReverseOp)


@singledispatch
def reads(op: ops.HloOp, point: Point) -> Reads:
    """By default an op is element-wise, and its operands may be scalars."""
    return Reads([Read(x, point if shape_of(x).rank else ()) for x in op.args])


@reads.register
def _(op: ops.BroadcastOp, point: Point) -> Reads:
    return Reads([Read(op.operand, tuple([point[d] for d in op.dimensions]))])


@reads.register
def _(op: ops.TransposeOp, point: Point) -> Reads:
    return Reads(
        [Read(op.operand, tuple([point[op.dimensions.index(d)] for d in range(len(point))]))]
    )


@reads.register
def _(op: ops.SliceOp, point: Point) -> Reads:
    moved = (index * dim.stride + dim.start for index, dim in zip(point, op.slice, strict=True))
    return Reads([Read(op.operand, tuple(moved))])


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


def _unpadded(
    point: Point, padding: Sequence[PadDim], dims: Sequence[int]
) -> tuple[Point, list[Bound]]:
    indices, bounds = [], []
    for index, (low, _, interior), size in zip(point, padding, dims, strict=True):
        indices.append((index - low) // (interior + 1))
        bounds.append((indices[-1], size))
        if interior:
            bounds.append(((index - low) % (interior + 1), 1))
    return tuple(indices), bounds


@reads.register
def _(op: ops.PadOp, point: Point) -> Reads:
    inner, bounds = _unpadded(point, op.padding, shape_of(op.operand).dims)
    return Reads([Read(op.operand, inner)], [Read(op.padding_value, ())], bounds=bounds)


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


@reads.register
def _(op: ops.ReduceOp, point: Point) -> Reads:
    dims, reduced = op.operand_shapes[0].dims, sorted(op.dimensions)
    loops, within = fresh_point([dims[d] for d in reduced], point_vars(point))
    inside, outside = iter(within), iter(point)
    inner = tuple([next(inside if d in reduced else outside) for d in range(len(dims))])
    return Reads([Read(x, inner) for x in op.inputs], [Read(x, ()) for x in op.init_values], loops)


def in_window(
    point: Point, taps: Point, window: Sequence[WindowDim], dims: Sequence[int]
) -> tuple[Point, list[Bound]]:
    """Where the position `taps` of the window at `point` lies in an array of `dims`."""
    steps = zip(point, taps, window, strict=True)
    padded = tuple(index * dim.stride + tap * dim.window_dilation for index, tap, dim in steps)
    return _unpadded(padded, [dim.padding for dim in window], dims)


@reads.register
def _(op: ops.ReduceWindowOp, point: Point) -> Reads:
    loops, taps = fresh_point([dim.size for dim in op.window], point_vars(point))
    inner, bounds = in_window(point, taps, op.window, op.operand_shapes[0].dims)
    inits = [Read(x, ()) for x in op.init_values]
    return Reads([Read(x, inner) for x in op.inputs], inits, loops, bounds)


@reads.register
def _(op: ops.DotOp, point: Point) -> Reads:
    sizes = [shape_of(op.lhs).dims[d] for d in op.lhs_contracting_dims]
    loops, summed = fresh_point(sizes, point_vars(point))
    batch, free = len(op.lhs_batch_dims), len(op.lhs_free_dims)
    lhs_dims = op.lhs_batch_dims + op.lhs_free_dims + op.lhs_contracting_dims
    rhs_dims = op.rhs_batch_dims + op.rhs_free_dims + op.rhs_contracting_dims
    lhs = dict(zip(lhs_dims, point[: batch + free] + summed, strict=True))
    rhs = dict(zip(rhs_dims, point[:batch] + point[batch + free :] + summed, strict=True))
    pairs = (op.lhs, lhs), (op.rhs, rhs)
    return Reads([Read(x, tuple(at[d] for d in range(len(at)))) for x, at in pairs], loops=loops)


@reads.register
def _(op: ops.ConvolutionOp, point: Point) -> Reads:
    """The bounds are those of the input; outside them it is zero."""
    labels, (lhs, rhs) = op.dim_labels, op.operand_shapes
    output = dict(zip(labels.output, point, strict=True))
    inputs, outputs = (rhs.dims[labels.kernel.index(label)] for label in "io")
    loops, (*taps, channel) = fresh_point(
        [*(dim.size for dim in op.window), inputs], point_vars(point)
    )
    spatial, bounds = in_window(
        tuple(point[d] for d in labels.output_spatial),
        tuple(taps),
        op.window,
        [lhs.dims[d] for d in labels.input_spatial],
    )
    group = output["f"] // (outputs // (op.feature_group_count * op.batch_group_count))
    image = {"b": output["b"], "f": channel}
    if op.batch_group_count > 1:
        image["b"] += group * op.shape.dims[labels.output.index("b")]
    elif op.feature_group_count > 1:
        image["f"] += group * inputs
    kernel = {"o": output["f"], "i": channel}
    for d, (tap, dim) in enumerate(zip(taps, op.window, strict=True)):
        image[str(d)] = spatial[d]
        kernel[str(d)] = tap * -1 + (dim.size - 1) if dim.reversed else tap
    data = [
        Read(op.lhs, tuple(image[label] for label in labels.input)),
        Read(op.rhs, tuple(kernel[label] for label in labels.kernel)),
    ]
    return Reads(data, loops=loops, bounds=bounds)
