"""The kinds of kernel. To add one, write its planner in a file of its own and list it here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo_dialect.interpreters.native.kernels.fourier import plan_transform
from hlo_dialect.interpreters.native.kernels.kernel import Kernel
from hlo_dialect.interpreters.native.kernels.lapack import plan_lapack
from hlo_dialect.interpreters.native.kernels.loop_nests import plan_loop_nests
from hlo_dialect.interpreters.native.kernels.products import plan_product
from hlo_dialect.interpreters.native.kernels.small_systems import plan_small_system
from hlo_dialect.interpreters.native.kernels.sorting import plan_sort
from hlo_dialect.interpreters.native.kernels.special_functions import plan_special_function
from hlo_dialect.interpreters.native.kernels.top_k import plan_top_k
from hlo_dialect.interpreters.native.steps import Step

# Each gives the steps for a kernel, or None if it is not of its kind. The most general is last.
PLANNERS: tuple[Callable[[Kernel], Sequence[Step] | None], ...] = (
    plan_top_k,
    plan_sort,
    plan_transform,
    plan_small_system,
    plan_lapack,
    plan_special_function,
    plan_product,
    plan_loop_nests,
)


def plan_kernel(kernel: Kernel) -> Sequence[Step] | None:
    """None if only the reference engine can run it."""
    return next(filter(None, (planner(kernel) for planner in PLANNERS)), None)
