"""Putting instructions between the entry's parameters and what reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.ir import Block, SSAValue

from hlo_dialect.bindings import Binding, bindings_of, remove_bindings
from hlo_dialect.builder import Builder
from hlo_dialect.computations import (
    layouts_of,
    name_of,
    set_attribute,
    set_name,
    update_signature,
)
from hlo_dialect.passes.editing.tuples import element, with_arrays_changed
from hlo_dialect.values.shapes import Path


def wrap_parameter(parameter: SSAValue, wrap: Callable[[Builder], SSAValue]) -> SSAValue:
    """Have all that reads a parameter read what `wrap` builds of it instead."""
    block, readers = parameter.owner, list(parameter.uses)
    assert isinstance(block, Block)
    assert block.first_op is not None
    wrapped = wrap(Builder.before(block.first_op))
    set_attribute(wrapped, "layout", layouts_of(parameter) or None)
    for use in readers:
        use.operation.operands[use.index] = wrapped
    update_signature(block)
    return wrapped


def lower_bindings(block: Block) -> bool:
    """Replace the entry's bindings by set-dimension-size, and say whether there were any."""
    bindings = bindings_of(block)
    for parameter in block.args:
        own = [binding for binding in bindings if binding.parameter == parameter.index]
        if own:
            wrapped = wrap_parameter(parameter, partial(_with_bound_sizes, block, own))
            set_name(wrapped, f"{name_of(parameter) or 'param'}.live")
    remove_bindings(block)
    return bool(bindings)


def _with_bound_sizes(block: Block, bindings: Sequence[Binding], b: Builder) -> SSAValue:
    def bound(array: SSAValue, index: Path) -> SSAValue:
        for binding in bindings:
            if binding.element == index:
                size = element(b, block.args[binding.size_parameter], *binding.size_element)
                array = b.set_dimension_size(array, size, dimensions=[binding.dimension])
        return array

    indices = {binding.element for binding in bindings}
    return with_arrays_changed(b, block.args[bindings[0].parameter], indices, bound)
