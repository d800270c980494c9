"""`hlo-opt --stage=collectives`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.analysis.devices import spread_of
from hlo_dialect.errors import printable
from hlo_dialect.interpreters.budget import spell_bytes
from hlo_dialect.passes.spmd.collectives import Collective, collectives_of
from hlo_dialect.passes.spmd.partitioning import on_each_device
from hlo_dialect.tools.reports.rows import counted, identity, named


def write_table(module: ModuleOp, options: Namespace) -> str:
    local = on_each_device(module)
    lines = _lines(collectives_of(local), spread_of(local).devices, local is not module)
    return "".join(f"{line}\n" for line in lines)


def _lines(found: Sequence[Collective], devices: int, is_ours: bool) -> Iterator[str]:
    total = spell_bytes(sum(each.total_bytes for each in found))
    more = " or more" * any(each.is_lower_bound for each in found)
    how = ", as spmd-partitioning cuts the module" * is_ours
    yield f"{counted(len(found), 'collective')} on {counted(devices, 'device')}{how}"
    yield f"each device receives {total}{more}"
    if not found:
        return
    axes = [printable(",".join(each.axes)) or "-" for each in found]
    width = max(map(len, ["axes", *axes]))
    yield f"\n{'bytes':>10} {'trips':>7}  {'axes':{width}} group  instruction"
    for each, along in sorted(zip(found, axes, strict=True), key=lambda x: -x[0].total_bytes):
        trips = f"{each.trips:7,}{'+' if each.is_lower_bound else ' '}"
        figures = f"{spell_bytes(each.nbytes):>10} {trips} {along:{width}} {each.group_size:5}  "
        yield figures + named(identity(each.op.result, each.attribution))
        if each.reason:
            yield " " * len(figures) + f"  {printable(each.reason)}"
    if more:
        yield "\n+ in a loop of unknown trips, which counts as one"
