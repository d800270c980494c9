"""HLO's element-wise ops and element types in LLVM. A register holds a narrower float as an f32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np

from hlo_dialect.interpreters.native.llvm import math_functions as functions
from hlo_dialect.interpreters.native.llvm.assembler import Function, Value, bits_in
from hlo_dialect.interpreters.native.llvm.small_floats import (
    decoded,
    encoded,
    is_small_float,
    nearest,
)
from hlo_dialect.interpreters.native.llvm.target import Target
from hlo_dialect.interpreters.reference.numerics import EXACT_IN_A_DOUBLE, LOST_IN_A_DOUBLE
from hlo_dialect.ops import CompareOp, HloOp
from hlo_dialect.values.element_types import BF16, F16, F32, F64, PRED, ElementType

_F16_SIGN = 0x8000
# An f16 lacks this many of the bits in the mantissa of an f32.
_F16_MISSING_BITS = 13
_F32_EXPONENT = 0x7F800000
_F32_QUIET_BIT = 0x400000
# A bf16 is the upper half of an f32.
_BF16_MISSING_BITS = 16


class Comparison(NamedTuple):
    direction: str
    order: str = "PARTIAL"


class Precision(NamedTuple):
    exponent_bits: int
    mantissa_bits: int


class Contraction(Enum):
    """On a multiply and on the add that reads it: the two may be one fused multiply-add."""

    ALLOWED = auto()


# What an op needs to know beyond its opcode.
Options: TypeAlias = Comparison | Precision | Contraction | None


def is_generated(element: ElementType, target: Target) -> bool:
    if element is F16:
        return target.converts_f16
    is_plain = element in (PRED, BF16, F32, F64) or (element.is_integer and element.bits > 1)
    return is_plain or is_small_float(element)


def register_type(element: ElementType) -> str:
    return ("double" if element is F64 else "float") if element.is_float else f"i{element.bits}"


def memory_type(element: ElementType) -> str:
    return register_type(element) if element in (F32, F64) else f"i{8 * element.itemsize}"


def from_memory(value: Value, element: ElementType) -> Value:
    if element is PRED:
        return value.compare("ne", 0)
    if element.is_integer:
        return value.cast("trunc", register_type(element))
    if is_small_float(element):
        return decoded(value, element)
    if element is BF16:
        return (value.cast("zext", "i32") << _BF16_MISSING_BITS).cast("bitcast", "float")
    if element is not F16:
        return value
    # The processor's conversion would make a signalling NaN quiet, so a NaN goes by its bits.
    wide = value.cast("bitcast", "half").cast("fpext", "float")
    nan = (value.cast("sext", "i32") << _F16_MISSING_BITS) | _F32_EXPONENT
    return wide.compare("uno", wide).select(nan.cast("bitcast", "float"), wide)


def to_memory(value: Value, element: ElementType) -> Value:
    if not element.is_float:
        return value.cast("zext", memory_type(element))
    if is_small_float(element):
        return encoded(value, element)
    if element is BF16:
        return (value.bits() >> _BF16_MISSING_BITS).cast("trunc", "i16")
    if element is not F16:
        return value
    bits = value.bits()
    nan = ((bits >> 16) & _F16_SIGN) | ((bits >> _F16_MISSING_BITS) & (_F16_SIGN - 1))
    number = value.cast("fptrunc", "half").bits()
    return value.compare("uno", value).select(nan.cast("trunc", "i16"), number)


def constant(function: Function, element: ElementType, data: bytes) -> Value:
    scalar = np.frombuffer(data, element.dtype)
    number = float(scalar[0]) if element.is_float else int(scalar[0])
    if not math.isnan(number):
        return function.constant(register_type(element), number)
    # By its bits, to keep the payload.
    bits = function.constant(f"i{element.bits}", int(scalar.view(f"i{element.itemsize}")[0]))
    return from_memory(bits.cast("bitcast", memory_type(element)), element)


def rounded(value: Value, element: ElementType) -> Value:
    """An f32 result, rounded to a narrower type if the program says so."""
    if is_small_float(element):
        return nearest(value, element)
    if element is F16:
        return value.cast("fptrunc", "half").cast("fpext", "float")
    if element is not BF16:
        return value
    bits = value.bits()
    nan = bits | _F32_QUIET_BIT
    raised = value.compare("uno", value).select(nan, _plus_half(bits, _BF16_MISSING_BITS))
    return _without_low_bits(raised, _BF16_MISSING_BITS).cast("bitcast", "float")


def _plus_half(bits: Value, dropped: int) -> Value:
    """Add what makes dropping the low bits round to nearest. A tie goes up only from odd."""
    is_odd, just_under_half = (bits >> dropped) & 1, (1 << (dropped - 1)) - 1
    return bits + is_odd + just_under_half


def _without_low_bits(bits: Value, count: int) -> Value:
    return bits & -(1 << count)


def convert(value: Value, source: ElementType, target: ElementType) -> Value:
    scalar = register_type(target)
    if target is PRED:
        return value.compare("une" if source.is_float else "ne", 0)
    if not target.is_float:
        return (
            _saturated(value, target)
            if source.is_float
            else value.resize(scalar, signed=source.kind == "signed")
        )
    is_rounded_twice = target.bits < 32 and source.bits >= 32 and source is not F32
    through = "double" if is_rounded_twice else scalar
    if source.is_float:
        value = value.cast("fpext" if through == "double" else "fptrunc", through)
    elif source is PRED:
        value = value.select(value.function.constant(through, 1), 0)
    else:
        if is_rounded_twice and source.bits == 64:
            value = _shortened_to_odd(value, source)
        value = value.cast("sitofp" if source.kind == "signed" else "uitofp", through)
    return rounded(_rounded_to_odd(value) if is_rounded_twice else value, target)


def _shortened_to_odd(whole: Value, element: ElementType) -> Value:
    """An integer that an f64 can hold, and that rounds to a narrow float as `whole` does."""
    magnitude = whole.intrinsic("abs", extra=", i1 false") if element.kind == "signed" else whole
    lost = whole & LOST_IN_A_DOUBLE
    is_inexact = magnitude.compare("uge", EXACT_IN_A_DOUBLE) & lost.compare("ne", 0)
    return is_inexact.select((whole - lost) | LOST_IN_A_DOUBLE + 1, whole)


def _multiply_add(a: Value, b: Value, c: Value, element: ElementType) -> Value:
    if element.bits >= 32:
        return a.intrinsic("fma", b, c)
    # In f64 the product is exact. The sum is rounded to odd, so that it can be rounded again.
    a, b, c = (each.cast("fpext", "double") for each in (a, b, c))
    product = a * b
    total = product + c
    part_of_c = total - product
    error = (product - (total - part_of_c)) + (c - part_of_c)
    overshot = (error.bits() ^ total.bits()) >> (F64.bits - 1)
    odd = ((total.bits() - overshot) | 1).cast("bitcast", "double")
    return convert(error.compare("one", 0).select(odd, total), F64, element)


def _rounded_to_odd(wide: Value) -> Value:
    """To an f32 whose last bit is set if any were lost. Rounding that again is as rounding once."""
    narrow = wide.cast("fptrunc", "float")
    back = narrow.cast("fpext", "double")
    overshot = back.intrinsic("fabs").compare("ogt", wide.intrinsic("fabs"))
    towards_zero = narrow.bits() - overshot.cast("zext", "i32")
    bits = towards_zero | back.compare("one", wide).cast("zext", "i32")
    return bits.cast("bitcast", "float")


def _saturated(value: Value, target: ElementType) -> Value:
    # LLVM's saturating intrinsics go one lane at a time on x86.
    low, high = target.integer_range
    whole = value.cast("fptosi" if low else "fptoui", register_type(target))
    whole = value.compare("oge", high + 1).select(
        high, value.compare("ole", low).select(low, whole)
    )
    return value.compare("uno", value).select(0, whole)


def total_order_key(bits: Value) -> Value:
    """From a float's bits, a signed integer that orders as floats do in their total order."""
    all_ones_if_negative = bits.binary("ashr", bits_in(bits.scalar) - 1)
    # A negative float grows as its magnitude shrinks, so all its bits but the sign are flipped.
    return bits ^ (all_ones_if_negative >> 1)


