"""The shapes and layouts that XLA's parser gives to instructions which do not state them."""

from __future__ import annotations

from hlo_dialect import ops
from hlo_dialect.attributes import LayoutAttr
from hlo_dialect.computations import signature
from hlo_dialect.errors import HloError
from hlo_dialect.ops.transfers import TransferOp
from hlo_dialect.text.linker import Computation, Linker
from hlo_dialect.values.layouts import Layout, Layouts, element_layouts, tuple_layouts
from hlo_dialect.values.shapes import Shape, shape_of

# For these XLA derives the shape whatever the text says, so old texts say all kinds of things.
SHAPE_IS_IGNORED = (TransferOp, ops.AfterAllOp, ops.AddDependencyOp)


def complete_shape(
    op: ops.HloOp, declared: Shape | None, owner: Computation, linker: Linker
) -> None:
    if isinstance(op, ops.CallOp):
        shape = signature(linker.computations[op.to_apply].block)[1]
    elif isinstance(op, ops.BroadcastOp) and len(op.args) == 1:
        # Here XLA takes `dimensions` to be the sizes of new, leading dimensions.
        operand, sizes = shape_of(op.operand), op.dimensions
        op.dimensions = tuple(range(len(sizes), len(sizes) + operand.rank))
        shape = operand.with_dims(sizes + operand.dims)
    else:
        try:
            shape = op.inferred_shape(declared)
        except HloError:
            if declared is None:
                raise
            return  # The verifier will report it.
    if declared and shape.matches(declared) and not isinstance(op, ops.SendOp):
        return
    op.set_shape(shape)
    op.attributes.pop("layout", None)
    attributes = (owner.attributes_of(operand).get("layout") for operand in op.args)
    operands = [each.data if isinstance(each, LayoutAttr) else () for each in attributes]
    if any(layouts := _implied_layouts(op, operands)):
        op.attributes["layout"] = LayoutAttr(layouts)


def _implied_layouts(op: ops.HloOp, operands: list[Layouts]) -> Layouts:
    match op:
        case ops.TransposeOp():
            # The layout under which no element moves.
            order = (operands[0] and operands[0][0]) or Layout.row_major(op.shape.rank)
            layout = Layout(tuple(map(op.dimensions.index, order.minor_to_major)))
            return () if layout == Layout.row_major(op.shape.rank) else (layout,)
        case ops.TupleOp():
            return tuple_layouts(op.operand_shapes, operands)
        case ops.GetTupleElementOp():
            return element_layouts(op.operand_shapes[0], operands[0], op.index)
        case ops.SendOp():
            return tuple_layouts(op.shape.elements, [operands[0], (), ()])
        case ops.CompareOp():
            return tuple(each and Layout(each.minor_to_major) for each in operands[0])
        case ops.SelectOp() | ops.ClampOp():
            return operands[1]
        case ops.ElementwiseOp() | ops.IdentityOp() | ops.WhileOp() | ops.DynamicUpdateSliceOp():
            return operands[0]
    return ()
