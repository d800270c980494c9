"""What a module calls its results, and which parameters they take the place of."""

from __future__ import annotations

from collections import defaultdict, deque

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.declared_aliases import aliased_parameters, donors
from hlo_dialect.computations import entry, get_attribute, name_of, terminator
from hlo_dialect.errors import clipped, printable
from hlo_dialect.ops.base import defining_op
from hlo_dialect.ops.control_flow import MARKERS
from hlo_dialect.values.shapes import Path, Shape, shape_of

_LONGEST_NAME = 120


def result_names(module: ModuleOp) -> list[str]:
    """One for each leaf, such as `result 2 (%sum.4)`.

    A result that takes the place of a donated argument has that one's name, which in JAX's dumps is
    its path in the user's tree: `result 2 (params['dense']['kernel'])`.
    """
    returned = terminator(entry(module)).operands
    if len(returned) == 1 and not shape_of(returned[0]).is_tuple:
        return ["result"]
    places = ((value, path) for value in returned for path, _ in shape_of(value).indexed_leaves())
    names = (
        _name(parameter) if parameter else _leaf_name(*place)
        for parameter, place in zip(_replaced_parameters(module), places, strict=True)
    )
    return [f"result {n} ({name})" if name else f"result {n}" for n, name in enumerate(names)]


def _replaced_parameters(module: ModuleOp) -> list[BlockArgument | None]:
    """For each leaf, the parameter that it aliases; or else the next donor of its shape.

    A sharded module lists donors, and leaves the pairing to XLA. We pair them as JAX would.
    """
    block = entry(module)
    aliases = aliased_parameters(module)
    whole = {path: n for path, (n, inner) in aliases.items() if n < len(block.args) and not inner}
    waiting: defaultdict[Shape, deque[BlockArgument]] = defaultdict(deque)
    free = {number for number, inner in donors(module) if not inner} - set(whole.values())
    for parameter in block.args:
        if parameter.index in free:
            waiting[shape_of(parameter)].append(parameter)
    found: list[BlockArgument | None] = []
    for value in terminator(block).operands:
        for path, leaf in shape_of(value).indexed_leaves():
            if path in whole:
                found.append(block.args[whole[path]])
            else:
                found.append(waiting[leaf].popleft() if waiting[leaf] else None)
    return found


def _leaf_name(value: SSAValue, path: Path) -> str:
    """That of the instruction that makes the leaf, seen through tuples and sharding markers."""
    while op := defining_op(value):
        if isinstance(op, ops.TupleOp):
            value, path = op.args[path[0]], path[1:]
        elif isinstance(op, ops.GetTupleElementOp) and isinstance(op.operand.owner, ops.TupleOp):
            value, path = op.operand, (op.index, *path)
        elif _is_marker(op):
            value = op.args[0]
        else:
            break
    return "" if path else _name(value)


def _is_marker(op: ops.HloOp) -> bool:
    is_marker = isinstance(op, ops.CustomCallOp) and op.custom_call_target in MARKERS
    return is_marker and op.operand_shapes == [op.shape]


def _name(value: SSAValue) -> str:
    metadata = get_attribute(value, "metadata") if isinstance(value, BlockArgument) else None
    if path := (metadata or {}).get("op_name"):
        return printable(clipped(path, _LONGEST_NAME))
    return f"%{name}" if (name := name_of(value)) else ""