def _compare(x: Value, y: Value, element: ElementType, direction: str, order: str) -> Value:
    if element.is_float and order == "PARTIAL":
        return x.compare("une" if direction == "NE" else "o" + direction.lower(), y)
    if order == "WEAK":
        # Adding zero makes +0 of -0.
        x, y = (each.compare("uno", each).select(math.nan, each + 0.0) for each in (x, y))
    if element.is_float:
        x, y = total_order_key(x.bits()), total_order_key(y.bits())
    sign = "s" if element.is_float or element.kind == "signed" else "u"
    return x.compare(("" if direction in ("EQ", "NE") else sign) + direction.lower(), y)


def _divide(x: Value, y: Value, sign: str, *, remainder: bool) -> Value:
    instruction = sign + ("rem" if remainder else "div")
    if y.number not in (None, 0, -1):
        return x.binary(instruction, y)
    # Both would trap. Dividing the least integer by 1 instead of -1 gives XLA's result.
    by_zero = y.compare("eq", 0)
    traps = by_zero
    if sign == "s":
        traps |= y.compare("eq", -1) & x.compare("eq", -(2 ** (bits_in(x.scalar) - 1)))
    return by_zero.select(x if remainder else -1, x.binary(instruction, traps.select(1, y)))


def _integer_power(x: Value, y: Value, sign: str) -> Value:
    lanes = max(x.lanes, y.lanes)
    is_negative = y.compare("slt" if sign == "s" else "ult", 0)

    def square(carried: Sequence[Value]) -> tuple[list[Value], Value]:
        product, base, rest = carried
        product = (rest & 1).compare("ne", 0).select(product * base, product)
        return [product, base * base, rest >> 1], rest.compare("ugt", 1).any()

    start = [x.like(1), x, is_negative.select(y & 1, y)]
    product = x.function.repeat([each.splat(lanes) for each in start], square)[0]
    return (is_negative & x.compare("ne", 1) & x.compare("ne", -1)).select(0, product)


