"""The native engine's scalar code, in `arith` and `math`.

Its arithmetic says what HLO means where LLVM leaves a result undefined, and `arith` has LLVM's
instructions under other names. So this gives that code values which write MLIR.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xdsl.dialects import arith, math, scf
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, IntegerType
from xdsl.ir import Attribute, Operation, SSAValue

from hlo_dialect.interpreters.native.llvm.assembler import Carried, Function, Operand, Value
from hlo_dialect.passes.lowering.linalg.code import INDEX, Code, scalar_type
from hlo_dialect.values.element_types import ARRAY_TYPES, F16, F32, F64, ElementType

_LLVM_NAMES = {F16: "half", F32: "float", F64: "double"}
_TYPES: dict[str, Attribute] = {"index": INDEX} | {
    _LLVM_NAMES.get(each, each.name): scalar_type(each)
    for each in ARRAY_TYPES.values()
    if each.is_inexact
}
_NAMES = {mlir_type: name for name, mlir_type in _TYPES.items()}
_OPS: dict[str, Any] = {
    op.name.partition(".")[2]: op for op in (*arith.Arith.operations, *math.Math.operations)
}
# LLVM's instructions and intrinsics, where they have another name.
_ON_FLOATS = {
    **{name + "add": "addf" for name in ("", "f")},
    **{name + "sub": "subf" for name in ("", "f")},
    **{name + "mul": "mulf" for name in ("", "f")},
    **{"fdiv": "divf", "fabs": "absf", "maximum": "maximumf", "minimum": "minimumf"},
    **{"fpext": "extf", "fptrunc": "truncf"},
}
_ON_INTEGERS = {
    **{name: name + "i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl", "trunc")},
    **{s + name: f"{name}{s}i" for s in "su" for name in ("div", "rem", "min", "max")},
    **{"lshr": "shrui", "ashr": "shrsi", "sext": "extsi", "zext": "extui"},
}


def name_of(element: ElementType) -> str:
    """LLVM's name for the type, if it has one."""
    return _LLVM_NAMES.get(element, element.name) if element.is_inexact else f"i{element.bits}"


def _type_named(name: str) -> Any:
    return _TYPES.get(name) or IntegerType(int(name.removeprefix("i")))


class Scalar(Value):
    """A constant has no SSA value until something reads it."""

    function: Body

    def __init__(
        self, body: Body, scalar: str, ssa: SSAValue | None, number: float | None = None
    ) -> None:
        super().__init__(body, scalar, 1, "", number)
        self.ssa = ssa

    @property
    def is_float(self) -> bool:
        return isinstance(_type_named(self.scalar), AnyFloat)

    def _op_type(self, llvm_name: str) -> Any:
        return _OPS[(_ON_FLOATS if self.is_float else _ON_INTEGERS).get(llvm_name, llvm_name)]

    def binary(self, instruction: str, other: Operand, result: str | None = None) -> Value:
        # Flags may follow the name. To drop them is always allowed.
        return self.intrinsic(instruction.split()[0], other)

    def intrinsic(self, name: str, *others: Operand, extra: str = "") -> Value:
        if name == "abs" and not self.is_float:
            # Some lowerings take `math.absi` of the least integer as undefined.
            return self.intrinsic("smax", -self)
        return self.function.make(self._op_type(name), self, *map(self.like, others))

    def compare(self, predicate: str, other: Operand) -> Value:
        op_type = arith.CmpfOp if self.is_float else arith.CmpiOp
        return self.function.make(op_type, self, self.like(other), predicate)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        return self.function.make(arith.SelectOp, self, model.like(if_true), model.like(if_false))

    def cast(self, instruction: str, scalar: str) -> Value:
        if scalar == self.scalar:
            return self
        return self.function.make(self._op_type(instruction), self, _type_named(scalar))

    def bits(self) -> Value:
        return self.cast("bitcast", f"i{_type_named(self.scalar).bitwidth}")

    def __neg__(self) -> Value:
        return self.function.make(arith.NegfOp, self) if self.is_float else 0 - self


class Body(Function):
    """Scalar code in one block."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self.code = code
        self._constants: dict[tuple[str, str], SSAValue] = {}

    def emit(self, scalar: str, lanes: int, instruction: str) -> Value:
        raise NotImplementedError(f"MLIR has no place for LLVM's {instruction}")

    def scalar(self, ssa: SSAValue) -> Value:
        return Scalar(self, _NAMES.get(ssa.type) or str(ssa.type), ssa)

    def constant(self, scalar: str, number: float) -> Value:
        return Scalar(self, scalar, None, number)

    def ssa(self, value: Value) -> SSAValue:
        assert isinstance(value, Scalar)
        if value.ssa is not None:
            return value.ssa
        assert value.number is not None
        # By its spelling, which tells the zeros apart.
        key = value.scalar, str(float(value.number) if value.is_float else value.number)
        if key not in self._constants:
            of = _type_named(value.scalar)
            attribute: Any = (
                FloatAttr(float(value.number), of)
                if value.is_float
                else IntegerAttr(int(value.number), of)
            )
            self._constants[key] = self.code.result(arith.ConstantOp(attribute))
        return self._constants[key]

    def make(self, op_type: Callable[..., Operation], *arguments: object) -> Value:
        given = [self.ssa(each) if isinstance(each, Value) else each for each in arguments]
        return self.scalar(self.code.result(op_type(*given)))

    def repeat(self, initial: Carried, body: Callable[[Carried], tuple[Carried, Value]]) -> Carried:
        start = [self.ssa(each) for each in initial]
        types, outer, constants = [each.type for each in start], self.code, self._constants

        def trip(code: Code, *carried: SSAValue) -> Operation:
            self.code, self._constants = code, dict(constants)
            updated, again = body([self.scalar(each) for each in carried])
            return scf.ConditionOp(self.ssa(again), *map(self.ssa, updated))

        before = outer.region(types, trip)
        after = outer.region(types, lambda _, *carried: scf.YieldOp(*carried))
        self.code, self._constants = outer, constants
        loop = outer.insert(scf.WhileOp(start, types, before, after))
        return [self.scalar(each) for each in loop.results]
