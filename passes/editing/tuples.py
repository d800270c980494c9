"""Taking tuples apart and putting them together, with their layouts and shardings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from hlo_dialect import ops
from hlo_dialect.builder import Builder
from hlo_dialect.computations import (
    attributes_of,
    get_attribute,
    has_control_edges,
    layouts_of,
    root,
    set_attribute,
    set_attributes,
    set_root,
    terminator,
)
from hlo_dialect.ops.base import defining_op
from hlo_dialect.ops.values import is_element_read
from hlo_dialect.passes.editing.rewriting import (
    erase_if_dead,
    loses_nothing,
)
from hlo_dialect.values.layouts import Layouts, element_layouts, tuple_layouts
from hlo_dialect.values.shapes import Path, Shape, shape_of
from hlo_dialect.values.sharding import Sharding
from hlo_dialect.xdsl_private import set_name_hint, set_type

# What is known of one element of a tuple.
Part: TypeAlias = tuple[Shape, Layouts, Sharding | None]


def builder_before(
    op: Operation, rewriter: PatternRewriter, made: list[Any] | None = None
) -> Builder:
    """One that inserts at once, tells the rewriter, and lists the new ops in `made`."""

    def insert(new: Operation) -> None:
        rewriter.insert(new, InsertPoint.before(op))
        if made is not None:
            made.append(new)

    return Builder(insert)


def first_reader(value: SSAValue) -> Operation:
    """The op before which the first use of `value` can go."""
    owner = value.owner
    following = owner.first_op if isinstance(owner, Block) else owner.next_op
    assert following is not None
    return following


def packing(value: SSAValue) -> ops.TupleOp | None:
    """The tuple instruction that gives `value`, unless a control edge makes it more than that."""
    op = defining_op(value)
    return op if isinstance(op, ops.TupleOp) and not has_control_edges(value) else None


def element(b: Builder, packed: SSAValue, *path: int) -> SSAValue:
    """A part of a tuple: the value that was packed if that is at hand, or else a new read."""
    for index in path:
        if op := packing(packed):
            packed = op.operands[index]
            continue
        shape, sharding = shape_of(packed), get_attribute(packed, "sharding")
        packed = b.get_tuple_element(
            packed,
            index=index,
            layout=element_layouts(shape, layouts_of(packed), index) or None,
            sharding=sharding and sharding.for_element(shape, index),
        )
    return packed


def pack(b: Builder, elements: Sequence[SSAValue]) -> SSAValue:
    layouts = tuple_layouts([shape_of(x) for x in elements], [layouts_of(x) for x in elements])
    return b.tuple(*elements, layout=layouts or None)


def packed_like(b: Builder, op: ops.HloOp, results: Sequence[SSAValue]) -> SSAValue:
    """The results of a variadic op, in a tuple if the op gives one."""
    return b.tuple(*results) if op.shape.is_tuple else results[0]


def element_reads(packed: SSAValue) -> list[ops.GetTupleElementOp]:
    users = (use.operation for use in packed.uses)
    return [op for op in users if is_element_read(op)]


def is_used_whole(packed: SSAValue) -> bool:
    return any(not is_element_read(use.operation) for use in packed.uses)


def forward(read: ops.HloOp, value: SSAValue, rewriter: PatternRewriter) -> None:
    """Replace an op by an existing value, and the reads of its elements likewise.

    Unlike `Rewrite.replace`, it leaves the op's operands, however unused.
    """
    if not loses_nothing(read, value):
        copy = rewriter.insert(ops.CopyOp(value), InsertPoint.before(read))
        copy.attributes, value = dict(read.attributes), copy.result
    if packed := packing(value):
        for inner in element_reads(read.result):
            forward(inner, packed.operands[inner.index], rewriter)
    rewriter.replace_all_uses_with(read.result, value)
    rewriter.erase(read)


def read_elements(value: SSAValue) -> list[int] | None:
    """The positions that are read, if `value` is a tuple in which some are not."""
    if is_used_whole(value):
        return None
    read = sorted({reader.index for reader in element_reads(value)})
    return read if len(read) < len(shape_of(value).elements) else None


def part_of(value: SSAValue, path: Path) -> Part:
    shape, layouts, sharding = shape_of(value), layouts_of(value), get_attribute(value, "sharding")
    for index in path:
        layouts = element_layouts(shape, layouts, index)
        sharding = sharding and sharding.for_element(shape, index)
        shape = shape.elements[index]
    return shape, layouts, sharding


def _for_each_leaf(shape: Shape, sharding: Sharding | None) -> Sharding:
    sharding = sharding or Sharding("unknown")
    if sharding.kind == "tuple" or not shape.elements:
        return sharding
    return Sharding.tuple_of(*(_for_each_leaf(each, sharding) for each in shape.elements))


def retype(value: SSAValue, parts: Sequence[Part]) -> None:
    """Make `value` a tuple of these parts, with their layouts and shardings."""
    shapes = [shape for shape, _, _ in parts]
    set_type(value, Shape.tuple_of(shapes).type)
    layouts = tuple_layouts(shapes, [each for _, each, _ in parts])
    if layouts != layouts_of(value):
        set_attribute(value, "layout", layouts or None)
    sharding = get_attribute(value, "sharding")
    if sharding and (sharding.kind == "tuple" or sharding.tile_counts):
        listed = [_for_each_leaf(shape, each) for shape, _, each in parts]
        set_attribute(value, "sharding", Sharding.tuple_of(*listed) if listed else None)
    # `origin` is text that we do not read, with an entry for each element.
    if "origin" in (attributes := attributes_of(value)):
        set_attributes(value, {name: x for name, x in attributes.items() if name != "origin"})


def narrow(value: SSAValue, kept: Sequence[int], rewriter: PatternRewriter) -> None:
    """Give a tuple the type of its `kept` elements, and renumber its readers to match."""
    retype(value, [part_of(value, (position,)) for position in kept])
    numbers = {old: new for new, old in enumerate(kept)}
    for reader in element_reads(value):
        reader.index = numbers[reader.index]
    rewriter.has_done_action = True


def pack_elements(b: Builder, packed: SSAValue, kept: Sequence[int]) -> SSAValue:
    """A new tuple of the `kept` elements of another."""
    narrowed = pack(b, [element(b, packed, position) for position in kept])
    set_attribute(narrowed, "metadata", get_attribute(packed, "metadata"))
    return narrowed


def return_only(block: Block, kept: Sequence[int], rewriter: PatternRewriter) -> None:
    """Make a computation return just the `kept` elements of its tuple."""
    old = root(block)
    new = pack_elements(Builder.before(terminator(block)), old, kept)
    if isinstance(old.owner, ops.TupleOp) and old.has_one_use():
        set_name_hint(new, old.name_hint)
    set_root(block, new)
    erase_if_dead([defining_op(old)], rewriter)


def with_arrays_changed(
    b: Builder,
    value: SSAValue,
    indices: Collection[Path],
    change: Callable[[SSAValue, Path], SSAValue],
    prefix: Path = (),
) -> SSAValue:
    """`value` with `change(array, index)` in the place of the array at each of `indices`."""
    if prefix in indices:
        return change(value, prefix)
    if not shape_of(value).is_tuple or not any(each[: len(prefix)] == prefix for each in indices):
        return value
    elements = (
        with_arrays_changed(b, element(b, value, i), indices, change, (*prefix, i))
        for i in range(len(shape_of(value).elements))
    )
    return b.tuple(*elements)
