"""The distinct shardings of a module, their tiles, and where one gives way to another."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.devices import spread_of
from hlo_dialect.computations import get_attribute
from hlo_dialect.ops.base import defining_op, dimension_rule_of
from hlo_dialect.tools.graph.model import Instruction, Listing
from hlo_dialect.tools.reports.rows import Row
from hlo_dialect.values.dimension_rules import Factor, Factors, Role
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.values.sharding import Sharding

_MIXED = "a tuple of several"
# The page has room for the devices of so many tiles, and for so many of each.
_MOST_TILES_NAMED, _MOST_DEVICES_NAMED = 64, 8


class _Placement(NamedTuple):
    """What a sharding means, however it is spelled."""

    # Everything but the cuts, such as the one device that has it all.
    manner: Hashable
    # For each dimension that is cut, which piece of it each device has.
    cuts: tuple[tuple[int, bytes], ...] = ()


class Shardings:
    """Shardings that mean the same share a label: the first of their spellings."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._placement = cache(_placement)
        self._stated: dict[SSAValue, Sharding] = {
            value: get_attribute(value, "sharding")
            for value, instruction in listing.by_value.items()
            if instruction.sharding
        }
        self._labelled: dict[tuple[int, _Placement], Sharding] = {}
        label = cache(self._label)
        self.labels = {listing.listed(value): label(each) for value, each in self._stated.items()}

    def _label(self, sharding: Sharding) -> str:
        if sharding.kind == "tuple":
            labels = set(map(self._label, sharding.elements))
            return labels.pop() if len(labels) == 1 else _MIXED
        meaning = len(sharding.tile_counts), self._placement(sharding)
        bare = replace(sharding, metadata=(), shard_group=None)
        return str(self._labelled.setdefault(meaning, bare))

    def data(self, module: ModuleOp) -> Row:
        """`ShardingData` in page/model/data.d.ts."""
        spread, listed = spread_of(module), self._listing.listed
        tile_shapes = {
            listed(value): str(sharding.shard_shape(shape_of(value)))
            for value, sharding in self._stated.items()
            if spread.partitioner and sharding.tile_counts
            # An outfeed gives a token, and has the sharding of its data.
            if all(leaf.is_array for leaf in shape_of(value).leaves())
        }
        return {
            "devices": spread.devices,
            "isPartitioned": spread.partitions > 1 and not spread.partitioner,
            "isYetToBeCut": spread.partitions > 1 and bool(spread.partitioner),
            "tiles": [[str(each), _tiles(each)] for each in self._labelled.values()],
            "tileShapes": list(tile_shapes.items()),
            "resharded": list(self._resharded().items()),
        }

    def _resharded(self) -> dict[Instruction, list[int]]:
        """The positions of the operands that an instruction is sharded otherwise than."""
        found = {}
        for value in self._stated:
            if (op := defining_op(value)) and (positions := list(self._differing_operands(op))):
                found[self._listing.listed(value)] = positions
        return found

    def _differing_operands(self, op: ops.HloOp) -> Iterator[int]:
        result = self._stated[op.result]
        for position, operand in enumerate(op.args):
            if (given := self._stated.get(operand)) is None:
                continue
            if isinstance(op, ops.TupleOp):
                differs = self._differ(given, result.for_element(op.shape, position))
            elif isinstance(op, ops.GetTupleElementOp):
                differs = self._differ(given.for_element(shape_of(operand), op.index), result)
            elif all(shape.is_array for shape in (op.shape, *op.operand_shapes)):
                differs = self._moves_data(op, position, given, result)
            else:
                differs = shape_of(operand) == op.shape and self._differ(given, result)
            if differs:
                yield position

    def _differ(self, one: Sharding, other: Sharding) -> bool:
        first, second = ([*map(self._placement, x.elements or [x])] for x in (one, other))
        return first != second if len(first) == len(second) else set(first) != set(second)

    def _moves_data(self, op: ops.HloOp, position: int, given: Sharding, result: Sharding) -> bool:
        """Follows the dimensions through the op, so a transpose may swap its cuts along."""
        before, after = self._placement(given), self._placement(result)
        if before.manner != after.manner:
            return True
        rule = dimension_rule_of(op)
        sources, targets = _leading(rule.operands[position]), _leading(rule.results[0])
        given_cuts, kept_cuts = dict(before.cuts), dict(after.cuts)
        given_dims = _related(sources, targets)
        # A cut of what the op reduces is lost, and one of what it does not explain is not judged.
        is_lost = any(
            dim not in given_dims.values() and factor and factor.role is not Role.OPAQUE
            for dim, factor in enumerate(sources)
            if dim in given_cuts
        )
        return is_lost or any(kept_cuts.get(a) != given_cuts.get(b) for a, b in given_dims.items())


def _leading(factors: Factors) -> list[Factor | None]:
    """For each dimension, the factor that a cut falls on. A window's is that of its positions."""
    return [(each[0].positions or each[0]) if each else None for each in factors]


def _related(sources: list[Factor | None], targets: list[Factor | None]) -> dict[int, int]:
    """The operand's dimension for each of the result's: by factor, or else by position."""
    related = {dim: sources.index(x) for dim, x in enumerate(targets) if x and x in sources}
    for dim, factor in enumerate(sources if len(sources) == len(targets) else ()):
        if factor and factor.role is Role.OPAQUE and factor not in targets:
            related.setdefault(dim, dim)
    return related


def _placement(sharding: Sharding) -> _Placement:
    plain = sharding.without_mesh()
    if not plain.grid:
        return _Placement(None if plain.kind == "replicated" else (plain.kind, plain.device))
    devices = plain.grid.to_array()
    pieces = np.unravel_index(np.argsort(devices, axis=None), devices.shape)
    counts = enumerate(plain.tile_counts)
    cuts = tuple((dim, pieces[dim].tobytes()) for dim, count in counts if count > 1)
    return _Placement(frozenset(plain.subgroups) - {"replicated"} or None, cuts)


def _tiles(sharding: Sharding) -> Row:
    plain = sharding.without_mesh()
    if not plain.grid:
        named = [] if plain.device is None else [[plain.device]]
        return {"kind": plain.kind, "counts": [], "copies": len(named), "devices": named}
    devices = plain.grid.to_array().reshape(plain.num_tiles, -1)
    return {
        "kind": plain.kind,
        "counts": plain.tile_counts,
        "copies": devices.shape[1],
        "devices": devices[:_MOST_TILES_NAMED, :_MOST_DEVICES_NAMED].tolist(),
    }
