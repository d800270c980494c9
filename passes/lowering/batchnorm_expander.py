"""Expands batch normalisation into reductions and element-wise ops."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import build_reducer
from hlo_dialect.passes.base import PatternPass
from hlo_dialect.passes.editing.rewriting import Rewrite, Rule, rule
from hlo_dialect.passes.editing.tuples import packed_like
from hlo_dialect.values.element_types import F32


class _Features:
    """Moves between whole arrays and their one value for each feature."""

    def __init__(self, op: ops.BatchNormOp, b: Rewrite) -> None:
        self.op, self.b = op, b
        self.shape = op.operand_shapes[0]
        self.others = [d for d in range(self.shape.rank) if d != op.feature_index]
        # A count or a sum of squares overflows a narrow float long before the result does.
        self.element = max(F32, *(s.element for s in op.operand_shapes), key=lambda e: e.bits)
        self.operands = [b.cast(operand, self.element) for operand in op.args]

    def spread(self, per_feature: SSAValue) -> SSAValue:
        return self.b.broadcast(per_feature, self.shape.dims, [self.op.feature_index])

    def for_each_feature(self, scalar: SSAValue) -> SSAValue:
        return self.b.broadcast(scalar, [self.shape.dims[self.op.feature_index]])

    def sum(self, array: SSAValue) -> SSAValue:
        zero, add = self.b.constant(0, self.element), build_reducer("add", self.element)
        return self.b.reduce(array, zero, dimensions=self.others, to_apply=add)

    @cached_property
    def count(self) -> SSAValue:
        """How many elements each feature has at run time, which dynamic dimensions change."""
        b = self.b
        sizes = (b.get_dimension_size(self.op.args[0], dimensions=[d]) for d in self.others)
        factors = [b.convert(size, self.element) for size in sizes] or [b.constant(1, self.element)]
        return self.for_each_feature(reduce(b.multiply, factors))

    def average(self, sums: SSAValue) -> SSAValue:
        return self.b.divide(sums, self.count)

    def inverse_deviation(self, variance: SSAValue) -> SSAValue:
        epsilon = self.for_each_feature(self.b.constant(self.op.epsilon, self.element))
        return self.b.rsqrt(self.b.add(variance, epsilon))

    def normalize(
        self, centered: SSAValue, variance: SSAValue, scale: SSAValue, offset: SSAValue
    ) -> SSAValue:
        normalized = self.b.multiply(centered, self.spread(self.inverse_deviation(variance)))
        return self.b.add(self.b.multiply(normalized, self.spread(scale)), self.spread(offset))

    def results(self, *values: SSAValue) -> SSAValue:
        pairs = zip(values, self.op.shape.leaves(), strict=True)
        typed = [self.b.cast(value, shape.element) for value, shape in pairs]
        return packed_like(self.b, self.op, typed)


@rule(ops.BatchNormTrainingOp)
def expand_training(op: ops.BatchNormTrainingOp, b: Rewrite) -> SSAValue:
    features = _Features(op, b)
    x, scale, offset = features.operands
    mean = features.average(features.sum(x))
    # Two passes: E[x^2] - E[x]^2 would cancel to nothing when the mean is large.
    centered = b.subtract(x, features.spread(mean))
    variance = features.average(features.sum(b.multiply(centered, centered)))
    return features.results(features.normalize(centered, variance, scale, offset), mean, variance)


@rule(ops.BatchNormInferenceOp)
def expand_inference(op: ops.BatchNormInferenceOp, b: Rewrite) -> SSAValue:
    features = _Features(op, b)
    x, scale, offset, mean, variance = features.operands
    centered = b.subtract(x, features.spread(mean))
    return features.results(features.normalize(centered, variance, scale, offset))


@rule(ops.BatchNormGradOp)
def expand_grad(op: ops.BatchNormGradOp, b: Rewrite) -> SSAValue:
    features = _Features(op, b)
    x, scale, mean, variance, gradient = features.operands
    # A broadcast has no size of its own, and must not be summed at its bounds.
    for d in features.shape.dynamic_dims:
        size = b.get_dimension_size(x, dimensions=[d])
        gradient = b.set_dimension_size(gradient, size, dimensions=[d])
    spread, inverse_deviation = features.spread, features.inverse_deviation(variance)
    normalized = b.multiply(b.subtract(x, spread(mean)), spread(inverse_deviation))
    for_offset = features.sum(gradient)
    for_scale = features.sum(b.multiply(gradient, normalized))
    # Each element also moves the mean and the variance, and through them all the others.
    through_mean = spread(features.average(for_offset))
    through_variance = b.multiply(normalized, spread(features.average(for_scale)))
    direct = b.subtract(b.subtract(gradient, through_mean), through_variance)
    for_x = b.multiply(direct, spread(b.multiply(scale, inverse_deviation)))
    return features.results(for_x, for_scale, for_offset)


@dataclass(frozen=True)
class BatchNormExpander(PatternPass):
    """Expands batch-norm training, inference and grad into simpler ops."""

    name = "batchnorm_expander"

    rewrite_training_op: bool = True
    rewrite_inference_op: bool = True
    rewrite_grad_op: bool = True

    def patterns(self) -> list[Rule]:
        return (
            [expand_training] * self.rewrite_training_op
            + [expand_inference] * self.rewrite_inference_op
            + [expand_grad] * self.rewrite_grad_op
        )
