"""Following one NaN back, element by element, to the instruction that made it.

It runs a computation on the reference engine, keeping every value, and then walks against the
edges. What an instruction calls is run again only if the walk gets there.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.source_locations import source_location
from hlo_dialect.computations import entry, root, terminator
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.arguments import checked_arguments, packed
from hlo_dialect.interpreters.budget import check_memory
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.interpreters.reference.live_arrays import with_bindings
from hlo_dialect.interpreters.reference.semantics import RunState, call, set_state, state_of
from hlo_dialect.ops.base import defining_op, instructions
from hlo_dialect.ops.control_flow import CONTROL_FLOW, LoopOp
from hlo_dialect.ops.elementwise import ElementwiseOp
from hlo_dialect.rounding import ceil_div
from hlo_dialect.values.element_types import Array, element_type_of_dtype
from hlo_dialect.values.shapes import Path, shape_of

Position: TypeAlias = tuple[int, ...]

# A loop is walked backwards from this many saved states, and so is each stretch between them.
_CHECKPOINTS = 64
# With other numbers in the place of NaNs, these may fail for reasons of their own.
_SENSITIVE = (ops.CustomCallOp, ops.CholeskyOp, ops.TriangularSolveOp)


class Element(NamedTuple):
    """One number in a value: `path` leads through tuples, and `position` into the array."""

    path: Path
    position: Position


class Origin(NamedTuple):
    """`value` is an instruction's result, or a parameter of the entry."""

    value: SSAValue
    element: Element
    operands: Sequence[Any] = ()
    # The instructions that it runs in, innermost first, each with the trip if it is a loop.
    inside: tuple[tuple[ops.HloOp, int | None], ...] = ()


class Trace(NamedTuple):
    result: Element
    origin: Origin
    # The last value on the way back that says where in the user's program it is.
    located: SSAValue | None


# A walk ends where the NaN is made, or at the number of the input that holds it.
_End: TypeAlias = Origin | tuple[int, Element]


def nan_mask(array: Array) -> Array:
    if not element_type_of_dtype(array.dtype).is_inexact:
        return np.zeros(array.shape, bool)
    return np.asarray(array != array)


def _arrays(value: Any, path: Path = ()) -> Iterator[tuple[Path, Array]]:
    if not isinstance(value, tuple):
        yield path, value
        return
    for position, element in enumerate(value):
        yield from _arrays(element, (*path, position))


def first_nan(value: Any) -> Element | None:
    for path, array in _arrays(value):
        if (mask := nan_mask(array)).any():
            return Element(path, _unravel(int(mask.argmax()), mask))
    return None


def _unravel(flat: int, array: Array) -> Position:
    return tuple(map(int, np.unravel_index(flat, array.shape)))


def _is_nan(value: Any, element: Element) -> bool:
    number = reduce(getitem, element.path, value)[element.position]
    return bool(number != number)


def trace_nan(
    module: ModuleOp,
    arguments: Sequence[Any],
    max_steps: int | None = None,
    max_memory: int | None = None,
) -> Trace | None:
    """Where the first NaN in the results comes from; None if the reference engine gives none."""
    block, tracer = entry(module), _Tracer(module, max_steps, max_memory)
    run = tracer.run(block, with_bindings(block, checked_arguments(block, arguments)))
    returned = terminator(block).operands
    if (found := first_nan(tuple(run.values[each] for each in returned))) is None:
        return None
    element = found._replace(path=found.path[1:])
    end = tracer.walk(run, returned[found.path[0]], element)
    origin = end if isinstance(end, Origin) else Origin(block.args[end[0]], end[1])
    return Trace(element if len(returned) == 1 else found, origin, tracer.located)


class _Run(NamedTuple):
    values: dict[SSAValue, Any]
    # The random numbers that were to come when each op that calls something began.
    states: dict[ops.HloOp, RunState]


