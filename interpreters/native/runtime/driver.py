"""The LLVM module of a program: its kernels, and the function that runs the steps.

`run` can return to Python at any step and be resumed there. It does so for an op that the
interpreter must run, and now and then in long work, which is what lets Ctrl-C through.

In loops, cheap kernels are inlined, and the small arrays between them are local variables,
which LLVM keeps in registers. Those go to their place in memory only for whoever else needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from hlo_dialect.interpreters.native.buffers import Buffer, Home
from hlo_dialect.interpreters.native.llvm.assembler import Function, Value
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
    text: str
    # The buffer whose address each entry of the table must hold, after the context.
    table: list[Buffer]
    # `run` gives 0 at the end, or n after `pauses[n - 1]`; it resumes there when it is given n.
    pauses: list[Step]
    has_loops: bool


def write_driver(
    program: Program,
    slots: Mapping[Buffer, Slot],
    *,
    pause_always: bool = False,
    link: Callable[[Call], int] | None = None,
) -> Driver:
    """`link` gives the address of a kernel that `is_library`. Without it, those are written too."""
    return _Writer(slots, pause_always, link).write(program)


def kernel_text(linkage: str, name: str, step: Call) -> str:
    prologue = []
    for number in range(len(step.buffers)):
        buffer = buffer_parameter(step.function, number).name
        prologue.append(f"  {buffer}.place = getelementptr ptr, ptr %buffers, i64 {number}")
        prologue.append(f"  {buffer} = load ptr, ptr {buffer}.place")
    signature = f"{linkage} void @{name}(ptr %buffers, i64 %task)"
    return _defined(signature, step.function.text(prologue), is_hot=True)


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
    def __init__(
        self, slots: Mapping[Buffer, Slot], pause_always: bool, link: Callable[[Call], int] | None
    ) -> None:
        self.slots, self.pause_always, self.link = slots, pause_always, link
        self.function = Function()
        self.kernels: dict[str, tuple[str, Call]] = {}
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
        function.begin("start")
        for step in steps:
            self.step(step)
        function.do("ret i32 0")
        function.begin("dispatch")
        cases = " ".join(f"i32 {n}, label %resume{n}" for n in range(1, len(self.pauses) + 1))
        function.do(f"switch i32 %resume, label %start [{cases}]")
        kernels = [kernel_text("internal", name, step) for name, step in self.kernels.values()]
        has_loops = any(step.depth for step in steps)
        run = _defined("i32 @run(ptr %table, i32 %resume)", function.text(), is_hot=has_loops)
        text = "\n".join([*sorted(self.needs), *kernels, run])
        return Driver(text, self.table, self.pauses, has_loops)

    def field(self, position: int) -> Value:
        return self.function.parameter("ptr", "%table").offset("i64", position)

    def entries(self, buffers: Iterable[Buffer]) -> Value:
        """A place in the table that lists their addresses."""
        first = self.field(len(Context) + len(self.table))
        self.table += buffers
        return first

    def address(self, buffer: Buffer) -> Value:
        """Where its contents are for code in `run` itself."""
        return self.locals.get(self.slots[buffer]) or self.entries([buffer]).load("ptr")

    def copy(self, target: Value, source: Value, nbytes: int) -> None:
        self.function.do(f"call void @llvm.memcpy({target}, {source}, i64 {nbytes}, i1 false)")

    def transfer(self, slots: Iterable[Slot], *, to_memory: bool) -> None:
        for slot in dict.fromkeys(slots):
            if local := self.locals.get(slot):
                memory = self.entries([slot.buffer]).load("ptr")
                target, source = (memory, local) if to_memory else (local, memory)
                self.copy(target, source, slot.buffer.nbytes)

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
            self.copy(target, source, step.writes[0].nbytes)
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
        self.needs |= step.function.needs
        self.cost += step.cost + _CALL_COST
        if _is_inlined(step):
            arguments = {
                buffer_parameter(function, number).name: self.address(buffer)
                for number, buffer in enumerate(step.buffers)
            }
            function.inline(step.function, arguments | {"%task": function.constant("i64", 0)})
            return
        self.transfer((self.slots[buffer] for buffer in step.reads), to_memory=True)
        kernel, buffers = self.kernel(step), self.entries(step.buffers)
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

    def kernel(self, step: Call) -> str:
        if step.is_library and self.link:
            return f"inttoptr (i64 {self.link(step)} to ptr)"
        name, _ = self.kernels.setdefault(
            step.function.text(), (f"kernel{len(self.kernels)}", step)
        )
        return f"@{name}"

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
