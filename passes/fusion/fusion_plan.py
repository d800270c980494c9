"""Decides which ops share a kernel.

A *group* is the ops of one kernel. A *demand* says which element of a value a kernel wants, and
inside which loops, so it tells how often that kernel would compute the value.

One sweep goes from the root upwards. When it reaches an op, all its readers have their groups. The
op *joins* those groups if that repeats no expensive work. Otherwise it is *stored* in memory, and
begins a group of its own. An op only ever moves down to its readers, so no cycle can form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.affine import Quotient, linearize, point_vars, trips, vars_of
from hlo_dialect.analysis.kernel_kinds import LONGEST_ROW, Kind, is_transcendental, kind_of
from hlo_dialect.computations import has_control_edges, root
from hlo_dialect.ops.base import has_side_effects, instructions
from hlo_dialect.passes.fusion.demands import Demand, DemandCache, Demands, root_demands
from hlo_dialect.values.shapes import shape_of

# What one kernel may hold: evaluations of ops, the length of a chain, and points of one value.
_MOST_EVALUATIONS = 600
_LONGEST_CHAIN = 120
_MOST_POINTS = 32
# Work on this few elements is not worth a kernel of its own, however it is done.
_TINY = 64
# A reduction of this many elements should run on all threads, which takes this many rows.
_LARGE_REDUCTION = 1 << 15
_ENOUGH_ROWS = 8
# Rows of these lengths are summed a vector at a time, one row after another.
_SHORT_ROWS = range(16, 512)
# A value may be computed again in each of its readers if that takes no more cheap ops than this.
_MOST_DUPLICATED_OPS = 12
# How many times over a kernel may compute such a value, or a pad, before it is better stored.
_MOST_REPEATS, _MOST_REPEATS_OF_PAD = 2, 4
# Inside a kernel, each element of a concatenate chooses among all its operands.
_MOST_CONCATENATED = 3
# A part of an array is little if the whole is this many times as large.
_LITTLE_PART = 4
# What may stand anywhere in a kernel, the cheapest first.
_INNER_KINDS = (Kind.FREE, Kind.CHEAP, Kind.EXPENSIVE, Kind.REDUCTION)


@dataclass(frozen=True)
class Policy:
    may_duplicate: bool = True
    multi_output: bool = True
    is_fusible: Callable[[ops.HloOp], bool] = lambda op: True


@dataclass(eq=False)
class Group:
    """The ops of one kernel, last first. The first of `outputs` is its root."""

    members: list[ops.HloOp]
    outputs: list[ops.HloOp]
    kind: Kind
    position: int
    # The loops over the root's elements; None if it has other loops, or several nests.
    each: Demand | None
    evaluations: int = 1
    has_reduction: bool = False
    # Whether it has a statistic of so few rows that threads cannot share it out.
    is_serial: bool = False

    @property
    def fusion_kind(self) -> str:
        if self.kind is Kind.MATRIX_PRODUCT:
            return "kOutput"
        return "kInput" if self.has_reduction else "kLoop"


@dataclass
class _Wanted:
    """What one kernel wants of one value."""

    demands: dict[Demand, None]
    # How many ops lie between the value and the kernel's root, on the longest way.
    chain: int


class _Recipe(NamedTuple):
    """What it takes to compute a value again: this many cheap ops, on these values in memory."""

    ops: int
    sources: frozenset[SSAValue]


def plan_fusions(block: Block, policy: Policy) -> list[Group]:
    """The kernels of more than one op, last first."""
    return [group for group in _Planner(block, policy).plan() if len(group.members) > 1]


class _Planner:
    def __init__(self, block: Block, policy: Policy) -> None:
        self.policy = policy
        self.ops = list(block.ops)
        self.demands = DemandCache()
        self.kinds: dict[SSAValue, Kind] = {}
        self.recipes: dict[SSAValue, _Recipe] = {}
        self.wanted: defaultdict[SSAValue, dict[Group, _Wanted]] = defaultdict(dict)
        # The position of the first op that needs a value in memory, and that updates it in place.
        self.stored_by: dict[SSAValue, int] = {}
        self.updated_by: dict[SSAValue, int] = {}
        for position, op in enumerate(self.ops):
            if isinstance(op, ops.HloOp):
                self.classify(op, position)

    def classify(self, op: ops.HloOp, position: int) -> None:
        kind = _kind_of_fusion(op) if isinstance(op, ops.FusionOp) else kind_of(op)
        result = op.result
        is_held = has_control_edges(result) or has_side_effects(op)
        if kind is Kind.OTHER or is_held or not self.policy.is_fusible(op):
            return
        self.kinds[result] = kind
        if kind is Kind.WRITER:
            self.updated_by.setdefault(op.args[0], position)
        elif kind in (Kind.FREE, Kind.CHEAP):
            parts = [self.recipes.get(x) or _Recipe(0, frozenset([x])) for x in set(op.args)]
            count = (kind is Kind.CHEAP) + sum(part.ops for part in parts)
            sources = frozenset[SSAValue]().union(*(part.sources for part in parts))
            if count <= _MOST_DUPLICATED_OPS and len(sources) <= _MOST_DUPLICATED_OPS:
                self.recipes[result] = _Recipe(count, sources)

    def plan(self) -> list[Group]:
        groups = []
        for position in reversed(range(len(self.ops))):
            op = self.ops[position]
            if isinstance(op, ops.HloOp) and op.result in self.kinds:
                if not self.place(op):
                    groups.append(self.begin_group(op, position))
            else:
                # Another dialect's regions may read values from outside.
                inside = [op] if isinstance(op, ops.HloOp) else op.walk()
                self.stored_by.update((x, position) for each in inside for x in each.operands)
        return groups

    def place(self, op: ops.HloOp) -> bool:
        """Put the op in the kernels that read it, if it need not have one of its own."""
        result = op.result
        wanted, kind = self.wanted.pop(result, {}), self.kinds[result]
        hosts = [group for group in wanted if self.may_join(op, kind, group, wanted[group])]
        is_stored = result in self.stored_by or len(hosts) < len(wanted) or not wanted
        if (len(hosts) == 1 and not is_stored) or self.is_worth_duplicating(
            op, kind, len(hosts), is_stored
        ):
            for group in hosts:
                self.join(op, kind, group, wanted[group])
            return not is_stored
        first = min(wanted, key=lambda group: group.position, default=None)
        if first in hosts and first and self.may_be_output(op, kind, first, wanted[first]):
            self.join(op, kind, first, wanted[first])
            first.outputs.append(op)
            return True
        return False

    def is_worth_duplicating(self, op: ops.HloOp, kind: Kind, copies: int, is_stored: bool) -> bool:
        recipe = self.recipes.get(op.result)
        if recipe is None:
            return False
        if not recipe.ops and not recipe.sources:
            return True  # A constant or iota costs less than reading it would.
        if not self.policy.may_duplicate:
            return False
        if isinstance(op, ops.BroadcastOp) or (kind is Kind.FREE and not is_stored):
            return True
        # Of a larger source it reads only a part, though in whole cache lines.
        reading = sum(
            min(shape_of(source).nbytes, 2 * op.shape.nbytes) for source in recipe.sources
        )
        # Storing it reads its sources once, writes it, and reads it back for each consumer.
        return not is_stored and (
            op.shape.size <= _TINY or copies * reading <= reading + (copies + 1) * op.shape.nbytes
        )

    def may_join(self, op: ops.HloOp, kind: Kind, group: Group, wanted: _Wanted) -> bool:
        demands = list(wanted.demands)
        if "sharding" in op.attributes and op.sharding != group.outputs[0].sharding:
            return False
        if group.kind is Kind.MATRIX_PRODUCT:
            return isinstance(op, ops.ViewOp) and all(
                _stays_affine(self.demands(op, demand)) for demand in demands
            )
        if kind is Kind.MATRIX_PRODUCT:
            return len(group.members) == 1 and isinstance(group.members[0], ops.TransposeOp)
        if kind is Kind.WRITER or op.shape.is_tuple:
            return False
        if not op.operands:
            return True
        if (
            group.evaluations + len(demands) > _MOST_EVALUATIONS
            or wanted.chain > _LONGEST_CHAIN
            or len(demands) > _MOST_POINTS
            or (isinstance(op, ops.ConcatenateOp) and len(op.args) > _MOST_CONCATENATED)
            or self.would_outlive_its_source(op, group)
        ):
            return False
        if kind is Kind.FREE:
            return not isinstance(op, ops.ReshapeOp) or not any(
                _scrambles_rows(op, demand, self.demands) for demand in demands
            )
        # How many elements the kernel would compute.
        count = sum({demand.point: demand.count for demand in demands}.values())
        if kind is Kind.CHEAP and not isinstance(op, ops.PadOp):
            return (
                count <= max(_MOST_REPEATS * op.shape.size, _TINY)
                if op.result in self.recipes
                else count <= op.shape.size
            )
        if kind is Kind.CHEAP:
            return count <= _MOST_REPEATS_OF_PAD * op.shape.size
        return count <= op.shape.size and (
            kind is Kind.EXPENSIVE or _suits_reduction(op, group, demands)
        )

    def would_outlive_its_source(self, op: ops.HloOp, group: Group) -> bool:
        """Reading a little of an array after its update would force a copy of all of it."""
        if not self.updated_by:
            return False
        source = op.args[0]
        is_late = self.updated_by.get(source, group.position) < group.position
        return is_late and _LITTLE_PART * op.shape.size <= shape_of(source).size

    def may_be_output(self, op: ops.HloOp, kind: Kind, group: Group, wanted: _Wanted) -> bool:
        """Whether the kernel computes each element once, in order, and in time for the others."""
        if not self.policy.multi_output or group.each is None or kind not in _INNER_KINDS[1:]:
            return False
        if self.stored_by.get(op.result, len(self.ops)) < group.position:
            return False
        loops = group.each.loops
        for point, own_loops in wanted.demands:
            if own_loops == loops[: len(own_loops)] and trips(own_loops) == op.shape.size:
                offset = linearize(point, op.shape.dims)
                strides = {var: trips(own_loops[d + 1 :]) for d, var in enumerate(own_loops)}
                if (offset.constant, offset.terms) == (0, strides):
                    return True
        return False

    def join(self, op: ops.HloOp, kind: Kind, group: Group, wanted: _Wanted) -> None:
        group.members.append(op)
        weight = _weight(op)
        group.evaluations += len(wanted.demands) * weight
        if kind is Kind.REDUCTION:
            group.has_reduction = True
            group.is_serial |= op.shape.size < _ENOUGH_ROWS
        if kind is Kind.MATRIX_PRODUCT:
            group.kind, group.each = kind, None
        for demand in wanted.demands:
            self.note(group, self.demands(op, demand), wanted.chain + weight)

    def begin_group(self, op: ops.HloOp, position: int) -> Group:
        kind = self.kinds[op.result]
        is_plain = kind in _INNER_KINDS and not isinstance(op, ops.ConcatenateOp)
        each = Demand.whole(op.result) if is_plain and not op.shape.is_tuple else None
        group = Group([op], [op], kind, position, each, _weight(op), kind is Kind.REDUCTION)
        if isinstance(op, ops.ReshapeOp):
            # On its own it is another name for its operand's buffer, at no cost.
            self.stored_by[op.operand] = position
        else:
            self.note(group, root_demands(op, kind, self.demands), _weight(op))
        return group

    def note(self, group: Group, demands: Demands, chain: int) -> None:
        for value, demand in demands:
            if demand is None:
                # Just before the kernel, which can therefore not produce it.
                self.stored_by[value] = min(
                    self.stored_by.get(value, len(self.ops)), group.position - 1
                )
            elif value in self.kinds:
                by_group = self.wanted[value]
                if wanted := by_group.get(group):
                    wanted.demands[demand] = None
                    wanted.chain = max(wanted.chain, chain)
                else:
                    by_group[group] = _Wanted({demand: None}, chain)


def _weight(op: ops.HloOp) -> int:
    return len(op.calls.block.ops) if isinstance(op, ops.FusionOp) else 1


def _kind_of_fusion(op: ops.FusionOp) -> Kind:
    """An existing fusion of plain ops may fuse further, as the costliest of them would."""
    kinds = {kind_of(inner) for inner in instructions(op.calls.block)}
    is_plain = op.kind in ("kLoop", "kInput") and "backend_config" not in op.attributes
    if (
        not is_plain
        or not kinds.issubset(_INNER_KINDS)
        or root(op.calls.block) in op.calls.block.args
    ):
        return Kind.OTHER
    return max([Kind.CHEAP, *kinds], key=_INNER_KINDS.index)


def _stays_affine(demands: Demands) -> bool:
    return all(each and all(index.is_affine for index in each.point) for _, each in demands)


def _scrambles_rows(op: ops.ReshapeOp, demand: Demand, demands: DemandCache) -> bool:
    """Whether a reshape divides the innermost loop's index, which would defeat vector loads."""
    if op.shape.size <= _TINY or not demand.loops:
        return False
    return any(
        isinstance(atom, Quotient) and demand.loops[-1] in vars_of(atom)
        for _, each in demands(op, demand)
        for index in (each.point if each else ())
        for atom in index.terms
    )


