"""Producer-consumer fusion."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block
from xdsl.pattern_rewriter import PatternRewriter

from hlo_dialect import ops
from hlo_dialect.passes.base import HloPass
from hlo_dialect.passes.editing.pattern_driver import apply_patterns
from hlo_dialect.passes.editing.rewriting import ComputationPattern, erase_if_dead
from hlo_dialect.passes.fusion.fusing import build_fusion
from hlo_dialect.passes.fusion.fusion_plan import Policy, plan_fusions


@dataclass(frozen=True)
class FuseComputation(ComputationPattern):
    policy: Policy

    def rewrite(self, block: Block, rewriter: PatternRewriter) -> None:
        if not isinstance(block.parent_op(), FuncOp | ops.LoopOp | ops.ConditionalOp):
            return
        # Last first, so that an op is copied into its consumers before a fusion replaces it.
        groups = plan_fusions(block, self.policy)
        for group in groups:
            build_fusion(
                group.members[::-1], group.outputs, group.fusion_kind, rewriter, flatten=True
            )
        erase_if_dead((op for group in groups for op in group.members), rewriter)


@dataclass(frozen=True)
class Fusion(HloPass):
    """Fuses producers into their consumers, as loop, input (reduce) and output (dot) fusions.

    With `may_duplicate`, a cheap producer is copied into each of several consumers. With
    `multi_output`, one that others need too becomes a further result of its first consumer.
    """

    name = "fusion"

    may_duplicate: bool = True
    multi_output: bool = True

    def run(self, module: ModuleOp) -> bool:
        policy = Policy(self.may_duplicate, self.multi_output)
        return apply_patterns(module, [FuseComputation(policy)], repeat=False)
