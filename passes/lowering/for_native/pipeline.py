"""All that is done to a module before the native engine compiles it."""

from __future__ import annotations

from functools import cache, partial

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.analysis.device_groups import is_device_transfer
from hlo_dialect.interpreters.native.kernels.kernel import has_scalar_code
from hlo_dialect.interpreters.native.llvm.target import Target
from hlo_dialect.interpreters.unknown_attributes import drop_unknown_attributes
from hlo_dialect.passes.editing.pattern_driver import PatternSet, apply_patterns, sweeper
from hlo_dialect.passes.fusion.defuser import defuse
from hlo_dialect.passes.fusion.fusion import FuseComputation
from hlo_dialect.passes.fusion.fusion_plan import Policy
from hlo_dialect.passes.lowering.batchnorm_expander import BatchNormExpander
from hlo_dialect.passes.lowering.complex_expander import ComplexExpander, has_complex_values
from hlo_dialect.passes.lowering.expansions import expand_algorithm, expand_shuffle
from hlo_dialect.passes.lowering.for_native import (
    complex_memory,
    jax_calls,
    products,
    solvers,
    sorts,
    tuning,
)
from hlo_dialect.passes.lowering.for_native.transforms import expand_fft
from hlo_dialect.passes.registry import run_passes
from hlo_dialect.passes.simplify.call_inliner import CallInliner
from hlo_dialect.passes.spmd.sharding_remover import remove_marker
from hlo_dialect.passes.trimming.stripping import DropAttributes, StripLayouts
from hlo_dialect.structure import clone_module

# On one device, running in order, these say nothing; they would only hold the passes back.
_IRRELEVANT = frozenset({"sharding", "frontend_attributes", "control_id", "control_predecessors"})
_EXPANDING = PatternSet(
    [
        *(remove_marker, defuse, expand_algorithm, expand_shuffle, expand_fft),
        *BatchNormExpander().patterns(),
        *solvers.RULES,
        *jax_calls.RULES,
    ]
)
# Loops are unrolled before `optimize` where they can be, so that it folds their constants.
_RESHAPING = PatternSet([*sorts.RULES, tuning.unroll_for_fusion])


def prepared(module: ModuleOp, target: Target) -> ModuleOp:
    """A copy of the module, optimised and fused as the native engine wants it."""
    module = clone_module(module)
    drop_unknown_attributes(module)
    # A send or recv has its peers in a frontend attribute.
    dropping = DropAttributes(_IRRELEVANT, lambda value: is_device_transfer(value.owner))
    apply_patterns(module, [dropping], repeat=False)
    run_passes(module, [StripLayouts(), CallInliner(force=True)])
    sweeper(module, _EXPANDING)()
    if is_complex := has_complex_values(module):
        ComplexExpander().run(module)
    sweeper(module, _RESHAPING)()
    # By name: mypy crashes if the matchers' users join the import cycle through `__init__`.
    run_passes(module, "optimize")
    if is_complex:
        # That may have moved a view from the two parts of a complex array to the whole.
        ComplexExpander().run(module)
    apply_patterns(module, _suiting_kernels(target))
    policy = Policy(is_fusible=partial(has_scalar_code, target=target))
    apply_patterns(module, [FuseComputation(policy)], repeat=False)
    return module


@cache
def _suiting_kernels(target: Target) -> PatternSet:
    return PatternSet([*tuning.RULES, *products.rules_for(target), *complex_memory.RULES])
