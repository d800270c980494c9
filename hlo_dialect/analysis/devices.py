"""How many devices a module is for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeGuard

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from hlo_dialect import ops
from hlo_dialect.computations import entry_function, get_attribute, nested_blocks
from hlo_dialect.errors import clipped, require
from hlo_dialect.ops.collectives import CollectiveOp, GroupedOp, PermuteOp
from hlo_dialect.ops.control_flow import SHARDING_MARKERS
from hlo_dialect.spelling import heading_attribute
from hlo_dialect.values.meshes import Mesh
from hlo_dialect.values.sharding import Sharding
from hlo_dialect.xdsl_private import nested_ops

# With a channel, the numbers in these name partitions. Those in the others still name replicas.
_ACROSS_PARTITIONS = (PermuteOp, ops.AllToAllOp, ops.RaggedAllToAllOp, ops.CollectiveBroadcastOp)


@dataclass(frozen=True)
class Spread:
    """The devices that run a module: `partitions` of them for each replica.

    `partitioner` is shardy or gspmd if shapes are those of whole values, which XLA is yet to cut
    as the shardings say. It is None if they are those on each device.
    """

    replicas: int = 1
    partitions: int = 1
    partitioner: str | None = None

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions

    @property
    def copies(self) -> int:
        """How many times the module runs side by side, each time on arguments of its own."""
        return self.replicas if self.partitioner else self.devices


def stated_count(module: ModuleOp, name: str) -> int:
    """`num_partitions` or `replica_count`; 0 if the module does not say."""
    spelled = heading_attribute(module, name) or "0"
    require(re.fullmatch(r"\d{1,9}", spelled), "{} cannot be {}", name, clipped(spelled))
    return int(spelled)


def spread_of(module: ModuleOp) -> Spread:
    """As the `HloModule` line says, or else as the shardings and the collectives imply."""
    instructions = [op for op in nested_ops(module) if isinstance(op, ops.HloOp)]
    collectives = [op for op in instructions if isinstance(op, CollectiveOp)]
    among_replicas = (_devices_named(op) for op in collectives if not _names_partitions(op))
    replicas = stated_count(module, "replica_count") or max(among_replicas, default=1)
    named = [
        _devices_named(op) // (replicas if getattr(op, "use_global_device_ids", False) else 1)
        for op in collectives
        if _names_partitions(op)
    ]
    meshes = re.findall(r"#sdy\.mesh<(.*?)>", heading_attribute(module, "frontend_attributes"))
    annotated = [*(Mesh.parse(each).size for each in meshes), *map(_devices_in, _shardings(module))]
    partitions = stated_count(module, "num_partitions") or max([1, *named, *annotated])
    # XLA's partitioner removes the markers, and renames the entry.
    is_partitioned = not any(map(_is_marker, instructions)) and (
        "_spmd" in entry_function(module).sym_name.data
        or any(op.channel_id is not None for op in collectives)
        or any(isinstance(op, ops.PartitionIdOp) for op in instructions)
    )
    if is_partitioned or (partitions == 1 and not meshes):
        return Spread(replicas, partitions)
    return Spread(replicas, partitions, "shardy" if meshes else "gspmd")


def running_spread(module: ModuleOp) -> Spread:
    """Copies of a module that know nothing of each other would all do the same, so one runs."""
    spread = spread_of(module)
    if depends_on_devices(module):
        return spread
    return replace(spread, replicas=1) if spread.partitioner else Spread()


def depends_on_devices(module: ModuleOp) -> bool:
    """Whether what it computes changes with the number of devices."""
    return any(
        isinstance(op, CollectiveOp | ops.PartitionIdOp | ops.ReplicaIdOp)
        or (_is_marker(op) and op.changes_shape())
        for op in nested_ops(module)
    )


def _is_marker(op: Operation) -> TypeGuard[ops.CustomCallOp]:
    return isinstance(op, ops.CustomCallOp) and op.custom_call_target in SHARDING_MARKERS


def _names_partitions(op: CollectiveOp) -> bool:
    is_global = isinstance(op, GroupedOp) and op.use_global_device_ids
    return op.channel_id is not None and (is_global or isinstance(op, _ACROSS_PARTITIONS))


def _devices_named(op: CollectiveOp) -> int:
    if isinstance(op, PermuteOp):
        return 1 + max(map(max, op.source_target_pairs), default=0)
    assert isinstance(op, GroupedOp)
    return 1 + max((max(group, default=0) for group in op.replica_groups.groups), default=0)


def _shardings(module: ModuleOp) -> Iterator[Sharding]:
    for block in nested_blocks(module):
        for value in (*block.args, *(result for op in block.ops for result in op.results)):
            if sharding := get_attribute(value, "sharding"):
                yield from sharding.elements or [sharding]


def _devices_in(sharding: Sharding) -> int:
    if sharding.grid:
        return math.prod(sharding.grid.dims)
    return max(1 + (sharding.device or 0), Mesh.parse(sharding.mesh).size)
