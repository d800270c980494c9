"""Fills in the generated parts of docs/dialect.md and docs/passes.md. `make docs` runs it."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from xdsl.irdl import VariadicDef
from xdsl.passes import get_pass_option_infos

from hlo_dialect.ops.base import OPS_BY_OPCODE, REQUIRED, HloOp, Property
from hlo_dialect.passes.built_in import BUILT_IN
from hlo_dialect.passes.registry import find_pass

MARK = "<!-- `make docs` writes what follows. -->\n"
MOST_CHOICES = 10


def described(thing: object) -> str:
    return " ".join((inspect.getdoc(thing) or "").split()).replace("|", "\\|")


def spelled_property(name: str, definition: Property) -> str:
    kind = " / ".join(definition.choices) or definition.attribute_type.name.removeprefix("hlo.")
    if len(definition.choices) > MOST_CHOICES:
        kind = f"`{definition.choices[-1]}` or the like"
    return f"`{name}{'?' * (definition.default is not REQUIRED)}`: {kind}"


def op_row(op: type[HloOp]) -> str:
    definition = op.get_irdl_definition()
    operands, regions = (
        [f"`{name}{'...' * isinstance(each, VariadicDef)}`" for name, each in listed]
        for listed in (definition.operands, definition.regions)
    )
    properties = [spelled_property(*item) for item in op.PROPERTIES.items()]
    properties += [f"{name}: region" for name in regions]
    cells = f"`{op.name}`", ", ".join(operands), "<br>".join(properties), described(op)
    return f"| {' | '.join(cells)} |"


def op_tables() -> Iterator[str]:
    families = defaultdict(list)
    for op in sorted(OPS_BY_OPCODE.values(), key=lambda op: (op.__module__, op.name)):
        families[op.__module__.rpartition(".")[2]].append(op)
    for family, members in families.items():
        yield f"\n### {family.replace('_', ' ').capitalize()}\n"
        yield "| Op | Operands | Properties | |\n|---|---|---|---|"
        yield from map(op_row, members)


def pass_table() -> Iterator[str]:
    yield "\n| Pass | Options | |\n|---|---|---|"
    for name in BUILT_IN:
        options = (
            f"`{each.name}`: required"
            if each.default_value is None
            else f"`{each.name}={each.default_value}`"
            for each in get_pass_option_infos(find_pass(name))
        )
        yield f"| `{name}` | {'<br>'.join(options)} | {described(find_pass(name))} |"


def pages() -> Iterator[tuple[Path, str]]:
    for name, lines in (("dialect.md", op_tables()), ("passes.md", pass_table())):
        path = Path(__file__).with_name(name)
        written_by_hand = path.read_text().partition(MARK)[0]
        yield path, written_by_hand + MARK + "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
