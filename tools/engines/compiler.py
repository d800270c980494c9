"""`hlo.compile`: the pipeline that leads to the native engine."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from hlo_dialect import ops
from hlo_dialect.analysis.device_groups import is_device_transfer
from hlo_dialect.analysis.dynamic_dims import is_dynamic
from hlo_dialect.computations import entry, terminator
from hlo_dialect.errors import HloError, HloWarning, require
from hlo_dialect.interpreters.budget import check_arrays_fit, check_limits
from hlo_dialect.interpreters.devices.running import on_devices
from hlo_dialect.interpreters.native.kernels.kernel import has_scalar_code
from hlo_dialect.interpreters.native.llvm.target import Target, host_target
from hlo_dialect.interpreters.native.runtime.engine import Executable
from hlo_dialect.interpreters.reference.engine import interpreted
from hlo_dialect.interpreters.unknown_attributes import drop_unknown_attributes
from hlo_dialect.passes.editing.pattern_driver import PatternSet, apply_patterns
from hlo_dialect.passes.fusion.defuser import defuse
from hlo_dialect.passes.fusion.fusion import FuseComputation
from hlo_dialect.passes.fusion.fusion_plan import Policy
from hlo_dialect.passes.lowering import native_preparation
from hlo_dialect.passes.lowering.batchnorm_expander import BatchNormExpander
from hlo_dialect.passes.lowering.expansions import expand_algorithm, expand_shuffle
from hlo_dialect.passes.registry import run_passes
from hlo_dialect.passes.simplify.call_inliner import CallInliner
from hlo_dialect.passes.spmd.sharding_remover import remove_marker
from hlo_dialect.passes.trimming.stripping import DropAttributes, StripLayouts
from hlo_dialect.structure import clone_module, collector_paused
from hlo_dialect.tools.xla.symbolic_shapes import has_symbolic_shapes, loaded_for_each_size
from hlo_dialect.xdsl_private import nested_ops

if TYPE_CHECKING:
    from hlo_dialect.tools.engines.dynamic_compiler import PaddedModule

# On one device, running in order, these say nothing; they would only hold the passes back.
_IRRELEVANT = frozenset({"sharding", "frontend_attributes", "control_id", "control_predecessors"})
_EXPANDING = PatternSet(
    [remove_marker, defuse, expand_algorithm, expand_shuffle, *BatchNormExpander().patterns()]
)
_PREPARING = PatternSet(native_preparation.RULES)


def prepared(module: ModuleOp, target: Target | None = None) -> ModuleOp:
    """A copy of the module, optimised and fused as the native engine wants it."""
    module = clone_module(module)
    drop_unknown_attributes(module)
    # A send or recv has its peers in a frontend attribute.
    dropping = DropAttributes(_IRRELEVANT, lambda value: is_device_transfer(value.owner))
    apply_patterns(module, [dropping], repeat=False)
    run_passes(module, [StripLayouts(), CallInliner(force=True)])
    apply_patterns(module, _EXPANDING)
    # By name: mypy crashes if the matchers' users join the import cycle through `__init__`.
    run_passes(module, "optimize")
    apply_patterns(module, _PREPARING)
    policy = Policy(is_fusible=partial(has_scalar_code, target=target or host_target()))
    apply_patterns(module, [FuseComputation(policy)], repeat=False)
    return module


def _is_hlo_alone(module: ModuleOp) -> bool:
    return len(terminator(entry(module)).operands) == 1 and all(
        isinstance(op, ops.HloOp | FuncOp) or op.next_op is None for op in nested_ops(module)
    )


def executable_for(
    module: ModuleOp, **options: Any
) -> tuple[Executable, Callable[..., Any]] | None:
    """The machine code, and what calls it as the module is called. None if there can be none."""
    if not _is_hlo_alone(module):
        _warn_of_interpreting("it has ops of other dialects, or several results")
        return None
    check_arrays_fit(module)
    with collector_paused():
        if not is_dynamic(module):
            executable = Executable(prepared(module), **options)
            return executable, executable
        try:
            padded = _padded(module)
        except HloError as error:
            _warn_of_interpreting(error.message)
            return None
        executable = Executable(prepared(padded.module), **options)
        return executable, partial(padded.call, executable)


def _warn_of_interpreting(reason: str) -> None:
    warnings.warn(f"the reference engine will run this module: {reason}", HloWarning, 7)


def _padded(module: ModuleOp) -> PaddedModule:
    # Not at the top: most modules are static.
    from hlo_dialect.tools.engines.dynamic_compiler import PaddedModule

    return PaddedModule(module)


def compile(
    module: ModuleOp,
    *,
    devices: int | None = None,
    max_steps: int | None = None,
    max_memory: int | None = None,
) -> Callable[..., Any]:
    """A function that runs the module as machine code. The module is left as it was.

    With `devices`, so many run it, and every array has a leading dimension with one for each.
    `max_steps` bounds the trips of all loops in a call, and `max_memory` the bytes in use.
    """
    limits = {"max_steps": max_steps, "max_memory": max_memory}
    check_limits(**limits)
    return on_devices(module, lambda each: _for_one_device(each, **limits), devices)


def _for_one_device(module: ModuleOp, **limits: int | None) -> Callable[..., Any]:
    if has_symbolic_shapes(module):
        return loaded_for_each_size(module, lambda sized: compile(sized, **limits))
    native = executable_for(module, **limits)
    return native[1] if native else interpreted(clone_module(module), **limits)


def prepared_for_listing(module: ModuleOp, target: Target) -> ModuleOp:
    require(_is_hlo_alone(module), "only a module of HLO ops, with one result, has machine code")
    return prepared(_padded(module).module if is_dynamic(module) else module, target)