def _shift(instruction: str, x: Value, amount: Value) -> Value:
    width = bits_in(x.scalar)
    if instruction == "ashr":
        return x.binary("ashr", amount.intrinsic("umin", width - 1))
    return amount.compare("ult", width).select(x.binary(instruction, amount), 0)


def _high_product(x: Value, y: Value, sign: str) -> Value:
    width = bits_in(x.scalar)
    a, b = (each.resize(f"i{2 * width}", signed=sign == "s") for each in (x, y))
    return (a * b >> width).cast("trunc", x.scalar)


def _reduce_precision(
    x: Value, exponent_bits: int, mantissa_bits: int, element: ElementType
) -> Value:
    if is_small_float(element):
        return nearest(_reduce_precision(x, exponent_bits, mantissa_bits, F32), element)
    mantissa, exponent = int(element.float_info.nmant), int(element.float_info.nexp)
    bits = to_memory(x, element).bits()
    sign = _without_low_bits(bits, element.bits - 1)
    magnitude = bits ^ sign
    if (dropped := mantissa - mantissa_bits) > 0:
        magnitude = _without_low_bits(_plus_half(magnitude, dropped), dropped)
    if exponent_bits < exponent:
        # The greatest exponents of the element's type, which is also its bias, and of the new one.
        bias, reach = 2 ** (exponent - 1) - 1, 2 ** (exponent_bits - 1) - 1
        biased, infinity = magnitude >> mantissa, (2**exponent - 1) << mantissa
        magnitude = biased.compare("ugt", bias + reach).select(infinity, magnitude)
        magnitude = biased.compare("ule", bias - reach).select(0, magnitude)
    reduced = from_memory((magnitude | sign).cast("bitcast", memory_type(element)), element)
    return x.compare("uno", x).select(x, reduced)


def _round_half_away(x: Value) -> Value:
    whole = x.intrinsic("trunc")
    step = x.like(1).intrinsic("copysign", x)
    return (x - whole).intrinsic("fabs").compare("oge", 0.5).select(whole + step, whole)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


