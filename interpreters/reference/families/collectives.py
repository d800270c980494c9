"""Collectives on the one device that there is, and the ops that need more than that."""

from __future__ import annotations

from typing import Any, NoReturn

from xdsl.interpreter import Interpreter

from hlo_dialect import ops
from hlo_dialect.errors import HloError, require
from hlo_dialect.interpreters.reference.families.control_flow import zeros
from hlo_dialect.interpreters.reference.semantics import semantics
from hlo_dialect.ops.base import tuple_or_single
from hlo_dialect.ops.collectives import GroupedOp, PermuteOp, RootedOp
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.literals import Value
from hlo_dialect.values.shapes import Shape

_ONE_DEVICE = "it exchanges data between devices, and this engine has one; try --engine=xla"


@semantics(ops.ReplicaIdOp, ops.PartitionIdOp)
def device_number(_: Interpreter, op: ops.HloOp) -> int:
    return 0


def _within_one_device(op: GroupedOp, result: Shape, operands: tuple[Value, ...]) -> Value:
    """With no groups listed, a collective spans all devices, and here that is one."""
    require(op.replica_groups.sizes <= {1}, _ONE_DEVICE)
    if len(operands) == 1 and result.matches(op.operand_shapes[0], mixed_precision=True):
        return operands[0]
    require(result.matches(Shape.tuple_of(op.operand_shapes), mixed_precision=True), _ONE_DEVICE)
    return operands


@semantics(
    ops.AllReduceOp,
    ops.AllReduceStartOp,
    ops.ReduceScatterOp,
    ops.AllGatherOp,
    ops.AllToAllOp,
)
def collective(_: Interpreter, op: GroupedOp, *operands: Value) -> Value:
    return _within_one_device(op, op.shape, operands)


@semantics(ops.CollectiveBroadcastOp, ops.CollectiveReduceOp)
def rooted_collective(_: Interpreter, op: RootedOp, *operands: Value) -> Value:
    require(op.replica_groups.sizes <= {1}, _ONE_DEVICE)
    data = operands[:-1] if op.has_dynamic_root else operands
    return data[0] if len(data) == 1 else data


@semantics(ops.AllGatherStartOp)
def all_gather_start(_: Interpreter, op: GroupedOp, *operands: Value) -> Value:
    return (_within_one_device(op, op.shape.elements[1], operands),) * 2


@semantics(ops.RaggedAllToAllOp)
def ragged_all_to_all(
    _: Interpreter, op: GroupedOp, x: Array, output: Array, *numbers: Array
) -> Array:
    require(op.replica_groups.sizes <= {1}, _ONE_DEVICE)
    result = output.copy()
    for source, size, target in zip(
        *(each.reshape(-1).tolist() for each in numbers[:3]), strict=True
    ):
        inside = (
            min(source, size, target) >= 0
            and source + size <= len(x)
            and target + size <= len(result)
        )
        require(inside, "{} rows from {} to {} lie outside the arrays", size, source, target)
        result[target : target + size] = x[source : source + size]
    return result


@semantics(ops.CollectivePermuteOp)
def collective_permute(_: Interpreter, op: PermuteOp, *operands: Value) -> Any:
    require(all(source == target for source, target in op.source_target_pairs), _ONE_DEVICE)
    require(op.slice_sizes is None, "the in-place form is not supported")
    if (0, 0) not in op.source_target_pairs:
        return zeros(tuple_or_single(op.operand_shapes))
    return operands[0] if len(operands) == 1 else operands


@semantics(ops.CollectivePermuteStartOp)
def collective_permute_start(interpreter: Interpreter, op: PermuteOp, *operands: Value) -> Any:
    received = collective_permute(interpreter, op, *operands)
    return (
        operands[0] if len(operands) == 1 else operands,
        received,
        *map(zeros, op.shape.elements[2:]),
    )


@semantics(ops.InfeedOp, ops.OutfeedOp)
def feed(_: Interpreter, op: ops.HloOp, *operands: Value) -> NoReturn:
    raise HloError("it needs a host program to feed it, and this run has none")


@semantics(ops.SendOp, ops.SendDoneOp, ops.RecvOp, ops.RecvDoneOp)
def channel(_: Interpreter, op: ops.SendOp, *operands: Value) -> NoReturn:
    other = "the host" if op.is_host_transfer else "another device"
    raise HloError(f"it talks to a program on {other}, and this run has none")


@semantics(ops.UnknownOp)
def unknown(_: Interpreter, op: ops.UnknownOp, *operands: Value) -> NoReturn:
    raise HloError("this opcode is unknown, so it cannot be run")
