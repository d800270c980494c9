"""Sets a parameter binding from a pipeline."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.bindings import bind_dynamic_size
from hlo_dialect.passes.base import HloPass


@dataclass(frozen=True)
class BindDynamicSize(HloPass):
    """Gives a dimension of an entry parameter the size that an s32[] parameter holds.

    `index` and `size_index` lead into tuples.
    """

    name = "bind-dynamic-size"

    parameter: int
    dimension: int
    size_parameter: int
    index: tuple[int, ...] = ()
    size_index: tuple[int, ...] = ()

    def run(self, module: ModuleOp) -> bool:
        return bind_dynamic_size(module, **vars(self))
