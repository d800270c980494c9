"""The function that runs a program's steps, in LLVM IR.

`run` can return to Python at any step and be resumed there. It does so for an op that the
interpreter must run, and now and then in long work, which is what lets Ctrl-C through.

In loops, cheap kernels are inlined, and the small arrays between them are local variables,
which LLVM keeps in registers. Those go to their place in memory only for whoever else needs them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from hlo_dialect.interpreters.native.buffers import Buffer, Home
from hlo_dialect.interpreters.native.llvm.assembler import Carried, Function, Value
from hlo_dialect.interpreters.native.plan.arena import DATA_FIELD
from hlo_dialect.interpreters.native.plan.buffer_sharing import Slot
from hlo_dialect.interpreters.native.steps import (
    Call,
    Copy,
    Interpret,
    Jump,
    Label,
    Program,
    Step,
    buffer_parameter,
)

# The work between two returns to Python: about a twentieth of a second.
FUEL = 100_000_000
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'
# In a loop, a kernel that costs less than this is inlined, since a call would be much of its cost.
_TRIFLING_COST = 500
# Its results stay in registers if they have no more bytes than this.
_LARGEST_LOCAL = 32
_CALL_COST, _BYTES_PER_CYCLE = 10, 16


class Context(IntEnum):
    """The 64-bit fields that precede the addresses in a run's table."""

    FUEL = 0
    TRIPS = 1
    MOST_TRIPS = 2
    PARALLEL_FOR = 3
    IS_ABANDONED = 4


_COUNTERS = (Context.FUEL, Context.TRIPS, Context.MOST_TRIPS)


class Driver(NamedTuple):
    # It defines `run`, and begins with its `needs`.
    text: str
    needs: set[str]
    # The buffer whose address each entry of the table must hold, after the context.
    table: list[Buffer]
    # `run` gives 0 at the end, or n after `pauses[n - 1]`; it resumes there when it is given n.
    pauses: list[Step]
    has_loops: bool


class Kernels:
    """Names the functions that the driver calls. Equal ones get one name."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self._by_function: dict[Function, str] = {}

    def define(self, step: Call, text: str) -> None:
        """Take the LLVM IR of a kernel that is new."""
        raise NotImplementedError

    def add(self, step: Call) -> None:
        if _is_inlined(step) or step.function in self._by_function:
            return
        prologue = []
        for number in range(len(step.buffers)):
            buffer = buffer_parameter(step.function, number).name
            prologue.append(f"  {buffer}.place = getelementptr ptr, ptr %buffers, i64 {number}")
            prologue.append(f"  {buffer} = load ptr, ptr {buffer}.place")
        if (body := step.function.text(prologue)) not in self.names:
            name = self.names[body] = step.library_name or f"kernel{len(self.names)}"
            self.define(step, _defined(f"void @{name}(ptr %buffers, i64 %task)", body, is_hot=True))
        self._by_function[step.function] = self.names[body]

    def name_of(self, step: Call) -> str:
        self.add(step)
        return self._by_function[step.function]


def write_driver(
    program: Program, slots: Mapping[Buffer, Slot], kernels: Kernels, *, pause_always: bool = False
) -> Driver:
    return _Writer(slots, pause_always, kernels).write(program)


def _defined(signature: str, body: str, *, is_hot: bool) -> str:
    """Code that holds a vector must be hot: LLVM's quick way through aborts on some of those."""
    return f"define {signature} {_ATTRIBUTES}{' noinline optnone' * (not is_hot)} {body}"


def _is_inlined(step: Step) -> bool:
    return (
        isinstance(step, Call)
        and step.depth > 0
        and step.cost < _TRIFLING_COST
        and step.tasks == 1
        and not step.function.stack_bytes
    )


