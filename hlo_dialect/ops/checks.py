"""Checks that several shape rules share, and those that apply to every instruction."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from hlo_dialect.attributes import COMMON_ATTRIBUTES
from hlo_dialect.computations import attributes_of, get_attribute, name_of, signature
from hlo_dialect.errors import HloError, require
from hlo_dialect.values.element_types import ElementType
from hlo_dialect.values.geometry import WindowDim
from hlo_dialect.values.layouts import check_layout
from hlo_dialect.values.shapes import UNBOUNDED, Bounded, Shape, dynamic_like, same_dims, shape_of
from hlo_dialect.values.syntax import joined
from hlo_dialect.xdsl_private import operands_of, ops_in


def describe(op: Operation) -> str:
    """An op as messages name it: `%sum.3 (add)`."""
    opcode: str = getattr(op, "opcode", op.name)
    name = name_of(op.results[0]) if op.results else None
    return f"%{name} ({opcode})" if name else opcode


def check_attributes(value: SSAValue, sharded: Shape | None = None) -> None:
    """Check the common attributes of an op or parameter against its shape."""
    shape = shape_of(value)
    for name, attribute in attributes_of(value).items():
        if (expected := COMMON_ATTRIBUTES.get(name)) and type(attribute) is not expected:
            raise HloError(f"'{name}' must be a #{expected.name}")
    if layouts := get_attribute(value, "layout"):
        leaves = shape.leaves()
        require(len(layouts) == len(leaves), "{} layouts do not fit {}", len(layouts), shape)
        for leaf, layout in zip(leaves, layouts, strict=True):
            if layout:
                check_layout(leaf, layout)
    if sharding := get_attribute(value, "sharding"):
        sharding.check(sharded or shape)


def check_order(block: Block) -> None:
    """Operands and control predecessors must come before the ops that wait for them."""
    defined: set[int] = set(map(id, block.args))
    control_ids = {get_attribute(parameter, "control_id") for parameter in block.args}
    for op in ops_in(block):
        for operand in operands_of(op):
            if id(operand) not in defined and _is_defined_in(operand, block):
                name = name_of(operand) or "an operand"
                raise HloError(f"{describe(op)}: {name} is used before it is defined", op=op)
        if op.attributes and op.results:
            for awaited in get_attribute(op.results[0], "control_predecessors") or ():
                if awaited not in control_ids:
                    message = f"{describe(op)}: nothing before it has the control_id {awaited}"
                    raise HloError(message, op=op)
            control_ids.add(get_attribute(op.results[0], "control_id"))
        defined.update(map(id, op.results))
    for parameter in block.args:
        for awaited in get_attribute(parameter, "control_predecessors") or ():
            require(awaited in control_ids, "nothing has the control_id {}", awaited)


def _is_defined_in(value: SSAValue, block: Block) -> bool:
    """False for a value of an enclosing block, as in another dialect's region."""
    owner = value.owner
    return isinstance(owner, Operation) and owner.parent in (block, None)


def check_dimensions(what: str, dimensions: Sequence[int], rank: int) -> None:
    require(
        len(set(dimensions)) == len(dimensions) and all(0 <= d < rank for d in dimensions),
        "{} {{{}}} must be distinct and below the rank, {}",
        what,
        joined(dimensions),
        rank,
    )


def single_dimension(dimensions: Sequence[int], rank: int) -> int:
    require(len(dimensions) == 1, "expected one dimension, found {}", len(dimensions))
    check_dimensions("dimensions", dimensions, rank)
    return dimensions[0]


def same_element(left: ElementType, right: ElementType) -> bool:
    """As in XLA, floats of different widths may mix."""
    return left is right or (left.is_float and right.is_float)


def widest_element(shapes: Sequence[Shape]) -> ElementType:
    """The element type that `shapes` share, or the widest if they are different floats."""
    widest = shapes[0].element
    for shape in shapes:
        if shape.element is not widest:
            require(
                same_element(widest, shape.element),
                "the element types of {} and {} differ",
                shapes[0],
                shape,
            )
            widest = max(widest, shape.element, key=lambda e: (e.bits, e.name == "bf16"))
    return widest


def common_dims(shapes: Sequence[Shape]) -> tuple[int, ...]:
    """The dimensions that `shapes` share; dynamic where one of them is."""
    dims = shapes[0].dims
    for shape in shapes[1:]:
        require(same_dims(dims, shape.dims), "the dimensions of {} and {} differ", shapes[0], shape)
        if shape.dynamic_dims or UNBOUNDED in dims:
            dims = tuple(map(merged_dim, dims, shape.dims))
    return dims


def merged_dim(left: int, right: int) -> int:
    if UNBOUNDED in (left, right):
        return max(left, right)
    return dynamic_like(left, left, right)


def sliced_dim(dim: int, count: int) -> int:
    """`count` elements of a dimension. One is static; of several, only some may be live."""
    is_dynamic = isinstance(dim, Bounded) and dim != UNBOUNDED and count > 1
    return Bounded(count) if is_dynamic else count


def check_scalar(what: str, shape: Shape, element: ElementType | None = None) -> None:
    require(
        shape.is_array and not shape.rank and same_element(shape.element, element or shape.element),
        "{} must be {}, not {}",
        what,
        f"{element}[]" if element else "a scalar",
        shape,
    )


def check_parameters(
    what: str, block: Block, expected: Sequence[Shape], *, mixed_precision: bool = False
) -> Shape:
    """Check what a called computation takes, and give the shape that it returns."""
    parameters, result = signature(block)
    taken, passed = Shape.tuple_of(parameters), Shape.tuple_of(expected)
    require(
        taken.matches(passed, mixed_precision=mixed_precision),
        "{} must take {}, but takes {}",
        what,
        passed,
        taken,
    )
    return result


def check_reducer(block: Block, elements: Sequence[ElementType]) -> list[ElementType]:
    """Check a computation that combines two sets of scalars, and give the types it returns."""
    scalars = [Shape(element) for element in elements]
    result = check_parameters("the reducer", block, scalars * 2, mixed_precision=True)
    # XLA also takes a tuple of one.
    expected = Shape.tuple_of(scalars) if len(scalars) > 1 or result.is_tuple else scalars[0]
    require(
        result.matches(expected, mixed_precision=True),
        "the reducer must return {}, but returns {}",
        expected,
        result,
    )
    return [leaf.element for leaf in result.leaves()]


def windowed_dims(dims: Sequence[int], window: Sequence[WindowDim]) -> list[int]:
    """The number of windows along each of `dims`."""
    require(
        len(window) == len(dims), "the window has {} dimensions, not {}", len(window), len(dims)
    )
    for dim in window:
        require(
            min(dim.stride, dim.base_dilation, dim.window_dilation) > 0 and dim.size >= 0,
            "a window's sizes, strides and dilations must be positive",
        )
    return [dynamic_like(dim.positions(size), size) for size, dim in zip(dims, window, strict=True)]
