"""What a product's `algorithm` means for its values, after the StableHLO specification."""

from typing import NamedTuple

from hlo_dialect.values.element_types import BF16, F16, F32, ElementType


class Roundings(NamedTuple):
    """The type that the operands are rounded to, and the type of the sum. None is any.

    TF32 is not a type of HLO: it is f32 with `mantissa_bits`.
    """

    operands: ElementType | None = None
    total: ElementType | None = None
    mantissa_bits: int | None = None


_TF32_MANTISSA_BITS = 10
# These add up several narrow products to come near one in f32, so that is what we compute.
_IN_SEVERAL_PASSES = (
    "dot_bf16_bf16_f32_x3",
    "dot_bf16_bf16_f32_x6",
    "dot_bf16_bf16_f32_x9",
    "dot_tf32_tf32_f32_x3",
)
ALGORITHMS = {
    "unset": Roundings(),
    "dot_any_f8_any_f8_f32": Roundings(None, F32),
    "dot_any_f8_any_f8_f32_fast_accum": Roundings(None, F32),
    "dot_f16_f16_f16": Roundings(F16, F16),
    "dot_f16_f16_f32": Roundings(F16, F32),
    "dot_bf16_bf16_bf16": Roundings(BF16, BF16),
    "dot_bf16_bf16_f32": Roundings(BF16, F32),
    "dot_bf16_bf16_fp8x3": Roundings(BF16, F32),
    "dot_bf16_bf16_fp8x4": Roundings(BF16, F32),
    "dot_tf32_tf32_f32": Roundings(F32, F32, _TF32_MANTISSA_BITS),
    "dot_f32_f32_f32": Roundings(F32, F32),
    "dot_f64_f64_f64": Roundings(),
    **dict.fromkeys(_IN_SEVERAL_PASSES, Roundings(F32, F32)),
}
