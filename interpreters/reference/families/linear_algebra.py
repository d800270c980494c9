"""Dots, convolutions, transforms and solvers. Floats are summed in double precision."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.interpreter import Interpreter

from hlo_dialect import ops
from hlo_dialect.errors import require
from hlo_dialect.interpreters.reference.families.movement import along
from hlo_dialect.interpreters.reference.families.reductions import windows
from hlo_dialect.interpreters.reference.live_arrays import check_size, resized
from hlo_dialect.interpreters.reference.numerics import (
    convert,
    element_of,
    reduced_precision,
    widest,
)
from hlo_dialect.interpreters.reference.semantics import semantics
from hlo_dialect.ops.linear_algebra import ProductOp
from hlo_dialect.values.dot_storage import Sparsity
from hlo_dialect.values.element_types import Array, ElementType
from hlo_dialect.values.geometry import WindowDim
from hlo_dialect.values.shapes import same_dims


def _product(function: Callable[..., Array]) -> Callable[..., Array]:
    """Adds the roundings that the op's algorithm asks for."""

    def run(interpreter: Interpreter, op: ProductOp, lhs: Array, rhs: Array, *more: Array) -> Array:
        operands, total, mantissa_bits = op.roundings
        pair = [_rounded(x, operands, mantissa_bits) for x in (lhs, rhs)]
        return _rounded(function(interpreter, op, *pair, *more), total)

    return run


def _rounded(x: Array, element: ElementType | None, mantissa_bits: int | None = None) -> Array:
    if element is None or not element_of(x).is_float:
        return x
    x = convert(x, element)
    return reduced_precision(x, element.float_info.nexp, mantissa_bits) if mantissa_bits else x


def _factors(result: ElementType, *arrays: Array) -> list[Array]:
    """The operands of a product, in the type that it is computed in."""
    elements = [result, *map(element_of, arrays)]
    wide: Any = np.float64 if any(e.is_float for e in elements) else np.int64
    wide = np.complex128 if any(e.is_complex for e in elements) else wide
    return [(widest(x) if wide is not np.int64 else x).astype(wide, copy=False) for x in arrays]


def _dot(op: ops.DotLikeOp, lhs: Array, rhs: Array, rhs_free: Sequence[int]) -> Array:
    def grouped(x: Array, *groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[d] for d in group) for group in groups]
        return x.transpose([d for group in groups for d in group]).reshape(sizes)

    left = grouped(lhs, op.lhs_batch_dims, op.lhs_free_dims, op.lhs_contracting_dims)
    right = grouped(rhs, op.rhs_batch_dims, op.rhs_contracting_dims, rhs_free)
    dims = [lhs.shape[d] for d in op.lhs_batch_dims + op.lhs_free_dims]
    product: Array = left @ right
    return product.reshape(dims + [rhs.shape[d] for d in rhs_free])


@semantics(ops.DotOp)
@_product
def dot(_: Interpreter, op: ops.DotOp, lhs: Array, rhs: Array) -> Array:
    lhs, rhs = _factors(op.shape.element, lhs, rhs)
    return _dot(op, lhs, rhs, op.rhs_free_dims)


@semantics(ops.DotGeneralOp)
@_product
def dot_general(_: Interpreter, op: ops.DotGeneralOp, *operands: Array) -> Array:
    shapes = op.operand_shapes
    is_full = all(x.shape == shape.dims for x, shape in zip(operands, shapes, strict=True))
    require(is_full, "all of its operands must be live")
    wide = _factors(op.shape.element, *operands)

    def dense(side: int) -> Array:
        x, (scaling, sparsity) = wide[side], op.storage(side)
        if scaling:
            scale = shapes[scaling.scale_idx]
            blocks = np.ix_(*(scaling.blocks(d, shapes[side], scale) for d in range(x.ndim)))
            zero = 0 if scaling.zero_idx is None else wide[scaling.zero_idx][blocks]
            x = (x - zero) * wide[scaling.scale_idx][blocks]
        return _spread_out(x, operands[sparsity.idx], sparsity) if sparsity else x

    return _dot(op, dense(0), dense(1), op.rhs_free_dims)


