"""Where the scalar code for MLIR differs from the native engine's.

Math functions are the ops of `math`, and narrow floats keep their own types, so that a back end
can choose how to compute both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.dialects import complex as complex_dialect

from hlo_dialect import ops
from hlo_dialect.interpreters.native.llvm import arithmetic
from hlo_dialect.interpreters.native.llvm.arithmetic import Comparison, Options, Precision
from hlo_dialect.interpreters.native.llvm.assembler import Carried, Value
from hlo_dialect.interpreters.native.llvm.math_functions import signed_power
from hlo_dialect.passes.lowering.linalg.code import scalar_type
from hlo_dialect.passes.lowering.linalg.scalars import Body, name_of
from hlo_dialect.values.element_types import F32, PRED, S32, U32, ElementType

_MATH_OPS = {
    **{name: name for name in ("exp2", "log", "log2", "rsqrt", "cbrt", "erf", "tan")},
    **{name: name for name in ("asin", "acos", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{"exponential": "exp", "exponential-minus-one": "expm1", "log-plus-one": "log1p"},
    **{"sine": "sin", "cosine": "cos"},
}
# On floats, each is a single op of any width.
_OF_ANY_WIDTH = ("add", "subtract", "multiply", "divide", "abs", "maximum", "minimum")
_ON_COMPLEX = (ops.ComplexOp, ops.RealOp, ops.ImagOp)


def has_scalar_code(op: ops.HloOp) -> bool:
    """For an element-wise op."""
    if any(shape.element.is_complex for shape in (op.shape, *op.operand_shapes)):
        return isinstance(op, _ON_COMPLEX)
    return arithmetic.has_arithmetic(op)


def constant(body: Body, element: ElementType, data: bytes) -> Value:
    scalar = np.frombuffer(data, element.dtype)
    if element.is_complex:
        parts = [constant(body, element.component, x.tobytes()) for x in (scalar.real, scalar.imag)]
        return apply(body, "complex", parts, element.component, element, None)
    number = float(scalar[0]) if element.is_float else int(scalar[0])
    if not math.isnan(number):
        return body.constant(name_of(element), number)
    # By its bits, to keep the sign and the payload.
    bits = body.constant(f"i{element.bits}", int(scalar.view(f"i{element.itemsize}")[0]))
    return bits.cast("bitcast", name_of(element))


def apply(
    body: Body,
    opcode: str,
    operands: Sequence[Value],
    source: ElementType,
    result: ElementType,
    options: Options,
) -> Value:
    """As `arithmetic.apply`."""
    x = operands[0]
    match opcode:
        case "select":
            return x.select(*operands[1:])
        case "convert":
            return _convert(x, source, result)
        case "bitcast-convert":
            return x.cast("bitcast", name_of(result))
        case "negate" if source.is_float and source.itemsize > 1:
            return -x
        case "complex":
            return body.make(complex_dialect.CreateOp, *operands, scalar_type(result))
        case "real" | "imag" if source.is_complex:
            return body.make(complex_dialect.ReOp if opcode == "real" else complex_dialect.ImOp, x)
    if _is_narrow(source):
        return _apply_to_narrow(body, opcode, operands, source, result, options)
    if source.is_float:
        if opcode in _MATH_OPS:
            return x.intrinsic(_MATH_OPS[opcode], *operands[1:])
        if opcode == "power":
            # Some back ends take `math.powf` as exp(y log x), which is NaN for a negative base.
            y = operands[1]
            return signed_power(x, y, x.intrinsic("fabs").intrinsic("powf", y))
        if opcode == "atan2":
            return _atan2(*operands)
        if opcode == "logistic":
            return _logistic(x)
        if opcode == "remainder":
            return _remainder(*operands)
    return arithmetic.apply(opcode, operands, source, result, options)


def _is_narrow(element: ElementType) -> bool:
    return element.is_float and element.bits < F32.bits


def _apply_to_narrow(
    body: Body,
    opcode: str,
    operands: Sequence[Value],
    source: ElementType,
    result: ElementType,
    options: Options,
) -> Value:
    if isinstance(options, Comparison) and options.order == "TOTAL":
        # To widen a NaN may change its place in the order.
        keys, has_sign = [x.bits() for x in operands], not source.name.endswith("fnu")
        keys = [arithmetic.total_order_key(key) for key in keys] if has_sign else keys
        return arithmetic.apply(
            opcode, keys, S32 if has_sign else U32, PRED, Comparison(options[0])
        )
    is_half = source.itemsize == 2
    if is_half and opcode in _OF_ANY_WIDTH:
        return arithmetic.apply(opcode, operands, F32, F32, options)
    wide = [x.cast("fpext", "float") for x in operands]
    if opcode == "fma" or (is_half and isinstance(options, Precision)):
        # These round in a way of their own.
        value = arithmetic.apply(opcode, wide, source, result, options)
    else:
        value = apply(body, opcode, wide, F32, result if result is PRED else F32, options)
    return value if result is PRED else value.cast("fptrunc", name_of(result))


def _convert(x: Value, source: ElementType, target: ElementType) -> Value:
    if _is_narrow(source):
        x, source = x.cast("fpext", "float"), F32
    if not _is_narrow(target):
        return arithmetic.convert(x, source, target)
    if source is PRED:
        return x.select(x.function.constant(name_of(target), 1), 0)
    # In one step, as two would round twice.
    instruction = {"float": "fptrunc", "signed": "sitofp", "unsigned": "uitofp"}[source.kind]
    return x.cast(instruction, name_of(target))


def _atan2(y: Value, x: Value) -> Value:
    """Some back ends divide y by x. Where that is NaN, this takes another point of that angle."""
    is_even = x.intrinsic("fabs").compare("oeq", y.intrinsic("fabs"))
    rise = y.compare("oeq", 0).select(y, y.like(1).intrinsic("copysign", y))
    run = x.like(1).intrinsic("copysign", x)
    angle = is_even.select(rise, y).intrinsic("atan2", is_even.select(run, x))
    return angle.intrinsic("copysign", y)


def _logistic(x: Value) -> Value:
    # The exponential of a large number would make zero of a result that is merely tiny.
    small = (-x.intrinsic("fabs")).intrinsic("exp")
    return x.compare("oge", 0).select(1, small) / (small + 1)


def _remainder(x: Value, y: Value) -> Value:
    """xDSL has no `arith.remf`. This is long division in base two, whose steps are all exact."""
    dividend, divisor = x.intrinsic("fabs"), y.intrinsic("fabs")
    is_defined = dividend.compare("olt", math.inf) & divisor.compare("ogt", 0)
    has_steps = is_defined & dividend.compare("oge", divisor)

    def double(carried: Carried) -> tuple[Carried, Value]:
        (step,) = carried
        fits = has_steps & (step * 2).compare("ole", dividend)
        return [fits.select(step * 2, step)], fits

    def subtract(carried: Carried) -> tuple[Carried, Value]:
        rest, step = carried
        rest = rest.compare("oge", step).select(rest - step, rest)
        return [rest, step * 0.5], has_steps & step.compare("ogt", divisor)

    (largest,) = x.function.repeat([divisor], double)
    rest, _ = x.function.repeat([dividend, largest], subtract)
    return is_defined.select(rest.intrinsic("copysign", x), math.nan)
