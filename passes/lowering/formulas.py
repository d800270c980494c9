"""Arrays with Python's operators, so that an expansion reads as the formula that it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import SSAValue

from hlo_dialect.builder import Builder
from hlo_dialect.values.element_types import ElementType, element_type
from hlo_dialect.values.shapes import shape_of


@dataclass(frozen=True)
class Term:
    """An array. Each operator builds an element-wise op, and a number is broadcast to fit."""

    b: Builder
    value: SSAValue

    @property
    def element(self) -> ElementType:
        return shape_of(self.value).element

    def like(self, other: Operand) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.b, self.b.full(shape_of(self.value), other))

    def apply(self, opcode: str, *others: Operand, **named: object) -> Term:
        """`opcode` is the builder's name for the op."""
        operands = (self.like(other).value for other in others)
        return Term(self.b, getattr(self.b, opcode)(self.value, *operands, **named))

    def cast(self, element: ElementType) -> Term:
        return Term(self.b, self.b.cast(self.value, element))

    def __add__(self, other: Operand) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Term:
        return self.apply("multiply", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("divide", other)

    def __neg__(self) -> Term:
        return self.apply("negate")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __and__(self, other: Operand) -> Term:
        return self.apply("and_", other)

    def __or__(self, other: Operand) -> Term:
        return self.apply("or_", other)

    def __xor__(self, other: Operand) -> Term:
        return self.apply("xor", other)

    def __invert__(self) -> Term:
        return self.apply("not_")

    def __lshift__(self, other: Operand) -> Term:
        return self.apply("shift_left", other)

    def __rshift__(self, other: Operand) -> Term:
        return self.apply("shift_right_logical", other)

    def __lt__(self, other: Operand) -> Term:
        return self.apply("compare", other, direction="LT")

    def __gt__(self, other: Operand) -> Term:
        return self.apply("compare", other, direction="GT")

    def __ge__(self, other: Operand) -> Term:
        return self.apply("compare", other, direction="GE")

    def equals(self, other: Operand) -> Term:
        return self.apply("compare", other, direction="EQ")

    def has_sign_bit(self) -> Term:
        whole = shape_of(self.value).with_element(element_type(f"s{self.element.bits}"))
        return self.apply("bitcast_convert", shape=whole) < 0

    def with_sign_of(self, other: Term) -> Term:
        magnitude = abs(self)
        return where(other.has_sign_bit(), -magnitude, magnitude)


Operand: TypeAlias = Term | float


def where(condition: Term, if_true: Operand, if_false: Term) -> Term:
    return condition.apply("select", if_false.like(if_true), if_false)