class _Writer:
    def __init__(self, slots: Mapping[Buffer, Slot], pause_always: bool, kernels: Kernels) -> None:
        self.slots, self.pause_always, self.kernels = slots, pause_always, kernels
        self.function = Function()
        self.needs: set[str] = set()
        self.table: list[Buffer] = []
        self.pauses: list[Step] = []
        self.labels: dict[Step, str] = {}
        self.locals: dict[Slot, Value] = {}
        self.later_locals: list[Slot] = []
        self.begun_locals: list[Slot] = []
        self.counters = {each: self.function.allocate("i64", 1) for each in _COUNTERS}
        # The cost of the steps so far, and what that was at each label and at the last pause.
        self.cost = self.cost_at_pause = 0.0
        self.cost_before: dict[Step, float] = {}

    def write(self, program: Program) -> Driver:
        function, steps = self.function, program.steps
        self.labels = {step: function.label("step") for step in steps if isinstance(step, Label)}
        for slot in dict.fromkeys(
            self.slots[buffer] for step in steps if _is_inlined(step) for buffer in step.writes
        ):
            if slot.buffer.home is Home.ARENA and slot.buffer.nbytes <= _LARGEST_LOCAL:
                self.locals[slot] = function.allocate("i8", slot.buffer.nbytes)
        self.later_locals = sorted(self.locals, key=lambda slot: -slot.first)
        for each, variable in self.counters.items():
            variable.store(self.field(each).load("i64"))
        function.jump("dispatch")
        function.begin("steps")
        for step in steps:
            self.step(step)
        function.do("ret i32 0")
        function.begin("start")
        self.counters[Context.FUEL].store(function.constant("i64", FUEL))
        self.counters[Context.TRIPS].store(function.constant("i64", 0))
        self.fill_in_arrays(list(dict.fromkeys([*program.arguments, *program.results])))
        function.jump("steps")
        function.begin("dispatch")
        cases = " ".join(f"i32 {n}, label %resume{n}" for n in range(1, len(self.pauses) + 1))
        function.do(f"switch i32 %resume, label %start [{cases}]")
        has_loops = any(step.depth for step in steps)
        run = _defined("i32 @run(ptr %table, i32 %resume)", function.text(), is_hot=has_loops)
        text = "\n".join([*sorted(self.needs), run])
        return Driver(text, self.needs, self.table, self.pauses, has_loops)

    def fill_in_arrays(self, passed: Sequence[Buffer]) -> None:
        """After the table's entries stand the NumPy arrays of this call. Enter their data."""
        function, after = self.function, len(Context) + len(self.table)
        fields = {buffer: after + number for number, buffer in enumerate(passed)}
        moves = [
            f"i32 {len(Context) + entry}, i32 {fields[home]}"
            for entry, buffer in enumerate(self.table)
            if (home := self.slots[buffer].buffer) in fields
        ]
        if not moves:
            return
        self.needs.add(f"@moves = private constant [{2 * len(moves)} x i32] [{', '.join(moves)}]")

        def move(position: Value, _: Carried) -> None:
            pair = function.parameter("ptr", "@moves").offset("i32", position)
            entry, array = (self.field(pair.offset("i32", n).load("i32")) for n in range(2))
            entry.store(array.load("ptr").offset("i8", DATA_FIELD).load("ptr"))

        function.loop(0, 2 * len(moves), 2, move)

    def field(self, position: Value | int) -> Value:
        return self.function.parameter("ptr", "%table").offset("i64", position)

    def entries(self, buffers: Iterable[Buffer]) -> Value:
        """A place in the table that lists their addresses."""
        first = self.field(len(Context) + len(self.table))
        self.table += buffers
        return first

    def address(self, buffer: Buffer) -> Value:
        """Where its contents are for code in `run` itself."""
        return self.locals.get(self.slots[buffer]) or self.entries([buffer]).load("ptr")

    def transfer(self, slots: Iterable[Slot], *, to_memory: bool) -> None:
        for slot in dict.fromkeys(slots):
            if local := self.locals.get(slot):
                memory = self.entries([slot.buffer]).load("ptr")
                target, source = (memory, local) if to_memory else (local, memory)
                target.copy_from(source, slot.buffer.nbytes)

    def step(self, step: Step) -> None:
        function = self.function
        if isinstance(step, Label):
            function.jump(self.labels[step])
            function.begin(self.labels[step])
            self.cost_before[step] = self.cost
        elif isinstance(step, Jump):
            self.jump(step)
            function.begin(function.label("unreached"))
        elif isinstance(step, Copy):
            target, source = map(self.address, step.buffers)
            target.copy_from(source, step.writes[0].nbytes)
            self.cost += step.writes[0].nbytes / _BYTES_PER_CYCLE
        elif isinstance(step, Call):
            self.call(step)
        is_work = isinstance(step, Call | Copy)
        if (
            isinstance(step, Interpret)
            or self.cost - self.cost_at_pause > FUEL
            or (is_work and self.pause_always)
        ):
            self.pause(step)
            self.cost_at_pause = self.cost

    def locals_in_use(self, position: int) -> list[Slot]:
        """It must be asked in the order of the steps."""
        while self.later_locals and self.later_locals[-1].first <= position:
            self.begun_locals.append(self.later_locals.pop())
        self.begun_locals = [slot for slot in self.begun_locals if position <= slot.last]
        return self.begun_locals

    def pause(self, step: Step) -> None:
        self.pauses.append(step)
        live = self.locals_in_use(step.position)
        self.transfer(live, to_memory=True)
        self.field(Context.TRIPS).store(self.counters[Context.TRIPS].load("i64"))
        self.function.do(f"ret i32 {len(self.pauses)}")
        self.function.begin(f"resume{len(self.pauses)}")
        self.transfer(live, to_memory=False)

    def call(self, step: Call) -> None:
        function = self.function
        self.cost += step.cost + _CALL_COST
        if _is_inlined(step):
            self.needs |= step.function.needs
            arguments = {
                buffer_parameter(function, number).name: self.address(buffer)
                for number, buffer in enumerate(step.buffers)
            }
            function.inline(step.function, arguments | {"%task": function.constant("i64", 0)})
            return
        self.transfer((self.slots[buffer] for buffer in step.reads), to_memory=True)
        kernel, buffers = f"@{self.kernels.name_of(step)}", self.entries(step.buffers)
        if step.tasks == 1 or not step.is_parallel:
            function.loop(
                0,
                step.tasks,
                1,
                lambda task, _: function.do(f"call void {kernel}({buffers}, {task})"),
            )
        else:
            parallel_for = self.field(Context.PARALLEL_FOR).load("ptr")
            function.do(f"call void {parallel_for.name}(ptr {kernel}, {buffers}, i64 {step.tasks})")
        self.transfer((self.slots[buffer] for buffer in step.writes), to_memory=False)

    def jump(self, step: Jump) -> None:
        function, labels = self.function, [self.labels[label] for label in step.targets]
        if step.ends_trip:
            counters, trip_cost = self.counters, self.cost - self.cost_before[step.targets[0]]
            fuel = counters[Context.FUEL].load("i64") - int(min(trip_cost, FUEL) + 1)
            trips = counters[Context.TRIPS].load("i64") + 1
            counters[Context.FUEL].store(fuel)
            counters[Context.TRIPS].store(trips)
            is_over = trips.compare("sgt", counters[Context.MOST_TRIPS].load("i64"))
            due = function.label("due")
            function.branch(fuel.compare("slt", 0) | is_over, due, labels[0], rarely=True)
            function.begin(due)
            self.pause(step)
        if not step.reads:
            function.jump(labels[0])
        elif step.reads[0].nbytes == 1:
            function.branch(self.address(step.reads[0]).load("i8").compare("ne", 0), *labels)
        else:
            cases = " ".join(f"i32 {n}, label %{label}" for n, label in enumerate(labels[:-1]))
            selector = self.address(step.reads[0]).load("i32")
            function.do(f"switch {selector}, label %{labels[-1]} [{cases}]")
