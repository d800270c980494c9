"""What `hlo-opt --stage` can write."""

from __future__ import annotations

import importlib
import warnings
from argparse import Namespace
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.errors import HloError, HloWarning
from hlo_dialect.ops import HloOp, ReturnOp
from hlo_dialect.passes.registry import run_passes
from hlo_dialect.text import to_hlo_text, to_mlir
from hlo_dialect.xdsl_private import nested_ops

TO_LINALG = "convert-hlo-to-linalg"
_DRAWING = "graph.drawing.write_drawing"


class Stage(NamedTuple):
    """`writer` names a `function(module, options) -> str` in `tools`, imported when it is used."""

    writer: str
    summary: str

    def write(self, module: ModuleOp, options: Namespace) -> str:
        home, _, name = self.writer.rpartition(".")
        if home.startswith("reports."):
            _check_countable(module)
        writer = getattr(importlib.import_module(f"hlo_dialect.tools.{home}"), name)
        text: str = writer(module, options)
        return text

    @property
    def draws(self) -> bool:
        return self.writer == _DRAWING


# `register_renderer` adds to these.
STAGES = {
    "hlo": Stage("io.stages.write_hlo", "HLO text, which XLA reads"),
    "mlir": Stage("io.stages.write_mlir", "this dialect's MLIR"),
    "stablehlo": Stage("xla.jax_bridge.write_stablehlo", "StableHLO (needs the jax extra)"),
    "linalg": Stage("io.stages.write_linalg", "MLIR's linalg on tensors, for its back ends"),
    "dot": Stage(_DRAWING, "a graph in Graphviz's language"),
    "svg": Stage(_DRAWING, "that graph laid out (needs the graph extra)"),
    "html": Stage(_DRAWING, "a page to explore a module of any size in, offline"),
    "cost": Stage(
        "reports.cost_table.write_table", "FLOPs, bytes and memory, by instruction and line"
    ),
    "cost-json": Stage("reports.cost_report.write_json", "all of those figures, as JSON"),
    "memory": Stage("reports.memory_table.write_table", "what fills the memory at its peak"),
    "memory-json": Stage("reports.memory_report.write_json", "all of those arrays, as JSON"),
    "collectives": Stage("reports.collective_table.write_table", "what devices send, and why"),
    "steps": Stage("engines.native_stages.write_steps", "what the native engine runs, in order"),
    "nests": Stage("engines.native_stages.write_nests", "the loops of each of its kernels"),
    "llvm": Stage("engines.native_stages.write_llvm", "the LLVM IR that it generates"),
}


def _check_countable(module: ModuleOp) -> None:
    """The reports know HLO ops alone, so they would take a lowered module for a free one."""
    work = [
        x for x in nested_ops(module) if not isinstance(x, func.FuncOp | func.ReturnOp | ReturnOp)
    ]
    foreign = [op for op in work if not isinstance(op, HloOp)]
    if not foreign:
        return
    first = foreign[0]
    if len(foreign) == len(work):
        advice = "measure the module before it is lowered"
        raise HloError(f"{first.name} is not HLO, so it cannot be counted; {advice}", op=first)
    message = (
        f"the figures leave out all ops that are not HLO, such as {first.name}, and their regions"
    )
    warnings.warn(message, HloWarning, 1)


def write_hlo(module: ModuleOp, options: Namespace) -> str:
    return to_hlo_text(module, layouts=not options.strip_layouts)


def write_mlir(module: ModuleOp, options: Namespace) -> str:
    return to_mlir(module)


def write_linalg(module: ModuleOp, options: Namespace) -> str:
    run_passes(module, TO_LINALG)
    return to_mlir(module)
