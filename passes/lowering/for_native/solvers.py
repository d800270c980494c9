"""HLO's own solvers as LAPACK's, and what JAX's custom calls do before and after theirs."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from hlo_dialect import ops
from hlo_dialect.builder import Builder, build_reducer
from hlo_dialect.interpreters.reference.custom_calls.registry import is_built_in
from hlo_dialect.passes.editing.rewriting import Rewrite, rule
from hlo_dialect.passes.editing.tuples import element
from hlo_dialect.passes.lowering.formulas import Term, where
from hlo_dialect.values.element_types import C128, F64, PRED, S32
from hlo_dialect.values.geometry import PadDim
from hlo_dialect.values.shapes import Shape, shape_of

# The `info` that JAX gives for a matrix that is not finite, on which geev would not end.
_NOT_FINITE = -4


def _in_lapack(
    b: Builder, name: str, operands: list[SSAValue], has_info: bool, **options: str
) -> SSAValue:
    """In double precision, as the reference engine has it. The result is like the last operand."""
    is_complex = shape_of(operands[-1]).element.is_complex
    operands = [b.cast(x, C128 if is_complex else F64) for x in operands]
    like = shape_of(operands[-1])
    config = ", ".join(f"{key} = {ord(letter)} : ui8" for key, letter in options.items())
    return b.custom_call(
        *operands,
        shape=Shape.tuple_of([like, Shape(S32, like.dims[:-2])]) if has_info else like,
        custom_call_target=f"lapack_{'z' if is_complex else 'd'}{name}_ffi",
        backend_config=f"{{{config}}}",
    )


def _over_matrices(b: Builder, value: SSAValue, shape: Shape) -> Term:
    """From one element for each matrix of a batch."""
    return Term(b, b.broadcast(value, shape.dims, range(shape_of(value).rank)))


@rule(ops.CholeskyOp)
def cholesky(op: ops.CholeskyOp, b: Rewrite) -> SSAValue | None:
    """cholesky(a) => potrf(a), with zeros in the other triangle, and NaN if it fails"""
    shape = op.shape
    if not shape.size:
        return None
    both = _in_lapack(b, "potrf", [op.operand], True, uplo="L" if op.lower else "U")
    rows, columns = (Term(b, b.iota(shape.with_element(S32), shape.rank - n)) for n in (2, 1))
    factor = Term(b, element(b, both, 0)).cast(shape.element)
    factor = where(rows < columns if op.lower else rows > columns, 0, factor)
    return where(_over_matrices(b, element(b, both, 1), shape) > 0, math.nan, factor).value


@rule(ops.TriangularSolveOp)
def triangular_solve(op: ops.TriangularSolveOp, b: Rewrite) -> SSAValue | None:
    """triangular-solve(a, b) => trsm(a, b)"""
    if not op.shape.size:
        return None
    options = {
        "side": "L" if op.left_side else "R",
        "uplo": "L" if op.lower else "U",
        "trans_x": {"TRANSPOSE": "T", "ADJOINT": "C"}.get(op.transpose_a or "", "N"),
        "diag": "U" if op.unit_diagonal else "N",
    }
    return b.cast(_in_lapack(b, "trsm", list(op.args), False, **options), op.shape.element)


def eigenvectors(op: ops.CustomCallOp, b: Rewrite) -> SSAValue | None:
    """geev(a) => geev(a, or zeros if it is not finite), with real eigenvectors made complex"""
    target = op.custom_call_target
    if target not in [f"lapack_{precision}geev_ffi" for precision in "sdcz"] or not is_built_in(
        target
    ):
        return None
    shape = op.operand_shapes[0] if len(op.args) == 1 else Shape(PRED)
    if shape.rank < 2 or not shape.size or not shape.element.is_inexact:
        return None
    values = [shape.with_dims(shape.dims[:-1])] * (1 if shape.element.is_complex else 2)
    info = Shape(S32, shape.dims[:-2])
    raw = Shape.tuple_of([*values, shape, shape, info])
    if [each.dims for each in op.shape.elements] != [each.dims for each in raw.elements]:
        return None
    a = Term(b, op.args[0])
    is_finite = (a - a).equals(0).value
    last_two, every = [shape.rank - 2, shape.rank - 1], build_reducer("and", PRED)
    is_finite = b.reduce(is_finite, b.constant(True), dimensions=last_two, to_apply=every)
    safe = where(~_over_matrices(b, is_finite, shape), 0, a)
    config = op.attributes.get("backend_config")
    found = b.like(op, safe.value, shape=raw, backend_config=config)
    *results, status = (element(b, found, n) for n in range(len(raw.elements)))
    if not shape.element.is_complex:
        results[2:] = (_complex_columns(b, vectors, results[1]) for vectors in results[2:])
    return b.tuple(*results, where(~Term(b, is_finite), _NOT_FINITE, Term(b, status)).value)


def _complex_columns(b: Builder, vectors: SSAValue, imaginary_values: SSAValue) -> SSAValue:
    """For a pair of conjugate eigenvalues, LAPACK gives a real column and then an imaginary one."""
    shape, own = shape_of(vectors), Term(b, vectors)
    along_columns = [*range(shape.rank - 2), shape.rank - 1]
    imaginary = Term(b, b.broadcast(imaginary_values, shape.dims, along_columns))

    def shifted(step: int) -> Term:
        padding = [PadDim()] * (shape.rank - 1) + [PadDim(-step, step)]
        return Term(b, b.pad(vectors, b.constant(0, shape.element), padding=padding))

    re = where(imaginary < 0, shifted(-1), own)
    im = where(imaginary > 0, shifted(1), where(imaginary < 0, -own, own.like(0)))
    return b.complex(re.value, im.value)


RULES = (cholesky, triangular_solve)
# It makes the call that it matches, so it is applied once.
EIGENVECTORS = rule(ops.CustomCallOp)(eigenvectors)
