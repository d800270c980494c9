"""Writing the program that each device runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.reducers import identity_of
from hlo_dialect.attributes import FieldsAttr, PairsAttr, ReplicaGroupsAttr
from hlo_dialect.builder import Builder, build_reducer
from hlo_dialect.computations import get_attribute, set_attribute
from hlo_dialect.ops.base import defining_op
from hlo_dialect.ops.transfers import ChannelOp
from hlo_dialect.passes.spmd.tiles.annotations import REASON_NOTE, SHARDY_PREFIX
from hlo_dialect.passes.spmd.tiles.axes import Axes, Devices, size_of, stride_of
from hlo_dialect.structure import clone_region
from hlo_dialect.values.element_types import PRED, S32, Array, ElementType
from hlo_dialect.values.metadata import Fields
from hlo_dialect.values.shapes import Shape, shape_of
from hlo_dialect.values.sharding import DeviceGrid
from hlo_dialect.xdsl_private import append, assemble, set_name_hint

T = TypeVar("T")
_NOT_LOCAL = ("sharding", "control_id", "control_predecessors")
# XLA's collectives take no narrower integers.
_BYTE = 8


def sum_of(element: ElementType) -> str | None:
    """The combiner by which one device's elements, and the others' `identity`, give the former."""
    if element is PRED:
        return "or"
    return "add" if can_combine("add", element) else None


@cache
def can_combine(opcode: str, element: ElementType) -> bool:
    is_wide = element is PRED or element.bits >= _BYTE
    return element.kind != "other" and is_wide and identity_of(opcode, element) is not None


class Program(Builder):
    """A builder that knows which device it is on. It appends to one computation at a time."""

    def __init__(self, devices: Devices, replicas: int, first_channel: int) -> None:
        super().__init__(self._append)
        self.devices, self._replicas, self._channel = devices, replicas, first_channel
        self.block = Block()
        # The instruction whose work is being written. New ones take its source line.
        self.origin: Operation | None = None
        # Says why a collective over these axes is needed, at this point.
        self.explain: Callable[[str, Axes], str] = lambda opcode, axes: ""
        # The axes along which the data at hand differs, besides those that an exchange names.
        self.varying: Axes = ()
        self._in_block: dict[Hashable, Any] = {}
        self._in_module: dict[Hashable, Any] = {}

    def _append(self, op: Operation) -> None:
        if (origin := self.origin) is not None:
            op.location = origin.location
            if "metadata" in origin.attributes:
                op.attributes.setdefault("metadata", origin.attributes["metadata"])
        append(self.block, op)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer = self.block, self._in_block, self.origin
        self.block, self._in_block = block, {}
        yield
        self.block, self._in_block, self.origin = outer

    def computation(self, shapes: Sequence[Shape], body: Callable[..., SSAValue]) -> Region:
        block = Block(arg_types=[shape.type for shape in shapes])
        with self.inside(block):
            append(block, ops.ReturnOp(body(*block.args)))
        return Region(block)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` builds, unless this computation has it already."""
        if key not in self._in_block:
            self._in_block[key] = make()
        return self._in_block[key]  # type: ignore[no-any-return]

    def _remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._in_module:
            self._in_module[key] = make()
        return self._in_module[key]  # type: ignore[no-any-return]

    def local(
        self,
        op: ops.HloOp,
        operands: Sequence[SSAValue],
        shape: Shape,
        regions: Sequence[Region] | None = None,
        **changed: Any,
    ) -> SSAValue:
        """A copy of `op` that works on tiles, with its name."""
        attributes = self.unsharded(op.attributes)
        new = assemble(type(op), operands, [shape.type], dict(op.properties), attributes)
        for region in map(clone_region, op.regions) if regions is None else regions:
            new.add_region(region)
        for name, value in changed.items():
            setattr(new, name, value)
        if "control_id" in op.attributes or "control_predecessors" in op.attributes:
            self._keep_order(op, new)
        if isinstance(op, ChannelOp) and op.sharding and op.sharding.unique_device is not None:
            new.attributes["sharding"] = op.attributes["sharding"]
        set_name_hint(new.result, op.result.name_hint)
        new.location = op.location
        append(self.block, new)
        return new.result

    def _keep_order(self, old: ops.HloOp, new: ops.HloOp) -> None:
        """The control edges, but for those from instructions that left nothing behind."""
        ids = self.once("control ids", set[object])
        awaited = [x for x in get_attribute(old.result, "control_predecessors") or () if x in ids]
        set_attribute(new.result, "control_predecessors", awaited or None)
        set_attribute(new.result, "control_id", own := get_attribute(old.result, "control_id"))
        ids.add(own)

    def unsharded(self, attributes: Any) -> dict[str, Attribute]:
        """Without what speaks of the whole array."""
        kept = dict(attributes)
        for name in _NOT_LOCAL:
            kept.pop(name, None)
        if (notes := kept.pop("frontend_attributes", None)) is not None:
            shardy = dict.fromkeys(key for key in notes.data if key.startswith(SHARDY_PREFIX))
            if len(shardy) < len(notes.data):
                kept["frontend_attributes"] = FieldsAttr.new(notes.data.updated(shardy))
        return kept

    def pack(self, shape: Shape, leaves: Iterator[SSAValue]) -> SSAValue:
        """A value with the tuples of `shape`. If the leaves were taken out of one, that one."""
        if not shape.is_tuple:
            return next(leaves)
        elements = [self.pack(element, leaves) for element in shape.elements]
        first = defining_op(elements[0]) if elements else None
        if isinstance(first, ops.GetTupleElementOp) and self._elements(first.operand) == elements:
            return first.operand
        packed = Shape.tuple_of(map(shape_of, elements))
        return self.insert(assemble(ops.TupleOp, elements, [packed.type], {}, {}))

    def unpack(self, value: SSAValue) -> list[SSAValue]:
        if not shape_of(value).is_tuple:
            return [value]
        return [leaf for element in self._elements(value) for leaf in self.unpack(element)]

    def _elements(self, packed: SSAValue) -> list[SSAValue]:
        count = len(shape_of(packed).elements)
        return self.once(
            packed, lambda: [self.get_tuple_element(packed, index=n) for n in range(count)]
        )

    def number(self, value: int) -> SSAValue:
        return self.once(("number", int(value)), lambda: self.constant(int(value), S32))

    def identity(self, combiner: str, element: ElementType) -> SSAValue:
        value = identity_of(combiner, element)
        return self.once((combiner, element), lambda: self.constant(value))

    def zero(self, element: ElementType) -> SSAValue:
        return self.once(element, lambda: self.constant(np.zeros((), element.dtype)))

    def coordinate(self, axes: Axes) -> SSAValue:
        """This device's, along the axes."""
        return self.once(("coordinate", axes), lambda: self._coordinate(axes))

    def _coordinate(self, axes: Axes) -> SSAValue:
        device = self.once("device", lambda: self.convert(self.partition_id(), S32))
        coordinates, size = self.devices.coordinates(axes), size_of(axes)
        if (stride := stride_of(coordinates, size)) is not None:
            major = self.divide(device, self.number(stride)) if stride > 1 else device
            is_major = stride * size == self.devices.count
            return major if is_major else self.remainder(major, self.number(size))
        if all(stride_of(axis.coordinates, axis.size) for axis in axes):
            high, low = axes[: len(axes) // 2], axes[len(axes) // 2 :]
            return self.add(self.offset(high, size_of(low)), self.coordinate(low))
        return self._looked_up(coordinates, device)

    def _looked_up(self, table: Array, index: SSAValue) -> SSAValue:
        listed = self.constant(table.astype(np.int32))
        return self.reshape(self.dynamic_slice(listed, index, dynamic_slice_sizes=[1]), ())

    def offset(self, axes: Axes, tile: int) -> SSAValue:
        """Where this device's tile begins."""
        if not axes or tile == 1:
            return self.coordinate(axes) if axes else self.number(0)
        return self.once(
            ("offset", axes, tile), lambda: self.multiply(self.coordinate(axes), self.number(tile))
        )

    def own(self, axes: Axes, table: Array) -> SSAValue:
        """The entry for this device, of a table with one for each coordinate."""
        first, step = int(table[0]), int(table[1] - table[0]) if len(table) > 1 else 0
        if not np.array_equal(table, first + step * np.arange(len(table))):
            key = ("table", axes, table.tobytes())
            return self.once(key, lambda: self._looked_up(table, self.coordinate(axes)))
        if not step:
            return self.number(first)
        scaled = self.offset(axes, step)
        return self.add(scaled, self.number(first)) if first else scaled

    def is_at(self, axes: Axes, coordinate: int) -> SSAValue:
        return self.once(
            ("is at", axes, coordinate),
            lambda: self.compare(self.coordinate(axes), self.number(coordinate), direction="EQ"),
        )

    def collective(
        self,
        op_type: type[ops.HloOp],
        operand: SSAValue,
        axes: Axes,
        dims: Sequence[int],
        **named: Any,
    ) -> SSAValue:
        """One that runs along the axes, and gives an array of `dims`."""
        is_global = op_type is not ops.AllToAllOp
        groups = self._remembered(
            (axes, frozenset(self.varying), is_global), lambda: self._groups(axes, is_global)
        )
        named |= {"replica_groups": groups, "use_global_device_ids": is_global}
        return self._exchange(op_type, operand, axes, dims, named)

    def _groups(self, axes: Axes, is_global: bool) -> ReplicaGroupsAttr:
        groups = self.devices.groups(axes, self.varying)
        replicas = np.arange(self._replicas if is_global else 1) * self.devices.count
        groups = np.add.outer(replicas, groups).reshape(-1, size_of(axes))
        grid = DeviceGrid.of(groups)
        spelled = str(grid) if grid.iota_dims else PairsAttr.of(groups.tolist()).spelling
        return ReplicaGroupsAttr.of(spelled)

    def combine(self, operand: SSAValue, axes: Axes, combiner: str) -> SSAValue:
        shape = shape_of(operand)
        reducer = self.reducer(combiner, shape.element)
        return self.collective(ops.AllReduceOp, operand, axes, shape.dims, to_apply=reducer)

    def reducer(self, combiner: str, element: ElementType) -> Region:
        key = ("reducer", combiner, element)
        return clone_region(self._remembered(key, lambda: build_reducer(combiner, element)))

    def gather_along(self, operand: SSAValue, axes: Axes, dim: int) -> SSAValue:
        dims = list(shape_of(operand).dims)
        dims[dim] *= size_of(axes)
        return self.collective(ops.AllGatherOp, operand, axes, dims, dimensions=[dim])

    def permute(
        self, operand: SSAValue, axes: Axes, key: Hashable, pairs: Callable[[], Array]
    ) -> SSAValue:
        """`pairs` gives rows of a source and a target, and is called once for each `key`."""
        listed = self._remembered(key, lambda: PairsAttr.new(tuple(map(tuple, pairs().tolist()))))
        named = {"source_target_pairs": listed}
        return self._exchange(ops.CollectivePermuteOp, operand, axes, shape_of(operand).dims, named)

    def _exchange(
        self,
        op_type: type[ops.HloOp],
        operand: SSAValue,
        axes: Axes,
        dims: Sequence[int],
        named: dict[str, Any],
    ) -> SSAValue:
        regions = [named.pop(name) for name in op_type.REGIONS]
        notes = FieldsAttr.new(Fields({REASON_NOTE: self.explain(op_type.OPCODE, axes)}))
        types = [shape_of(operand).with_dims(dims).type]
        new = assemble(op_type, [operand], types, {}, {"frontend_attributes": notes})
        for name, value in (named | {"channel_id": self._channel}).items():
            setattr(new, name, value)
        for region in regions:
            new.add_region(region)
        self._channel += 1
        return self.insert(new)
