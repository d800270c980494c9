"""Which devices take part in a collective together."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from hlo_dialect.errors import HloError, clipped, require
from hlo_dialect.values.meshes import AxisPart, Mesh
from hlo_dialect.values.sharding import DeviceGrid
from hlo_dialect.values.syntax import joined, read_groups, read_integers, unbraced


@dataclass(frozen=True)
class ReplicaGroups:
    """`replica_groups` as spelled: listed, as an iota, or as axes of a mesh.

    `sizes` holds the distinct sizes of the groups; it is empty when all devices form one.
    """

    spelling: str = "{}"
    sizes: frozenset[int] = frozenset()

    @staticmethod
    def parse(text: str) -> ReplicaGroups:
        if text.startswith("["):
            return ReplicaGroups(text, frozenset(DeviceGrid.parse(text).dims[-1:]))
        if text.startswith("mesh"):
            return ReplicaGroups(text, frozenset([math.prod(p.size for p in _mesh_axes(text)[1])]))
        if not text.startswith("{"):
            raise HloError(f"expected groups such as {{{{0,1}},{{2,3}}}}, found '{clipped(text)}'")
        groups = read_integer_lists(text)
        members = [member for group in groups for member in group]
        require(all(member >= 0 for member in members), "a replica's number cannot be negative")
        return ReplicaGroups(text, frozenset(map(len, groups)))

    @staticmethod
    def listing(groups: Iterable[Iterable[int]]) -> ReplicaGroups:
        return ReplicaGroups.parse("{" + joined(f"{{{joined(group)}}}" for group in groups) + "}")

    def __str__(self) -> str:
        return self.spelling

    @property
    def is_over_mesh(self) -> bool:
        return self.spelling.startswith("mesh")

    @cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The members of each, however they are spelled. Empty when all devices form one."""
        if self.spelling.startswith("{"):
            return read_integer_lists(self.spelling)
        if self.is_over_mesh:
            mesh, parts = _mesh_axes(self.spelling)
            devices = mesh.devices_by(parts)
        else:
            devices = DeviceGrid.parse(self.spelling).to_array()
        return tuple(map(tuple, devices.reshape(-1, *self.sizes).tolist()))


def _mesh_axes(text: str) -> tuple[Mesh, list[AxisPart]]:
    """Of `mesh['x'=2,'y'=4] {'y'}`: the mesh, and the axes along which each group lies."""
    spelled, _, axes = text.rpartition("{")
    mesh = Mesh.parse(spelled)
    return mesh, mesh.parts(axes)


def read_integer_lists(text: str) -> tuple[tuple[int, ...], ...]:
    return tuple(read_integers(group[1:-1]) for group in read_groups(unbraced(text)))