def _suits_reduction(op: ops.HloOp, group: Group, demands: list[Demand]) -> bool:
    """Whether a reduction inside the kernel would still have its threads, and its row in cache."""
    size = max(shape.size for shape in op.operand_shapes)
    is_large, outer = size >= _LARGE_REDUCTION, set(group.each.loops if group.each else ())
    if is_large and group.is_serial:
        return False
    for demand in demands:
        own = point_vars(demand.point)
        # A statistic of a row, such as its mean, is used for many elements of the kernel's result.
        # A nested reduction runs inside the loops of another.
        is_row_statistic, is_nested = bool(outer - own), bool(own - outer)
        if is_row_statistic and (
            size // op.shape.size > LONGEST_ROW or (is_large and trips(own) < _ENOUGH_ROWS)
        ):
            return False
        # Rows that fill vectors are summed one by one, and so the math after them would be scalar.
        is_short = size // op.shape.size in _SHORT_ROWS and op.shape.size >= _ENOUGH_ROWS
        if own == outer and is_short and any(is_transcendental(x) for x in group.members):
            return False
        if is_large and is_nested and (trips(own & outer) < _TINY or _is_first_stage(op)):
            return False
    return True


def _is_first_stage(op: ops.HloOp) -> bool:
    """A reduction of a reduction was split on purpose, to share out and block the first."""
    return any(isinstance(use.operation, ops.ReduceOp) for use in op.result.uses)
