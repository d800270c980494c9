"""Batch normalisation, straight from its definition and in double precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.interpreter import Interpreter

from hlo_dialect import ops
from hlo_dialect.interpreters.reference.families.movement import along
from hlo_dialect.interpreters.reference.numerics import widest
from hlo_dialect.interpreters.reference.semantics import semantics
from hlo_dialect.values.element_types import Array


@semantics(ops.BatchNormTrainingOp)
def batch_norm_training(_: Interpreter, op: ops.BatchNormOp, *operands: Array) -> Any:
    x, scale, offset = _per_feature(op, operands)
    mean = _feature_sum(op, x) / _count(op, x)
    variance = _feature_sum(op, (x - mean) ** 2) / _count(op, x)
    return (
        (x - mean) / np.sqrt(variance + op.epsilon) * scale + offset,
        mean.ravel(),
        variance.ravel(),
    )


@semantics(ops.BatchNormInferenceOp)
def batch_norm_inference(_: Interpreter, op: ops.BatchNormOp, *operands: Array) -> Any:
    x, scale, offset, mean, variance = _per_feature(op, operands)
    return (x - mean) / np.sqrt(variance + op.epsilon) * scale + offset


@semantics(ops.BatchNormGradOp)
def batch_norm_grad(_: Interpreter, op: ops.BatchNormOp, *operands: Array) -> Any:
    x, scale, mean, variance, gradient = _per_feature(op, operands)
    deviation = np.sqrt(variance + op.epsilon)
    normalized = (x - mean) / deviation
    for_scale, for_offset = _feature_sum(op, gradient * normalized), _feature_sum(op, gradient)
    through_statistics = (for_offset + normalized * for_scale) / _count(op, x)
    return (
        (gradient - through_statistics) * scale / deviation,
        for_scale.ravel(),
        for_offset.ravel(),
    )


def _per_feature(op: ops.BatchNormOp, operands: Sequence[Array]) -> list[Array]:
    rank = operands[0].ndim
    return [widest(x if x.ndim == rank else along(x, op.feature_index, rank)) for x in operands]


def _feature_sum(op: ops.BatchNormOp, x: Array) -> Any:
    return x.sum(tuple(d for d in range(x.ndim) if d != op.feature_index), keepdims=True)


def _count(op: ops.BatchNormOp, x: Array) -> int:
    return math.prod(size for d, size in enumerate(x.shape) if d != op.feature_index)
