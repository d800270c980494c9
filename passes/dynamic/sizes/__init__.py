"""Dynamic dimension inference: which value holds the size of each dynamic dimension."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect.errors import require
from hlo_dialect.passes.dynamic.sizes.custom_calls import register_custom_call_sizes
from hlo_dialect.passes.dynamic.sizes.inference import Inference
from hlo_dialect.passes.dynamic.sizes.sizes import Size, size_at
from hlo_dialect.passes.dynamic.sizes.table import SizeTable
from hlo_dialect.values.shapes import element_shape, shape_of

__all__ = ["DynamicDimensions", "infer_dynamic_dimensions", "register_custom_call_sizes"]


class DynamicDimensions:
    """The sizes of a module's values. They hold until the module is changed."""

    def __init__(self, found: SizeTable) -> None:
        self._found = found

    def size(self, value: SSAValue, dimension: int, index: Sequence[int] = ()) -> SSAValue | None:
        """The s32[] that holds the size of a dimension, or None if that is static.

        If `value` is a tuple, `index` leads to an array in it.
        """
        shape = element_shape(shape_of(value), index)
        require(0 <= dimension < shape.rank, "{} has no dimension {}", shape, dimension)
        size: Size = size_at(self._found.sizes(value), (*index, dimension))
        return size.held


def infer_dynamic_dimensions(module: ModuleOp) -> DynamicDimensions:
    """Find the size of every dynamic dimension.

    It adds the arithmetic that they take to the module, and widens what loops, conditionals, calls
    and fusions take and give. After an `HloError` the module is as it was.
    """
    return DynamicDimensions(Inference(module).run())