def _spread_out(stored: Array, places: Array, sparsity: Sparsity) -> Array:
    """The dense array that a sparse one stands for."""
    kept, group, axis, stride, _ = sparsity
    require(kept == 1 and places.shape == stored.shape, "only one element of a group may be kept")
    places = places.astype(np.int64)
    require(
        ((places >= 0) & (places < group)).all(), "an index lies outside its group of {}", group
    )
    run, within = np.divmod(along(np.arange(stored.shape[axis]), axis, stored.ndim), stride)
    dense = np.zeros_like(stored).repeat(group, axis)
    np.put_along_axis(dense, (run * group + places) * stride + within, stored, axis)
    return dense


@semantics(ops.ScaledDotOp)
@_product
def scaled_dot(_: Interpreter, op: ops.ScaledDotOp, *operands: Array) -> Array:
    def scaled(side: int) -> Array:
        x, scale = factors[side::2]
        whole, blocks = (shape.dims for shape in op.operand_shapes[side::2])
        for axis, count in enumerate(blocks):
            scale = scale.repeat(whole[axis] // count, axis)
        return np.asarray(x * (resized(scale, x.shape) if blocks else scale))

    factors = _factors(op.shape.element, *operands)
    return _dot(op, scaled(0), scaled(1), op.rhs_free_dims)


@semantics(ops.RaggedDotOp)
@_product
def ragged_dot(_: Interpreter, op: ops.RaggedDotOp, lhs: Array, rhs: Array, sizes: Array) -> Array:
    lhs, rhs = _factors(op.shape.element, lhs, rhs)
    (ragged,) = op.lhs_ragged_dims
    if ragged in op.lhs_batch_dims:
        return _dot(op, lhs, rhs, op.rhs_free_dims)
    require(
        sizes.shape == op.operand_shapes[2].dims
        and all(rhs.shape[d] == sizes.shape[-1] for d in op.rhs_group_dims),
        "all of its groups must be live",
    )
    dims = [lhs.shape[d] for d in op.lhs_batch_dims + op.lhs_free_dims]
    dims += [rhs.shape[d] for d in op.rhs_free_dims]
    is_contracted = ragged in op.lhs_contracting_dims
    own = op.lhs_contracting_dims if is_contracted else op.lhs_free_dims
    # The sizes may differ along the batch dimensions, and those that precede the ragged one.
    leading = (*op.lhs_batch_dims, *own[: own.index(ragged)])[: sizes.ndim - 1]
    ends = np.cumsum(sizes.astype(np.int64), -1)

    def members(group: int, rank: int, axes: Sequence[int]) -> Array:
        positions = np.arange(lhs.shape[ragged])
        end = ends[..., group, None]
        mask = (positions >= end - sizes[..., group, None].astype(np.int64)) & (positions < end)
        return np.moveaxis(
            mask.reshape(mask.shape + (1,) * (rank - mask.ndim)), range(mask.ndim), axes
        )

    groups = range(sizes.shape[-1])
    if is_contracted:
        paired = dict(
            zip(op.lhs_batch_dims + own, op.rhs_batch_dims + op.rhs_contracting_dims, strict=True)
        )
        axes = (*leading, ragged)
        products = (
            _dot(
                op,
                np.where(members(group, lhs.ndim, axes), lhs, 0),
                np.where(members(group, rhs.ndim, [paired[d] for d in axes]), rhs, 0),
                op.rhs_free_dims,
            )
            for group in groups
        )
        return np.array(list(products)).reshape(len(groups), *dims)
    result = np.zeros(dims, lhs.dtype)
    places = [(op.lhs_batch_dims + own).index(d) for d in (*leading, ragged)]
    for group in groups:
        chosen = rhs.take([group], op.rhs_group_dims[0])
        product = _dot(op, lhs, chosen, op.rhs_group_dims + op.rhs_free_dims).reshape(result.shape)
        result = np.where(members(group, result.ndim, places), product, result)
    return result


@semantics(ops.ConvolutionOp)
@_product
def convolution(_: Interpreter, op: ops.ConvolutionOp, lhs: Array, rhs: Array) -> Array:
    labels, spatial = op.dim_labels, "".join(map(str, range(len(op.window))))
    lhs, rhs = _factors(op.shape.element, lhs, rhs)
    image = lhs.transpose([labels.input.index(label) for label in f"bf{spatial}"])
    kernel = rhs.transpose([labels.kernel.index(label) for label in f"oi{spatial}"])
    kernel = np.flip(kernel, tuple(2 + d for d, dim in enumerate(op.window) if dim.reversed))
    groups = op.feature_group_count * op.batch_group_count
    batch, (features, inputs, *taps) = len(image) // op.batch_group_count, kernel.shape
    require(
        (batch * op.batch_group_count, inputs * op.feature_group_count) == image.shape[:2]
        and features % groups == 0,
        "the live sizes of its operands do not make {} groups",
        groups,
    )
    # Give both a leading dimension of groups, which are convolved independently.
    if op.batch_group_count > 1:
        image = image.reshape(groups, batch, *image.shape[1:])
    else:
        image = image.reshape(batch, groups, inputs, *image.shape[2:]).swapaxes(0, 1)
    kernel = kernel.reshape(groups, features // groups, inputs, *taps)
    window = [dim._replace(size=size) for dim, size in zip(op.window, taps, strict=True)]
    patches = windows(image, 0, [WindowDim()] * 3 + window)
    patches = patches.squeeze(tuple(range(image.ndim, image.ndim + 3)))
    result = _correlate(patches, kernel).swapaxes(0, 1)
    result = result.reshape(batch, features, *result.shape[3:])
    result = result.transpose([f"bf{spatial}".index(label) for label in labels.output])
    for size, bound in zip(result.shape, op.shape.dims, strict=True):
        check_size(size, bound)  # A kernel that is not full has more places.
    return result


def _correlate(patches: Array, kernel: Array) -> Array:
    """[g, batch, in, *places, *taps] by [g, out, in, *taps] gives [g, batch, out, *places]."""
    groups, outputs, inputs, *taps = kernel.shape
    batch, places = patches.shape[1], patches.shape[3 : 3 + len(taps)]
    result = np.zeros((groups, batch, outputs, *places), kernel.dtype)
    # One product for each tap, or for each place if those are fewer, as in a kernel's gradient.
    if math.prod(taps) <= math.prod(places):
        for tap in np.ndindex(*taps):
            columns = patches[(..., *tap)].reshape(groups, batch, inputs, math.prod(places))
            result += (kernel[(..., *tap)][:, None] @ columns).reshape(result.shape)
    else:
        depth = inputs * math.prod(taps)
        weights = kernel.reshape(groups, outputs, depth).swapaxes(1, 2)
        for place in np.ndindex(*places):
            rows = patches[(*[slice(None)] * 3, *place)].reshape(groups, batch, depth)
            result[(..., *place)] = rows @ weights
    return result


@semantics(ops.FftOp)
def fft(_: Interpreter, op: ops.FftOp, x: Array) -> Any:
    rank = len(op.fft_length)
    transformed = op.operand_shapes[0].dims[-rank:]
    require(same_dims(x.shape[-rank:], transformed), "what it transforms must all be live")
    if not x.size or not op.shape.size:
        return np.zeros(x.shape[:-rank] + op.shape.dims[-rank:])
    axes = range(-rank, 0)
    lengths = op.fft_length if op.fft_type == "IRFFT" else None
    return getattr(np.fft, f"{op.fft_type.lower()}n")(widest(x), lengths, axes)


@semantics(ops.CholeskyOp)
def cholesky(_: Interpreter, op: ops.CholeskyOp, a: Array) -> Array:
    a = widest(resized(a, (*a.shape[:-2], *[min(a.shape[-2:])] * 2)))
    result = np.full_like(a, np.nan)
    for index in np.ndindex(*a.shape[:-2]):
        try:
            result[index] = np.linalg.cholesky(a[index], upper=not op.lower)
        except np.linalg.LinAlgError:
            continue
    return result


@semantics(ops.TriangularSolveOp)
def triangular_solve(_: Interpreter, op: ops.TriangularSolveOp, a: Array, b: Array) -> Array:
    transpose = {"TRANSPOSE": 1, "ADJOINT": 2}.get(op.transpose_a or "", 0)
    return solve_triangular(
        widest(a), widest(b), op.left_side, op.lower, transpose, op.unit_diagonal
    )


def solve_triangular(
    a: Array, b: Array, left: bool, lower: bool, transpose: int, unit: bool
) -> Array:
    """BLAS's `trsm` over a batch. `transpose` is 0, 1, or 2 for the adjoint."""
    trsm = importlib.import_module("scipy.linalg").get_blas_funcs("trsm", (a, b))
    result = np.empty(b.shape, b.dtype)
    for index in np.ndindex(*b.shape[:-2]) if b.size else ():
        result[index] = trsm(
            1, a[index], b[index], side=not left, lower=lower, trans_a=transpose, diag=unit
        )
    return result
