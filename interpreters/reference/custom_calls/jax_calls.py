"""The custom calls that JAX emits for its own functions, apart from those to LAPACK."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hlo_dialect import ops
from hlo_dialect.errors import require
from hlo_dialect.interpreters.arguments import zeros
from hlo_dialect.interpreters.reference.numerics import widest
from hlo_dialect.interpreters.reference.semantics import conformed
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.literals import Value

# JAX's name for each, and SciPy's.
_SPECIAL_FUNCTIONS = {"lgamma": "gammaln", "digamma": "digamma"}


def _anything(op: ops.CustomCallOp, *operands: Value) -> Any:
    return zeros(op.shape)


def _special_function(name: str, op: ops.CustomCallOp, x: Array) -> Any:
    result = getattr(importlib.import_module("scipy.special"), name)(widest(x))
    # SciPy alone makes the logarithm of a magnitude -inf at -inf.
    return conformed(np.where(np.isinf(x), np.abs(result), result), op.shape)


def _csr_times_dense(
    op: ops.CustomCallOp, data: Array, row_starts: Array, columns: Array, dense: Array
) -> Any:
    stored = int(row_starts[-1])
    data, columns = data[:stored], columns[:stored]
    is_inside = (
        len(data) == len(columns) == stored
        and ((columns >= 0) & (columns < len(dense))).all()
        and (np.diff(row_starts, prepend=0) >= 0).all()
    )
    require(is_inside, "an index lies outside the matrix")
    sparse = importlib.import_module("scipy.sparse").csr_array(
        (widest(data), columns, row_starts), (len(row_starts) - 1, len(dense))
    )
    return conformed(sparse @ widest(dense), op.shape)


JAX_CALLS: dict[str, Callable[..., Any]] = {
    "AllocateBuffer": _anything,
    "dce_sink": _anything,
    "cpu_csr_sparse_dense_ffi": _csr_times_dense,
    **{
        f"{platform}_{name}_ffi": partial(_special_function, in_scipy)
        for name, in_scipy in _SPECIAL_FUNCTIONS.items()
        for platform in ("cpu", "cu", "hip")
    },
}
