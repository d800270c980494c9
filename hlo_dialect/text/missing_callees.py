"""What a computation must take and give, for text that calls it but leaves it out."""

from hlo_dialect import ops
from hlo_dialect.ops.asynchronous import results_of_start
from hlo_dialect.ops.base import tuple_or_single
from hlo_dialect.values.element_types import PRED
from hlo_dialect.values.shapes import Shape


def signature_of_callee(
    op_type: type[ops.HloOp], position: int, operands: list[Shape], result: Shape
) -> tuple[list[Shape], Shape]:
    """The parameters and the result of the computation at `position` among those of an op."""
    scalars = [Shape(each.element) for shape in operands for each in shape.leaves()[:1]]
    combined, truth = [Shape(leaf.element) for leaf in result.leaves()], Shape(PRED)
    if op_type is ops.WhileOp:
        return operands, result if position else truth
    if op_type is ops.ConditionalOp:
        return operands[1 + position : 2 + position], result
    if op_type is ops.AsyncStartOp:
        return operands, results_of_start(result)
    if op_type is ops.SortOp:
        return [each for each in scalars for _ in range(2)], truth
    if op_type is ops.MapOp:
        return scalars, tuple_or_single(combined)
    if op_type is ops.SelectAndScatterOp and not position:
        return scalars[:1] * 2, truth
    if issubclass(op_type, ops.CollectiveOp):
        return scalars[:1] * 2, tuple_or_single(scalars[:1])
    if issubclass(op_type, ops.ReducingOp | ops.ScatterOp | ops.SelectAndScatterOp):
        return combined * 2, tuple_or_single(combined)
    return operands, result
