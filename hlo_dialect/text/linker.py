"""Turns the flat list of computations in HLO text into functions and nested regions."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, OpResult, Region, SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import function_of
from hlo_dialect.computations import (
    holder,
    root,
    set_computation_name,
    set_name,
    set_parameter_attributes,
    terminator,
)
from hlo_dialect.errors import HloError, HloWarning, suggestion
from hlo_dialect.limits import MAX_NESTING, MAX_OPS
from hlo_dialect.ops.base import REQUIRED, blame
from hlo_dialect.ops.control_flow import MISSING_COMPUTATION
from hlo_dialect.spelling import SHARED_MARK
from hlo_dialect.structure import clone_region
from hlo_dialect.values.shapes import Shape
from hlo_dialect.values.syntax import quote
from hlo_dialect.xdsl_private import append, assemble, nested_ops, set_block_arguments

# Each compares a missing name with all others, and a paste may lack thousands.
_MOST_SUGGESTIONS = 3


@dataclass(eq=False)
class Computation:
    name: str
    offset: int
    block: Block = field(default_factory=Block)
    parameters: dict[int, tuple[BlockArgument, dict[str, Attribute]]] = field(default_factory=dict)
    root: SSAValue | None = None
    attributes: dict[str, Attribute] = field(default_factory=dict)
    # The ops in it that have regions, with the computations that are to fill those.
    callers: list[tuple[ops.HloOp, list[Computation]]] = field(default_factory=list)
    # With every region expanded: its number of ops, and how deep it nests.
    size: int = 0
    depth: int = 0
    region_uses: int = 0
    is_function: bool = False
    # The name that the text calls it by, if the text does not define it.
    stands_for: str = ""

    def add_parameter(
        self, number: int, shape: Shape, attributes: dict[str, Attribute]
    ) -> SSAValue:
        if number in self.parameters:
            raise HloError(f"{self.name} has two parameters with the number {number}")
        parameter = BlockArgument(shape.type, self.block, number, UNKNOWN_LOC)
        self.parameters[number] = parameter, attributes
        return parameter

    def attributes_of(self, value: SSAValue) -> dict[str, Attribute]:
        """Works while the block is still unfinished."""
        if isinstance(value, OpResult):
            return value.op.attributes
        assert isinstance(value, BlockArgument)
        return self.parameters[value.index][1]

    @property
    def region(self) -> Region:
        assert self.block.parent is not None
        return self.block.parent


class Linker:
    """Nested sharing can multiply ops, so nothing is cloned until all of them are counted."""

    def __init__(self) -> None:
        self.computations: dict[str, Computation] = {}
        # The names that were called before they were defined, and where.
        self._missing: dict[str, int] = {}
        self._generated = 0

    def find(self, name: str, offset: int) -> Computation:
        """If the text has not defined it, an empty one, for `define_stand_in`."""
        if name in self.computations and name not in self._missing:
            return self.computations[name]
        if name not in self._missing:
            is_early = len(self._missing) < _MOST_SUGGESTIONS
            hint = suggestion(name, self.computations.keys() - self._missing if is_early else ())
            message = f"the computation {name} is missing, so what calls it cannot run{hint}"
            warnings.warn(message, HloWarning, 2)
        # Each caller gets its own, since they may disagree on its shapes.
        own = self.unused_name(name) if name in self._missing else name
        self._missing.setdefault(name, offset)
        return Computation(own, offset, stands_for=name)

    def check_new(self, name: str, offset: int) -> None:
        if name in self._missing:
            message = f"the computation {name} must be defined above its callers"
            raise HloError(message, offset=self._missing[name])
        if name in self.computations:
            raise HloError(f"the computation {name} is defined twice", offset=offset)

    def define_stand_in(
        self, callee: Computation, parameters: list[Shape], result: Shape, location: LocationAttr
    ) -> None:
        """Its one instruction is a custom call that names what is missing, and fails if it runs."""
        values = [
            callee.add_parameter(number, shape, {}) for number, shape in enumerate(parameters)
        ]
        call = ops.CustomCallOp(
            *values,
            shape=result,
            custom_call_target=MISSING_COMPUTATION,
            custom_call_has_side_effect=True,
            backend_config=quote(callee.stands_for),
        )
        call.location = location
        set_name(call.result, "missing")
        append(callee.block, call)
        callee.root, callee.size = call.result, 1
        self.define(callee)

    def unused_name(self, stem: str) -> str:
        while True:
            self._generated += 1
            if (name := f"{stem}.{self._generated}") not in self.computations:
                return name

    def add(self, owner: Computation, op: ops.HloOp, regions: dict[int, Computation]) -> None:
        """Note a new op of `owner`. Until `link`, it borrows its computations' regions."""
        owner.size += 1
        for name, definition in op.PROPERTIES.items():
            if definition.default is REQUIRED and name not in op.properties:
                hint = suggestion(name, op.attributes).replace(
                    "did you mean", "is it misspelled as"
                )
                raise blame(op, HloError(f"the attribute '{name}' is missing{hint}"))
        for name in op.callees():
            self.computations[name].is_function = True
        if not op.REGIONS:
            return
        if len(regions) < len(op.REGIONS) or max(regions) >= len(regions):
            raise blame(op, HloError(f"it needs {' and '.join(op.REGIONS)}"))
        called = [regions[position] for position in range(len(regions))]
        op.regions = tuple(computation.region for computation in called)
        owner.callers.append((op, called))
        for computation in called:
            computation.region_uses += 1
            owner.size += computation.size
            owner.depth = max(owner.depth, computation.depth + 1)
        if owner.depth > MAX_NESTING:
            raise blame(op, HloError(f"computations nest deeper than the limit of {MAX_NESTING}"))

    def define(self, computation: Computation) -> None:
        block, parameters = computation.block, computation.parameters
        for number in range(len(parameters)):
            if number not in parameters:
                message = f"{computation.name} has no parameter({number}), but a higher one"
                raise HloError(message, offset=computation.offset)
        numbered = [parameters[number] for number in range(len(parameters))]
        set_block_arguments(block, [parameter for parameter, _ in numbered])
        assert computation.root is not None
        append(block, assemble(ops.ReturnOp, [computation.root], [], {}, {}))
        Region(block)
        set_computation_name(block, computation.name)
        set_parameter_attributes(block, [attributes for _, attributes in numbered])
        computation.size += len(numbered)
        self.computations[computation.name] = computation

    def link(self, entry: Computation) -> list[FuncOp]:
        everything = self.computations.values()
        kept = [c for c in everything if c is entry or c.is_function or not c.region_uses]
        if (total := sum(computation.size for computation in kept)) > MAX_OPS:
            raise HloError(
                f"the module has {total:,} ops with its computations expanded, "
                f"more than the limit of {MAX_OPS:,}",
                offset=max(kept, key=lambda computation: computation.size).offset,
            )
        for computation in everything:
            terminator(computation.block).attributes |= computation.attributes
            for op, called in computation.callers:
                op.regions = ()
                for callee in called:
                    if isinstance(op, ops.FusionOp) and callee.region_uses > 1:
                        _mark_shared(callee.block)
                    op.add_region(_claim(callee))
        return [_as_function(_claim(c), c.name, private=c is not entry) for c in kept]


def _claim(computation: Computation) -> Region:
    """The computation's own region the first time, and after that a copy."""
    region = computation.region
    if region.parent is None:
        return region
    for op in nested_ops(region.block):
        if isinstance(op, ops.FusionOp):
            _mark_shared(op.calls.block)
    return clone_region(region)


def _mark_shared(block: Block) -> None:
    terminator(block).attributes[SHARED_MARK] = UnitAttr()


def _as_function(region: Region, name: str, *, private: bool) -> FuncOp:
    block = region.detach_block(0)
    result, old = root(block), holder(block)
    block.erase_op(old)
    function = function_of(name, block, result, private=private)
    function.attributes |= old.attributes
    if "arg_attrs" in old.properties:
        function.properties["arg_attrs"] = old.properties["arg_attrs"]
    return function