class _Tracer:
    def __init__(self, module: ModuleOp, max_steps: int | None, max_memory: int | None) -> None:
        self.max_memory = max_memory
        self.interpreter = ReferenceInterpreter(module, max_steps=max_steps)
        self.located: SSAValue | None = None

    def save(self) -> RunState:
        return deepcopy(state_of(self.interpreter))

    def restore(self, state: RunState) -> None:
        set_state(self.interpreter, deepcopy(state))

    def run(self, block: Block, arguments: Sequence[Any]) -> _Run:
        run = _Run(dict(zip(block.args, arguments, strict=True)), {})
        for op in block.ops:
            if not isinstance(op, ops.HloOp) and op is not block.last_op:
                raise HloError(f"a NaN cannot be traced past {op.name}, which is not HLO", op=op)
        kept = 0
        for op in instructions(block):
            if not isinstance(op, ops.TupleOp | ops.GetTupleElementOp):
                check_memory(kept := kept + max(op.shape.nbytes, 0), op, self.max_memory)
            if _calls(op):
                run.states[op] = self.save()
            run.values[op.result] = self.apply(op, [run.values[each] for each in op.args])
        return run

    def apply(self, op: ops.HloOp, operands: Sequence[Any]) -> Any:
        return self.interpreter.run_op(op, tuple(operands))[0]

    def walk(self, run: _Run, value: SSAValue, element: Element) -> _End:
        while op := defining_op(value):
            if source_location(value):
                self.located = value
            operands = [run.values[each] for each in op.args]
            if op in run.states:
                self.restore(run.states[op])
            end = self.step_back(op, operands, element) or Origin(value, element, operands)
            if isinstance(end, Origin):
                return end
            value, element = op.args[end[0]], end[1]
        assert isinstance(value, BlockArgument)
        return value.index, element

    def step_back(self, op: ops.HloOp, operands: list[Any], element: Element) -> _End | None:
        """None if the op makes the NaN itself."""
        path, index = element
        if isinstance(op, ops.TupleOp):
            return path[0], Element(path[1:], index)
        if isinstance(op, ops.GetTupleElementOp):
            return 0, Element((op.index, *path), index)
        if isinstance(op, ops.SelectOp) and not path:
            return 1 if operands[0][index[: operands[0].ndim]] else 2, element
        if isinstance(op, ElementwiseOp) and all(x.ndim == len(index) for x in operands):
            return next(((i, element) for i, x in enumerate(operands) if _is_nan(x, element)), None)
        if isinstance(op, ops.CallOp | ops.FusionOp):
            return self.through(op, op.called_blocks()[0], operands, element)
        if isinstance(op, ops.AsyncStartOp) and path[0] == 1:
            return self.through(op, op.called_blocks()[0], operands, Element(path[1:], index))
        if isinstance(op, ops.ConditionalOp):
            chosen = op.chosen_branch(operands[0])
            end = self.through(op, op.regions[chosen].block, [operands[1 + chosen]], element)
            return end if isinstance(end, Origin) else (1 + chosen, end[1])
        if isinstance(op, LoopOp):
            return self.through_loop(op, operands[0], element)
        return self.by_trial(op, operands, element)

    def through(
        self,
        op: ops.HloOp,
        block: Block,
        arguments: Sequence[Any],
        element: Element,
        trip: int | None = None,
    ) -> _End:
        end = self.walk(self.run(block, arguments), root(block), element)
        return end._replace(inside=(*end.inside, (op, trip))) if isinstance(end, Origin) else end

    def through_loop(self, op: LoopOp, initial: Any, element: Element) -> _End:
        condition = op.condition_block()

        def advance(state: Any) -> Any:
            return call(self.interpreter, op.body_block, state)

        def goes_on(state: Any) -> bool:
            return bool(call(self.interpreter, condition, state))

        def backwards(state: Any, saved: RunState, trips: range) -> Iterator[tuple[int, Any]]:
            """Each trip, last first, with the state at its start."""
            self.restore(saved)
            if len(trips) == 1 and goes_on(state):
                yield trips[0], state
                return
            stride, checkpoints = ceil_div(len(trips), _CHECKPOINTS), []
            for offset in range(len(trips)):
                if offset % stride == 0:
                    checkpoints.append((state, self.save(), trips[offset : offset + stride]))
                # The condition too may draw random numbers.
                goes_on(state)
                state = advance(state)
            while checkpoints:
                yield from backwards(*checkpoints.pop())

        start, state, count = self.save(), initial, 0
        while goes_on(state):
            state, count = advance(state), count + 1
        for trip, state in backwards(initial, start, range(count)):
            end = self.through(op, op.body_block, [state], element, trip)
            if isinstance(end, Origin):
                return end
            element = end[1]
        return 0, element

    def by_trial(self, op: ops.HloOp, operands: list[Any], element: Element) -> _End | None:
        """For any op: replace the NaNs in its operands by ones, and see which must stay."""
        arrays = list(_arrays(tuple(operands)))
        places = [np.flatnonzero(nan_mask(array)) for _, array in arrays]
        starts = np.cumsum([0, *map(len, places)]).tolist()

        def survives(kept: int) -> bool:
            mended = (
                _with_ones(array, positions[max(kept - start, 0) :])
                for (_, array), positions, start in zip(arrays, places, starts, strict=False)
            )
            trial = [packed(shape_of(operand), mended) for operand in op.args]
            return _is_nan(self.apply(op, trial), element)

        if not starts[-1]:
            return None
        needed = bisect_left(range(starts[-1]), True, key=survives)
        if not needed and not isinstance(op, _SENSITIVE):
            return None
        which = bisect_left(starts, needed := max(needed, 1)) - 1
        path, array = arrays[which]
        index = _unravel(places[which][needed - 1 - starts[which]], array)
        return path[0], Element(path[1:], index)


def _calls(op: ops.HloOp) -> bool:
    return isinstance(op, (*CONTROL_FLOW, ops.AsyncStartOp))


def _with_ones(array: Array, positions: Array) -> Array:
    if not len(positions):
        return array
    mended = np.array(array, order="C")
    mended.reshape(-1)[positions] = 1
    return mended
