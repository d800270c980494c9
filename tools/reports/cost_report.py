"""`hlo-opt --stage=cost`, as a table or as JSON."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from hlo_dialect import ops
from hlo_dialect.analysis.source_locations import source_location
from hlo_dialect.computations import computation_name, root
from hlo_dialect.errors import clipped, printable
from hlo_dialect.interpreters.budget import spell_bytes
from hlo_dialect.ops.base import instructions
from hlo_dialect.passes.analysis.costs import Cost, Item, ModuleCost

_ROWS = 10
Row = dict[str, Any]


def write_json(module: ModuleOp, options: Namespace) -> str:
    return json.dumps(cost_report(module), indent=1) + "\n"


def write_table(module: ModuleOp, options: Namespace) -> str:
    return "".join(f"{line}\n" for line in _lines(cost_report(module)))


def cost_report(module: ModuleOp) -> Row:
    costs = ModuleCost(module)
    items = sorted(costs.items, key=lambda item: item.cost, reverse=True)
    return {
        **asdict(costs.total),
        "is_lower_bound": any(item.is_lower_bound for item in items),
        "peak_memory": costs.parameter_bytes + costs.peak.nbytes,
        "parameter_bytes": costs.parameter_bytes,
        "peak_at": _identity(costs.peak.op),
        "loops": [{**(_identity(op) or {}), "trips": trips} for op, trips in costs.trips.items()],
        "uncounted": [_identity(op) for op in costs.uncounted],
        "instructions": [
            {**(_identity(item.op) or {}), "runs": item.runs, **_summed([item])} for item in items
        ],
        "source_lines": _by_source(items),
    }


def _identity(op: Operation | None) -> Row | None:
    if not isinstance(op, ops.HloOp) or op.parent is None:
        return None
    return {
        "name": op.instruction_name,
        "opcode": op.opcode,
        "shape": str(op.shape),
        "computation": computation_name(op.parent),
        "source": _source(op),
    }


def _source(op: ops.HloOp) -> str | None:
    """A fusion that has no line of its own takes the last one inside it."""
    values: list[SSAValue] = [op.result]
    if isinstance(op, ops.FusionOp):
        values += [root(op.calls.block), *(x.result for x in instructions(op.calls.block)[::-1])]
    return next(map(str, filter(None, map(source_location, values))), None)


def _summed(items: Sequence[Item]) -> Row:
    total = sum((item.cost for item in items), Cost())
    return {**vars(total), "is_lower_bound": any(item.is_lower_bound for item in items)}


def _by_source(items: Sequence[Item]) -> list[Row]:
    groups = defaultdict(list)
    for item in items:
        if source := _source(item.op):
            groups[source].append(item)
    rows = [{"source": source, **_summed(group)} for source, group in groups.items()]
    return sorted(rows, key=lambda row: (row["flops"], row["bytes_moved"]), reverse=True)


def _lines(report: Row) -> Iterator[str]:
    more = " or more" * report["is_lower_bound"]
    yield f"FLOPs             {report['flops']:,}{more}"
    yield f"bytes moved       {spell_bytes(report['bytes_moved'])}{more}"
    yield f"collective bytes  {spell_bytes(report['collective_bytes'])}{more}"
    where = f", at {_named(report['peak_at'])}" if report["peak_at"] else ""
    parameters = f"{spell_bytes(report['parameter_bytes'])} of parameters"
    yield f"peak live memory  {spell_bytes(report['peak_memory'])}, with {parameters}{where}"
    for title, rows, key in (
        ("most FLOPs", report["instructions"], "flops"),
        ("most bytes moved", report["instructions"], "bytes_moved"),
        ("most collective bytes", report["instructions"], "collective_bytes"),
        ("source lines", report["source_lines"], "flops"),
    ):
        ranked = sorted(rows, key=lambda row: -row[key])
        if ranked and (ranked[0][key] or "name" not in ranked[0]):
            yield f"\n{'%':>5} {'FLOPs':>19} {'moved':>11} {'sent':>11} {'runs':>9}  {title}"
            yield from (
                _row(row, key, report[key])
                for row in ranked[:_ROWS]
                if row[key] or "name" not in row
            )
    unknown = [row for row in report["loops"] if row["trips"] is None]
    yield from _listed("trips unknown, counted as one (marked +)", unknown)
    yield from _listed("FLOPs unknown, counted as none", report["uncounted"])


def _row(row: Row, key: str, total: int) -> str:
    runs = f"{row['runs']:,}" if "runs" in row else ""
    moved, sent = spell_bytes(row["bytes_moved"]), spell_bytes(row["collective_bytes"])
    what = _named(row) if "name" in row else printable(row["source"])
    figures = f"{100 * row[key] / (total or 1):5.1f} {row['flops']:19,} {moved:>11} {sent:>11}"
    return f"{figures} {runs:>9}{'+' if row['is_lower_bound'] else ' '} {what}"


def _listed(title: str, rows: Sequence[Row]) -> Iterator[str]:
    if rows:
        yield f"\n{title}:"
    yield from (f"  {_named(row)}" for row in rows[:_ROWS])
    if rows[_ROWS:]:
        yield f"  and {len(rows) - _ROWS} more"


def _named(row: Row) -> str:
    name = f"%{row['name']} " if row["name"] else ""
    source = f"  {printable(row['source'])}" if row["source"] else ""
    return f"{name}{row['opcode']} {clipped(row['shape'], 40)}{source}"
