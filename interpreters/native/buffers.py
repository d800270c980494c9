"""The memory that a compiled program works on."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from hlo_dialect.ops import HloOp
from hlo_dialect.values.element_types import Array


class Home(Enum):
    ARENA = auto()
    ARGUMENT = auto()
    CONSTANT = auto()
    RESULT = auto()
    TABLE = auto()  # A field of the run's own table.


@dataclass(eq=False)
class Buffer:
    """One array's worth of row-major memory. Copies between buffers are merged away later."""

    nbytes: int
    home: Home = Home.ARENA
    # The instruction that it is for, to name in messages.
    op: HloOp | None = None
    data: Array | None = None
    # The bytes of the one element of a constant whose elements are all alike.
    splat: bytes | None = None

    @staticmethod
    def constant(data: Array, splat: bytes | None = None) -> Buffer:
        return Buffer(data.nbytes, Home.CONSTANT, None, data, splat)

    @property
    def is_read_only(self) -> bool:
        return self.home in (Home.ARGUMENT, Home.CONSTANT, Home.TABLE)