_SHARED: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "negate": Value.__neg__,
    "and": Value.__and__,
    "or": Value.__or__,
    "xor": Value.__xor__,
    "not": Value.__invert__,
    "popcnt": _intrinsic("ctpop"),
    "count-leading-zeros": lambda x: x.intrinsic("ctlz", extra=", i1 false"),
    "shift-left": lambda x, y: _shift("shl", x, y),
    "shift-right-logical": lambda x, y: _shift("lshr", x, y),
    "shift-right-arithmetic": lambda x, y: _shift("ashr", x, y),
}
# These take `s` or `u` after the operands.
_INTEGER: dict[str, Callable[..., Value]] = {
    "abs": lambda x, sign: x.intrinsic("abs", extra=", i1 false") if sign == "s" else x,
    "sign": lambda x, sign: (x.intrinsic("smax", -1) if sign == "s" else x).intrinsic(
        f"{sign}min", 1
    ),
    "maximum": lambda x, y, sign: x.intrinsic(f"{sign}max", y),
    "minimum": lambda x, y, sign: x.intrinsic(f"{sign}min", y),
    "divide": lambda x, y, sign: _divide(x, y, sign, remainder=False),
    "remainder": lambda x, y, sign: _divide(x, y, sign, remainder=True),
    "power": _integer_power,
    "mulhi": _high_product,
}
# Their results need no rounding to a narrow type.
_EXACT_FLOAT: dict[str, Callable[..., Value]] = {
    "abs": _intrinsic("fabs"),
    "negate": Value.__neg__,
    "maximum": _intrinsic("maximum"),
    "minimum": _intrinsic("minimum"),
    "ceil": _intrinsic("ceil"),
    "floor": _intrinsic("floor"),
    "round-nearest-even": _intrinsic("roundeven"),
    "round-nearest-afz": _round_half_away,
    "sign": lambda x: x.compare("one", 0).select(x.like(1).intrinsic("copysign", x), x),
    "is-finite": lambda x: x.intrinsic("fabs").compare("olt", math.inf),
    "remainder": lambda x, y: functions.libm("fmod", x, y),
    "real": lambda x: x,
    "imag": lambda x: x.like(0),
}
# A small type may lack the whole number above its greatest, and may have no NaN.
_MAY_LEAVE_SMALL_TYPE = ("ceil", "floor", "round-nearest-even", "round-nearest-afz", "remainder")
_FLOAT: dict[str, Callable[..., Value]] = {
    "divide": Value.__truediv__,
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "exponential": functions.exp,
    "exponential-minus-one": functions.expm1,
    "log-plus-one": functions.log1p,
    "sine": functions.sin,
    "cosine": functions.cos,
    **{
        name: getattr(functions, name)
        for name in (
            "exp2",
            "log",
            "log2",
            "logistic",
            "tanh",
            "tan",
            "atan2",
            "asin",
            "acos",
            "sinh",
            "cosh",
            "asinh",
            "acosh",
            "atanh",
            "erf",
            "cbrt",
            "power",
        )
    },
}


# `apply` and the lowering deal with these themselves.
_SPECIAL = ("select", "clamp", "convert", "compare", "fma", "reduce-precision")


def has_arithmetic(op: HloOp) -> bool:
    """Whether `apply` knows this element-wise op. If not, the reference engine runs it."""
    element = op.operand_shapes[-1].element
    is_float = element.is_float
    if (
        isinstance(op, CompareOp)
        and op.float_order == "TOTAL"
        and is_float
        and not element.has_sign_bit
    ):
        return False
    tables = (_SPECIAL, _SHARED, *((_EXACT_FLOAT, _FLOAT) if is_float else (_INTEGER,)))
    return any(op.OPCODE in table for table in tables)


def apply(
    opcode: str,
    operands: Sequence[Value],
    source: ElementType,
    result: ElementType,
    options: Options,
) -> Value:
    """An element-wise op. `source` is the type of its last operand."""
    x = operands[0]
    match opcode:
        case "select":
            return x.select(*operands[1:])
        case "convert":
            return convert(x, source, result)
        case "bitcast-convert":
            return from_memory(to_memory(x, source).cast("bitcast", memory_type(result)), result)
        case "fma":
            return _multiply_add(x, operands[1], operands[2], result)
    match options:
        case Comparison(direction, order):
            return _compare(x, operands[1], source, direction, order)
        case Precision(exponent_bits, mantissa_bits):
            return _reduce_precision(x, exponent_bits, mantissa_bits, source)
        case Contraction.ALLOWED:
            return x.binary("fadd contract" if opcode == "add" else "fmul contract", operands[1])
    if source.is_float:
        if opcode in _EXACT_FLOAT:
            exact = _EXACT_FLOAT[opcode](*operands)
            if opcode in _MAY_LEAVE_SMALL_TYPE and is_small_float(result):
                return rounded(exact, result)
            # Adding zero makes +0 of a -0, which some types lack.
            return exact if result.has_sign_bit or result is PRED else exact + 0.0
        return rounded((_FLOAT.get(opcode) or _SHARED[opcode])(*operands), result)
    if source is PRED and opcode not in ("and", "or", "xor", "not"):
        wide = [operand.cast("zext", "i8") for operand in operands]
        total = _SHARED[opcode](*wide) if opcode in _SHARED else _INTEGER[opcode](*wide, "u")
        return total.compare("ne", 0)
    if opcode in _SHARED:
        return _SHARED[opcode](*operands)
    return _INTEGER[opcode](*operands, "s" if source.kind == "signed" else "u")
