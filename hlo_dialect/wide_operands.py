"""Replacing one operand of an op that has thousands, without copying all the others."""

from typing import Any

from xdsl.ir import Attribute, OpOperands, SSAValue, SSAValues

# An op with more operands than this, such as a concatenate or a tuple, is wide.
WIDE = 64


class _OperandList(list[SSAValue]):
    @property
    def types(self) -> tuple[Attribute, ...]:
        return tuple(value.type for value in self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return SSAValues(found) if isinstance(index, slice) else found


class WideOperands(OpOperands):
    """xDSL keeps operands in a tuple. On the first change, this puts a list in its place."""

    def __setitem__(self, position: int, operand: SSAValue) -> None:
        op = self._op
        operands: Any = op._operands
        if type(operands) is not _OperandList:
            operands = _OperandList(operands)
        operands[position].remove_use(op._operand_uses[position])
        operand.add_use(op._operand_uses[position])
        operands[position] = operand
        op._operands = operands

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpOperands) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))
