"""The ops of the dialect, one for each HLO opcode, and the bases of their families."""

from typing import TYPE_CHECKING

import hlo_dialect.pickling
from hlo_dialect.ops.asynchronous import *
from hlo_dialect.ops.base import OPS_BY_OPCODE
from hlo_dialect.ops.base import HloOp as HloOp
from hlo_dialect.ops.base import ReturnOp as ReturnOp
from hlo_dialect.ops.batch_norm import *
from hlo_dialect.ops.collectives import *
from hlo_dialect.ops.control_flow import *
from hlo_dialect.ops.elementwise import *
from hlo_dialect.ops.indexing import *
from hlo_dialect.ops.linear_algebra import *
from hlo_dialect.ops.movement import *
from hlo_dialect.ops.random import *
from hlo_dialect.ops.reductions import *
from hlo_dialect.ops.transfers import *
from hlo_dialect.ops.values import *

# Every op is public. Of the other classes, only these are.
_PUBLIC_BASES = (
    "BatchNormOp BinaryOp CollectiveOp CommutativeOp DotLikeOp ElementwiseOp HloOp IdentityOp "
    "LoopOp ReducingOp ReturnOp UnaryOp"
)
if not TYPE_CHECKING:
    __all__ = sorted([*_PUBLIC_BASES.split(), *(op.__name__ for op in OPS_BY_OPCODE.values())])
