"""What else JAX emits that has no kernel, but is plain HLO underneath."""

from __future__ import annotations

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import Builder, build_reducer
from hlo_dialect.interpreters.reference.custom_calls.registry import is_built_in
from hlo_dialect.interpreters.reference.families.random import philox_blocks
from hlo_dialect.passes.editing.rewriting import Rewrite, rule
from hlo_dialect.passes.lowering.formulas import Term
from hlo_dialect.rounding import ceil_div
from hlo_dialect.values.element_types import S32, U32, element_type
from hlo_dialect.values.geometry import WindowDim
from hlo_dialect.values.shapes import Shape

_U64 = element_type("u64")
_WORDS_PER_BLOCK = 4


def _zeros(b: Builder, shape: Shape) -> SSAValue:
    if shape.is_tuple:
        return b.tuple(*(_zeros(b, element) for element in shape.elements))
    return b.full(shape, 0) if shape.is_array else b.after_all()


@rule(ops.CustomCallOp)
def without_meaning(op: ops.CustomCallOp, b: Rewrite) -> SSAValue | None:
    """A buffer that may hold anything, or a call that only keeps its operand from being dead."""
    target = op.custom_call_target
    is_empty = target in ("AllocateBuffer", "dce_sink") and is_built_in(target)
    return _zeros(b, op.shape) if is_empty else None


@rule(ops.CustomCallOp)
def sparse_product(op: ops.CustomCallOp, b: Rewrite) -> SSAValue | None:
    """csr(data, row starts, columns) x => scatter-add(data * x[columns], each element's row)"""
    target, shapes = op.custom_call_target, op.operand_shapes
    if target != "cpu_csr_sparse_dense_ffi" or not is_built_in(target) or len(shapes) != 4:
        return None
    (data, row_starts, columns, dense), result = op.args, op.shape
    count, width = shapes[0].size, result.dims[1:]
    is_sound = [x.dims for x in shapes[:3]] == [(count,), (result.dims[0] + 1,), (count,)]
    if not is_sound or shapes[3].dims[1:] != width or not all(x.size for x in shapes):
        return None

    def added_up(shape: Shape, places: SSAValue, updates: SSAValue) -> SSAValue:
        return b.scatter(
            b.full(shape, 0),
            places,
            updates,
            update_window_dims=range(1, shape.rank),
            inserted_window_dims=[0],
            scatter_dims_to_operand_dims=[0],
            index_vector_dim=1,
            to_apply=build_reducer("add", shape.element),
        )

    begun = added_up(Shape(S32, [count]), row_starts, b.full(Shape(S32, shapes[1].dims), 1))
    window, add = [WindowDim(count, low=count - 1)], build_reducer("add", S32)
    rows = Term(b, b.reduce_window(begun, b.constant(0, S32), window=window, to_apply=add)) - 1
    taken = b.gather(
        dense,
        columns,
        offset_dims=range(1, result.rank),
        collapsed_slice_dims=[0],
        start_index_map=[0],
        index_vector_dim=1,
        slice_sizes=[1, *width],
    )
    return added_up(result, rows.value, b.multiply(taken, b.broadcast(data, (count, *width), [0])))


@rule(ops.RngBitGeneratorOp)
def philox(op: ops.RngBitGeneratorOp, b: Rewrite) -> SSAValue | None:
    """The generator behind JAX's `rbg` keys. Its state is a key and a counter."""
    shape, state = op.shape.leaves()[-1], op.operand_shapes[0]
    is_plain = shape.element.kind == "unsigned" and shape.element.bits >= 8 and shape.size
    if op.algorithm == "rng_three_fry" or state != Shape(_U64, [2]) or not is_plain:
        return None
    needed = ceil_div(shape.nbytes, U32.itemsize) if shape.element is _U64 else shape.size
    count = ceil_div(needed, _WORDS_PER_BLOCK)
    key, start = (b.slice(op.state, slice=[(n, n + 1)]) for n in range(2))
    keys, starts = (Term(b, b.broadcast(b.reshape(x, []), [count, 1])) for x in (key, start))
    lows = starts + Term(b, b.iota(Shape(_U64, [count, 1]), 0))
    blocks = philox_blocks(keys, lows, keys + (lows < starts).cast(_U64))
    words = b.concatenate(*(word.cast(U32).value for word in blocks), dimensions=[1])
    words = b.slice(b.reshape(words, [count * _WORDS_PER_BLOCK]), slice=[(0, needed)])
    if shape.element is _U64:
        bits = b.bitcast_convert(b.reshape(words, (*shape.dims, 2)), shape=shape)
    else:
        bits = b.cast(b.reshape(words, shape.dims), shape.element)
    following = b.concatenate(key, (Term(b, start) + count).value, dimensions=[0])
    return b.tuple(following, bits) if op.shape.is_tuple else bits


RULES = (without_meaning, sparse_product, philox)
