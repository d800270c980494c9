"""The native engine: the reference interpreter, with the entry function compiled."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from hlo_dialect.computations import entry, root
from hlo_dialect.errors import HloError
from hlo_dialect.interpreters.arguments import checked_arguments, leaves, packed, token
from hlo_dialect.interpreters.budget import Steps, check_memory
from hlo_dialect.interpreters.native.buffers import Buffer, Home
from hlo_dialect.interpreters.native.interruption import (
    ABANDONED_FLAG,
    LONG_KERNEL,
    run_interruptibly,
)
from hlo_dialect.interpreters.native.llvm.assembler import Function
from hlo_dialect.interpreters.native.llvm.target import MachineCode, Target, host_target
from hlo_dialect.interpreters.native.plan.arena import address_of, aligned_bytes, plan_arena
from hlo_dialect.interpreters.native.plan.buffer_sharing import share_buffers
from hlo_dialect.interpreters.native.plan.program import build_program
from hlo_dialect.interpreters.native.runtime import pool
from hlo_dialect.interpreters.native.runtime.driver import FUEL, Context, kernel_text, write_driver
from hlo_dialect.interpreters.native.steps import Call, Interpret, Step
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.ops.base import blame
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.shapes import Shape, shape_of

_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32)
_NO_LIMIT = (1 << 63) - 1


def to_llvm(module: ModuleOp, target: Target | None = None) -> str:
    """The LLVM IR for a fused module with static shapes."""
    program = build_program(entry(module), target or host_target())
    return write_driver(program, share_buffers(program)).text


_library: dict[tuple[Function, Target], MachineCode] = {}


def _library_address(target: Target, step: Call) -> int:
    """The routines that stand in for BLAS are few, and each is compiled once in a process."""
    if (key := (step.function, target)) not in _library:
        _library.setdefault(key, MachineCode(kernel_text("external", "routine", step), target))
    return _library[key].address("routine")


class _Workspace:
    """What one run needs. It is used again, because fresh pages cost more than kernels."""

    def __init__(self, nbytes: int, entries: int) -> None:
        self.arena, self.arena_address = aligned_bytes(nbytes)
        self.table = np.zeros(len(Context) + entries, np.int64)
        self.addresses = self.table[len(Context) :]
        self.table_address = address_of(self.table)
        self.interpreter: ReferenceInterpreter | None = None


class Executable:
    """A fused module with static shapes, as machine code. Several threads may call it at once."""

    def __init__(
        self,
        module: ModuleOp,
        *,
        max_steps: int | None = None,
        max_memory: int | None = None,
        profile: bool = False,
        target: Target | None = None,
    ) -> None:
        self._module, self._entry, self._max_steps = module, entry(module), max_steps
        self._result_shape = shape_of(root(self._entry))
        self._result_leaves = self._result_shape.leaves()
        target = target or host_target()
        program = build_program(self._entry, target)
        slots = share_buffers(program)
        distinct = list(dict.fromkeys(slots.values()))
        arena = plan_arena(slot for slot in distinct if slot.buffer.home is Home.ARENA)
        self.arena_bytes = arena.nbytes
        owned = [slot.buffer for slot in distinct if not slot.buffer.is_read_only]
        largest = max(owned, key=lambda buffer: buffer.nbytes, default=Buffer(0))
        check_memory(arena.nbytes + self._result_shape.nbytes, largest.op, max_memory)
        # Every buffer lies in one base: the arena, an argument, a result or a constant.
        constants = [slot.buffer for slot in distinct if slot.buffer.data is not None]
        self._constants = [_contiguous(np.asarray(buffer.data)) for buffer in constants]
        self._constant_addresses = list(map(address_of, self._constants))
        bases = {
            buffer: n
            for n, buffer in enumerate(
                [*program.arguments, *program.results, *constants, ABANDONED_FLAG], 1
            )
        }
        self._places = {
            buffer: (bases.get(slot.buffer, 0), arena.offsets.get(slot, 0))
            for buffer, slot in slots.items()
        }
        link = partial(_library_address, target)
        driver = write_driver(program, slots, pause_always=profile, link=link)
        self._bases, self._offsets = (
            np.array([self._places[b] for b in driver.table], np.int64).reshape(-1, 2).T.copy()
        )
        self._pauses = driver.pauses
        self._uses_pool = any(
            isinstance(s, Call) and s.is_parallel and s.tasks > 1 for s in program.steps
        )
        self._code = MachineCode(driver.text, target, promoted="run" if driver.has_loops else None)
        self._machine_code = _RUN(self._code.address("run"))
        self._is_long = any(isinstance(s, Call) and s.cost >= LONG_KERNEL for s in program.steps)
        self._idle: list[_Workspace] = []
        # With `profile`, the seconds spent in each instruction.
        self.seconds: defaultdict[Operation | None, float] | None = (
            defaultdict(float) if profile else None
        )

    def __call__(self, *arguments: Any) -> Any:
        inputs = [_contiguous(leaf) for leaf in leaves(checked_arguments(self._entry, arguments))]
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.arena_bytes, len(self._bases))
        outputs = [aligned_bytes(leaf.nbytes) for leaf in self._result_leaves]
        bases = [
            workspace.arena_address,
            *map(address_of, inputs),
            *(at for _, at in outputs),
            *self._constant_addresses,
            workspace.table_address + Context.IS_ABANDONED * workspace.table.itemsize,
        ]
        np.add(np.array(bases).take(self._bases), self._offsets, out=workspace.addresses)
        limit = _NO_LIMIT if self._max_steps is None else self._max_steps
        workspace.table[: Context.IS_ABANDONED] = (
            FUEL,
            0,
            limit,
            pool.parallel_for() if self._uses_pool else 0,
        )
        memories = [memory for memory, _ in outputs]
        started = time.perf_counter()
        if pause := self._run(workspace, 0):
            self._resume(
                pause, workspace, [workspace.arena, *inputs, *memories, *self._constants], started
            )
        self._idle.append(workspace)
        return packed(self._result_shape, map(_typed, memories, self._result_leaves))

    def _run(self, workspace: _Workspace, pause: int) -> int:
        """Go on from a pause, or from the start, and give the next."""
        if not self._is_long:
            return int(self._machine_code(workspace.table_address, pause))

        def abandon() -> None:
            workspace.table[Context.IS_ABANDONED] = 1

        return run_interruptibly(
            partial(self._machine_code, workspace.table_address, pause), abandon
        )

    def _resume(
        self, pause: int, workspace: _Workspace, bases: Sequence[Array], started: float
    ) -> None:
        steps = Steps(self._max_steps)
        if workspace.interpreter is not None:
            workspace.interpreter.restart(steps)
        while pause:
            step = self._pauses[pause - 1]
            steps.taken = int(workspace.table[Context.TRIPS])
            self._attend(step, steps, workspace, bases)
            workspace.table[: Context.MOST_TRIPS] = FUEL, steps.taken
            if self.seconds is not None:
                self.seconds[step.op] += time.perf_counter() - started
                started = time.perf_counter()
            pause = self._run(workspace, pause)

    def _attend(
        self, step: Step, steps: Steps, workspace: _Workspace, bases: Sequence[Array]
    ) -> None:
        def view(buffer: Buffer, shape: Shape) -> Array:
            base, offset = self._places[buffer]
            return _typed(
                bases[base].reshape(-1).view(np.uint8)[offset : offset + buffer.nbytes], shape
            )

        if not isinstance(step, Interpret):
            try:
                return steps.take(0)
            except HloError as error:
                raise blame(step.op, error) if step.op else error from None
        op = step.op
        assert op is not None
        if workspace.interpreter is None:
            workspace.interpreter = ReferenceInterpreter(self._module)
            workspace.interpreter.restart(steps)
        shapes = Shape.tuple_of(op.operand_shapes)
        (result,) = workspace.interpreter.run_op(
            op, packed(shapes, map(view, step.reads, shapes.leaves()))
        )
        for buffer, shape, array in zip(
            step.writes, op.shape.leaves(), leaves(result), strict=True
        ):
            view(buffer, shape)[...] = array
        return None


def _contiguous(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _typed(memory: Array, shape: Shape) -> Array:
    return np.ndarray(shape.dims, shape.element.dtype, memory) if shape.is_array else token()
