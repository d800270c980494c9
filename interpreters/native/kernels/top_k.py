"""The kernel for top-k: each row's best so far are kept in order, and few elements disturb them."""

from __future__ import annotations

from hlo_dialect import ops
from hlo_dialect.interpreters.native.kernels.kernel import Kernel
from hlo_dialect.interpreters.native.llvm.arithmetic import total_order_key
from hlo_dialect.interpreters.native.llvm.assembler import Carried, Function, Value
from hlo_dialect.interpreters.native.nests.schedule import SMALLEST_TASK
from hlo_dialect.interpreters.native.steps import Call, buffer_parameter
from hlo_dialect.rounding import ceil_div
from hlo_dialect.values.element_types import ElementType

# In a row that ascends, each element moves all k. Beyond this a sort is the safer bet.
_LARGEST_K = 64
_COST_PER_ELEMENT, _COST_PER_RANK = 3, 20


def has_top_k_kernel(op: ops.TopKOp) -> bool:
    element = op.operand_shapes[0].element
    is_plain = element.bits >= (16 if element.is_float else 8) and not element.is_complex
    return is_plain and op.k <= _LARGEST_K and op.shape.elements[0].element is element


def plan_top_k(kernel: Kernel) -> list[Call] | None:
    op, outputs = kernel.op, kernel.outputs
    if not isinstance(op, ops.TopKOp) or not has_top_k_kernel(op):
        return None
    (operand,) = kernel.operands
    shape, k = op.operand_shapes[0], op.k
    length, bits = shape.dims[-1], f"i{shape.element.bits}"
    rows, row_cost = shape.size // length, _COST_PER_ELEMENT * length + _COST_PER_RANK * k
    task_rows = ceil_div(SMALLEST_TASK, row_cost)
    function = Function()
    values, indices, source = (buffer_parameter(function, n) for n in range(3))
    # The first is a sentinel that nothing beats.
    keys = function.allocate(bits, k + 1)
    keys.store(function.constant(bits, 2 ** (shape.element.bits - 1) - 1))

    def select(row: Value, _: Carried) -> None:
        elements, places = source.offset(bits, row * length), indices.offset("i32", row * k)

        def is_beaten(rank: Value | int, key: Value) -> Value:
            return keys.offset(bits, rank).load(bits).compare("slt", key)

        def insert(position: Value, key: Value) -> None:
            def move_down(carried: Carried) -> tuple[Carried, Value]:
                (rank,) = carried
                keys.offset(bits, rank + 1).store(keys.offset(bits, rank).load(bits))
                places.offset("i32", rank).store(places.offset("i32", rank - 1).load("i32"))
                return [rank - 1], is_beaten(rank - 1, key)

            last = position.intrinsic("umin", k - 1)
            (rank,) = function.when(
                is_beaten(last, key), lambda: function.repeat([last], move_down), lambda: [last]
            )
            keys.offset(bits, rank + 1).store(key)
            places.offset("i32", rank).store(position.cast("trunc", "i32"))

        def consider(position: Value, _: Carried) -> None:
            key = _ordered(elements.offset(bits, position).load(bits), shape.element)
            key = key if op.largest else ~key
            is_among = position.compare("ult", k) | is_beaten(k, key)
            function.when(is_among, lambda: insert(position, key), rarely=True)

        def fetch(rank: Value, _: Carried) -> None:
            chosen = elements.offset(bits, places.offset("i32", rank).load("i32"))
            values.offset(bits, row * k + rank).store(chosen.load(bits))

        # Without it, the first comparisons would be with undefined values.
        keys.offset(bits, k).store(function.constant(bits, 0))
        function.loop(0, length, 1, consider)
        function.loop(0, k, 1, fetch)

    first = function.parameter("i64", "%task") * task_rows
    function.loop(first, (first + task_rows).intrinsic("umin", rows), 1, select)
    function.do("ret void")
    tasks = ceil_div(rows, task_rows)
    return [
        Call(
            [operand], outputs, function, [*outputs, operand], tasks, rows * row_cost, kind="top-k"
        )
    ]


def _ordered(bits: Value, element: ElementType) -> Value:
    """A signed integer that orders as the element does; for floats, by their total order."""
    if element.is_float:
        return total_order_key(bits)
    return bits if element.kind == "signed" else bits ^ -(2 ** (element.bits - 1))
