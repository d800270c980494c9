"""The walk that makes a module static, apart from what is done at the entry's two ends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from hlo_dialect import ops
from hlo_dialect.analysis.dynamic_dims import (
    PAD_TO_STATIC,
    RESIZING,
    SLICE_TO_DYNAMIC,
    has_dynamic_type,
    is_dynamic,
)
from hlo_dialect.builder import Builder
from hlo_dialect.computations import (
    entry,
    nested_blocks,
    nested_ops,
    set_note,
    terminator,
    update_signature,
)
from hlo_dialect.errors import HloError
from hlo_dialect.ops.base import blame, defining_op, instructions
from hlo_dialect.ops.control_flow import TOP_K
from hlo_dialect.passes.dynamic.dynamic_inference import SIZES_NOTE
from hlo_dialect.passes.dynamic.dynamic_padder import indexing, movement, reductions  # noqa: F401
from hlo_dialect.passes.dynamic.dynamic_padder.masking import Masking, Masks, rule_for
from hlo_dialect.passes.dynamic.parameters import lower_bindings
from hlo_dialect.passes.dynamic.sizes.inference import Inference
from hlo_dialect.passes.dynamic.sizes.rules import RuleBuilder
from hlo_dialect.passes.dynamic.sizes.sizes import SizePath, Sizes
from hlo_dialect.passes.editing.rewriting import Rewrite, Rule, erase_if_dead
from hlo_dialect.passes.lowering.batchnorm_expander import expand_grad, expand_training
from hlo_dialect.passes.lowering.bitcast_expander import BitcastExpander
from hlo_dialect.structure import collector_paused
from hlo_dialect.values.literals import Literal
from hlo_dialect.values.shapes import Shape, shape_of

# These have no place in a static module, whatever their operands are.
SIZE_OPS = (ops.GetDimensionSizeOp, *RESIZING)
_EXPANSIONS: dict[type[ops.HloOp], Rule] = {
    ops.BatchNormTrainingOp: expand_training,
    ops.BatchNormGradOp: expand_grad,
}


class Padder:
    """A subclass decides how sizes get into the entry, and out of it."""

    def __init__(self, inference: Inference) -> None:
        """`inference` has yet to run."""
        self._inference, self.module = inference, inference.module
        self.entry = entry(self.module)
        # Ops outside the module. They read each size, so that none is erased before its time.
        self._pins: list[ops.HloOp] = []

    def give_result(self, b: Masks, value: SSAValue, declared: Shape, sizes: Sizes) -> SSAValue:
        """What the entry is to return in the place of a dynamic result."""
        raise NotImplementedError

    def take_sizes(
        self, declared: Mapping[int, Shape], paths: Sequence[SizePath]
    ) -> list[SSAValue]:
        """A value for each of these sizes of the parameters, which were `declared` dynamic."""
        raise NotImplementedError

    def run(self) -> None:
        with collector_paused():
            if is_dynamic(self.module):
                lower_bindings(self.entry)
                BitcastExpander().run(self.module)
            inference, last = self._inference.run(), terminator(self.entry)
            measured = inference.parameter_sizes
            declared = {path[0]: shape_of(self.entry.args[path[0]]) for path in measured}
            results = {
                x: shape_of(x) for x in last.operands if x in inference.table or has_dynamic_type(x)
            }
            kept = {size.owner for size in measured.values()}
            pending = [op for op in nested_ops(self.module) if op not in kept]
            self._pin(inference.table)
            self._pins.append(ops.TupleOp(*results))
            for block in nested_blocks(self.module):
                _make_types_static(block)
            b = Masks(Builder.before(last).insert)
            given = {x: self.give_result(b, x, s, inference.sizes(x)) for x, s in results.items()}
            last.operands = [given.get(x, x) for x in last.operands]
            # Last to first, so that the operands and sizes of an op are still those inferred.
            while pending:
                if isinstance(op := pending.pop(), ops.HloOp) and op.parent is not None:
                    pending += self._pad(op)
            taken = self.take_sizes(declared, list(measured))
            for old, new in zip(measured.values(), taken, strict=True):
                old.replace_all_uses_with(new)
            update_signature(self.entry)
            spare = [*measured.values(), *(value for pin in self._pins for value in pin.args)]
            for pin in self._pins:
                pin.drop_all_references()
            erase_if_dead(map(defining_op, spare), PatternRewriter(last))

    def _pin(self, values: Iterable[SSAValue]) -> None:
        sizes = (size for value in values for size in self._inference.dynamic(value).values())
        held = dict.fromkeys(x for size in sizes for x in (size.base, size.held) if x is not None)
        self._pins.append(ops.TupleOp(*held))

    def _pad(self, op: ops.HloOp) -> list[ops.HloOp]:
        """Gives the new ops that need padding in their turn."""
        inference = self._inference
        has_sizes = any(value in inference.table for value in (*op.args, op.result))
        rule: Callable[..., SSAValue | None] | None = (
            self._custom_call if isinstance(op, ops.CustomCallOp) else rule_for(op)
        )
        if has_sizes and type(op) in _EXPANSIONS:
            return self._expand(op)
        if rule and (has_sizes or isinstance(op, SIZE_OPS)):
            rewrite = Rewrite(op)
            b = Masking(rewrite, inference.sizes(op.result))
            try:
                value = rule(op, b, *inference.operand_sizes(op, b))
            except HloError as error:
                raise blame(op, HloError(error.message)) from None
            rewrite.finish(None if value is op.result else value)
        return []

    def _expand(self, op: ops.HloOp) -> list[ops.HloOp]:
        inference, rewrite = self._inference, Rewrite(op)
        b = RuleBuilder(Builder.before(op).insert, None)
        # Copies that have the agreed sizes, since the expansion takes the operands one by one.
        for position, sizes in enumerate(inference.operand_sizes(op, b)):
            if sizes != inference.sizes(op.args[position]):
                op.operands[position] = b.copy(op.args[position])
                inference.record(op.args[position], sizes, b)
        self._pin(op.args)
        rewrite.finish(_EXPANSIONS[type(op)].function(op, rewrite))
        created = [new for new in rewrite.created if new.parent is not None]
        for new in created:
            inference.follow(new, RuleBuilder(Builder.before(new).insert, None))
        self._pin(new.result for new in created)
        return created

    def _custom_call(self, op: ops.CustomCallOp, b: Masking, *operands: Sizes) -> SSAValue | None:
        target = op.custom_call_target
        if target in self._inference.handlers:
            return b.redone(*map(b.zeroed, op.args, operands))
        if target == PAD_TO_STATIC:
            return b.tuple(b.zeroed(op.args[0], operands[0]), *map(b.value, operands[0]))
        if target == SLICE_TO_DYNAMIC:
            return b.zeroed(op.args[0], operands[0])
        return reductions.top_k(op, b, *operands) if target == TOP_K else None


def _make_types_static(block: Block) -> None:
    for value in (*block.args, *(op.result for op in instructions(block))):
        if has_dynamic_type(value):
            value._type = shape_of(value).at_bounds().type
            set_note(value, SIZES_NOTE, None)
            if isinstance(op := value.owner, ops.ConstantOp):
                op.literal = _at_bounds(op.literal)
    if block.last_op is not None:
        update_signature(block)


def _at_bounds(literal: Literal) -> Literal:
    elements = tuple(map(_at_bounds, literal.elements))
    return Literal(literal.shape.at_bounds(), literal.data, elements)
