"""The differences of a matching, each with its place in the user's program."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from xdsl.ir import Block, BlockArgument, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.attribution import Attribution, Attributions, Context
from hlo_dialect.ops.base import defining_op
from hlo_dialect.tools.diffing.matching import Change, Matching

REMOVED, ADDED, CHANGED = "removed", "added", "changed"
MARKS = {REMOVED: "-", ADDED: "+", CHANGED: "~"}


class Edit(NamedTuple):
    kind: str
    # In the new module, unless it was removed.
    value: SSAValue
    attribution: Attribution
    change: Change | None
    # The differing instruction whose computation it is in, as the new module has it if it does.
    caller: SSAValue | None

    @property
    def values(self) -> tuple[SSAValue, ...]:
        return (self.change.old, self.value) if self.change else (self.value,)


def block_of(value: SSAValue) -> Block:
    block = value.block if isinstance(value, BlockArgument) else value.owner.parent_block()
    assert block is not None
    return block


def edits_of(matching: Matching) -> list[Edit]:
    old = _Places([*matching.removed, *(each.old for each in matching.changed.values())])
    new = _Places([*matching.added, *matching.changed])

    def edit(kind: str, value: SSAValue, places: _Places) -> Edit:
        caller = places.callers.get(block_of(value))
        if places is old and caller is not None:
            caller = matching.new_of.get(caller, caller)
        return Edit(kind, value, places.attributions[value], matching.changed.get(value), caller)

    return [
        *(edit(REMOVED, value, old) for value in matching.removed),
        *(edit(ADDED, value, new) for value in matching.added),
        *(edit(CHANGED, value, new) for value in matching.changed),
    ]


class _Places:
    """A computation that differs has a caller that does, and takes after the first of those."""

    def __init__(self, differing: list[SSAValue]) -> None:
        self.callers: dict[Block, SSAValue] = {}
        self._attributions = Attributions()
        self._contexts: dict[Block, Context] = {}
        for op in filter(None, map(defining_op, differing)):
            for block in op.called_blocks():
                self.callers.setdefault(block, op.result)
        # Users first. A constant or a weight has no line of its own, and takes that of a user.
        self.attributions: dict[SSAValue, Attribution] = {}
        for value in reversed(differing):
            own = self._stated(value)
            used = (self.attributions.get(x) for use in value.uses for x in use.operation.results)
            has_line = self._attributions.of(value, Context()).source
            placed = [] if has_line else [each for each in used if each and each.source]
            self.attributions[value] = min(placed, key=attrgetter("source"), default=own)

    def _stated(self, value: SSAValue) -> Attribution:
        for block, op in reversed([*self._unknown_around(block_of(value))]):
            outer = self._contexts.get(block_of(op.result), Context())
            self._contexts[block] = outer.inside(op, self._attributions.of(op.result, outer))
        return self._attributions.of(value, self._contexts.get(block_of(value), Context()))

    def _unknown_around(self, block: Block) -> Iterator[tuple[Block, ops.HloOp]]:
        while block not in self._contexts and (caller := self.callers.get(block)):
            assert isinstance(caller.owner, ops.HloOp)
            yield block, caller.owner
            block = block_of(caller)
