"""Instructions that multiply the narrow elements in two 32-bit *words*, and sum the products."""

from __future__ import annotations

from typing import NamedTuple

from hlo_dialect.interpreters.native.llvm.assembler import Value, bits_in
from hlo_dialect.interpreters.native.llvm.target import Target
from hlo_dialect.values.element_types import ElementType

WORD_BITS = 32


class WordProduct(NamedTuple):
    intrinsic: str
    # LLVM's type for an element, and the HLO type of the instruction's first operand.
    scalar: str
    first: str
    accumulates: bool = True

    def multiply_add(self, x: Value, y: Value, total: Value) -> Value:
        function, lanes = total.function, total.lanes * WORD_BITS // bits_in(self.scalar)
        narrow = (
            function.emit(self.scalar, lanes, f"bitcast {v} to <{lanes} x {self.scalar}>")
            for v in (x, y)
        )
        operands = ", ".join(map(str, [total, *narrow] if self.accumulates else narrow))
        result = function.emit(
            total.scalar, total.lanes, f"call {total.type} @llvm.x86.{self.intrinsic}({operands})"
        )
        return result if self.accumulates else total + result


def word_product(
    lhs: ElementType, rhs: ElementType, total: ElementType, target: Target
) -> WordProduct | None:
    types, features = (*sorted((lhs.name, rhs.name)), total.name), target.features
    # A CPU with AMX runs this instruction no faster than two multiply-adds in f32.
    if types == ("bf16", "bf16", "f32") and "avx512bf16" in features and "amx-bf16" not in features:
        return WordProduct("avx512bf16.dpbf16ps.512", "bfloat", "bf16")
    if types == ("s8", "u8", "s32") and "avx512vnni" in features:
        return WordProduct("avx512.vpdpbusd.512", "i8", "u8")
    if types == ("s16", "s16", "s32") and "avx2" in features:
        intrinsic = "avx512.pmaddw.d.512" if "avx512vl" in features else "avx2.pmadd.wd"
        return WordProduct(intrinsic, "i16", "s16", accumulates=False)
    return None
