"""`--stage=linalg`: the pass `convert-hlo-to-linalg`, and MLIR that keeps the source lines."""

from __future__ import annotations

from argparse import Namespace
from io import StringIO

from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Operation

from hlo_dialect.passes.lowering.linalg import ConvertHloToLinalg
from hlo_dialect.passes.lowering.linalg.patterns import SOURCE_COLUMN
from hlo_dialect.structure import collector_paused
from hlo_dialect.xdsl_private import IsolatingPrinter


class _SourcePrinter(IsolatingPrinter):
    """xDSL prints all locations or none. This leaves out what an enclosing op has said."""

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        location, owner = op.location, op.parent_op()
        is_source = isinstance(location, FileLineColLoc) and location.column.data == SOURCE_COLUMN
        if is_source and owner is not None and owner.location != location:
            self.print_string(" ")
            self.print_attribute(location)


def write_linalg(module: ModuleOp, options: Namespace) -> str:
    ConvertHloToLinalg().run(module)
    with collector_paused():
        _SourcePrinter(stream := StringIO()).print_op(module)
    return stream.getvalue() + "\n"
