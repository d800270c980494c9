"""Applying patterns to a module: xDSL's walker, with an index of what each op could match."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriterListener,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint

from hlo_dialect.analysis.dynamic_dims import is_dynamic
from hlo_dialect.computations import (
    nested_ops,
)
from hlo_dialect.matchers import producer_of
from hlo_dialect.passes.analysis.static_ops import surely_static_ops
from hlo_dialect.passes.editing.rewriting import Rule
from hlo_dialect.structure import collector_paused
from hlo_dialect.wide_operands import WIDE

_INDEXED_OPERANDS = 3


def _needs_static_shapes(pattern: RewritePattern) -> bool:
    return getattr(pattern, "NEEDS_STATIC_SHAPES", False)


def _apply_first(
    patterns: Iterable[RewritePattern], op: Operation, rewriter: PatternRewriter
) -> None:
    for pattern in patterns:
        pattern.match_and_rewrite(op, rewriter)
        if rewriter.has_done_action:
            return


class PatternSet(RewritePattern):
    """Tries patterns in order until one acts.

    It looks them up by the types of the op and of its first operands' ops, and remembers what it
    found, so a set that is kept costs next to nothing for an op that no pattern is for.
    """

    def __init__(self, patterns: Sequence[RewritePattern]) -> None:
        self._patterns = patterns
        self.needs_static_shapes = any(map(_needs_static_shapes, patterns))
        self._by_type: dict[type[Operation], list[RewritePattern]] = {}
        self._by_producers: dict[tuple[object, ...], list[RewritePattern]] = {}

    def patterns_for(self, op_type: type[Operation]) -> list[RewritePattern]:
        if op_type not in self._by_type:
            self._by_type[op_type] = [
                pattern
                for pattern in self._patterns
                if issubclass(op_type, getattr(pattern, "op_types", Operation))
            ]
        return self._by_type[op_type]

    def candidates(self, op: Operation) -> list[RewritePattern]:
        producers = list(map(producer_of, islice(op._operands, _INDEXED_OPERANDS)))
        found = self._by_producers.get(key := (type(op), *producers))
        if found is None:
            narrowed = (
                each.narrowed_to(type(op), producers) if isinstance(each, Rule) else each
                for each in self.patterns_for(type(op))
            )
            found = self._by_producers[key] = [each for each in narrowed if each is not None]
        return found

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        _apply_first(self.candidates(op), op, rewriter)


class _Walker(PatternRewriteWalker):
    """Visits only the ops that some pattern is for."""

    pattern: PatternSet
    # The module, if it has dynamic dimensions that some pattern must be kept from.
    dynamic_module: ModuleOp | None = None

    def _populate_worklist(self, op: Operation | Region | Block) -> None:
        assert isinstance(op, Region)
        for candidate in reversed(nested_ops(op.block)):
            if self.pattern.patterns_for(type(candidate)):
                self._worklist.push(candidate)

    def _draining_worklist(self) -> Iterator[Operation]:
        """Wide ops come last, or each would be matched again for each operand that changes."""
        wide: dict[Operation, None] = {}
        while self._worklist or wide:
            if not self._worklist:
                del wide[op := next(iter(wide))]
                yield op
            elif len((op := self._worklist.pop())._operands) > WIDE:
                wide[op] = None
            else:
                yield op

    def _process_worklist(self, listener: PatternRewriterListener) -> bool:
        # xDSL's loop would set the rewriter up for every op, which costs more than the lookup.
        changed, rewriter = False, None
        static = surely_static_ops(self.dynamic_module) if self.dynamic_module else None
        for op in self._draining_worklist():
            if op.parent is None or not (patterns := self.pattern.candidates(op)):
                continue
            if static is not None and op not in static:
                patterns = [each for each in patterns if not _needs_static_shapes(each)]
            if rewriter is None:
                rewriter = PatternRewriter(op)
                rewriter.extend_from_listener(listener)
            rewriter.has_done_action, rewriter.name_hint = False, None
            rewriter.current_operation, rewriter.insertion_point = op, InsertPoint.before(op)
            try:
                _apply_first(patterns, op, rewriter)
            except Exception as error:
                op.emit_error(f"Error while applying pattern: {error}", error)
            changed |= rewriter.has_done_action
        return changed


def apply_patterns(
    module: ModuleOp, patterns: Sequence[RewritePattern] | PatternSet, *, repeat: bool = True
) -> bool:
    """Apply the patterns until none matches, or with `repeat=False` once to each op."""
    with collector_paused():
        return _walker(module, patterns, repeat).rewrite_module(module)


def sweeper(module: ModuleOp, patterns: PatternSet) -> Callable[[], bool]:
    """A function that applies the patterns to each op, and to what that makes or changes.

    Unlike `apply_patterns` it does not start again, so the caller can do other work in between.
    """
    walker = _walker(module, patterns, True)
    listener = walker._get_rewriter_listener()

    def sweep() -> bool:
        walker._populate_worklist(module.body)
        return walker._process_worklist(listener)

    return sweep


def _walker(
    module: ModuleOp, patterns: Sequence[RewritePattern] | PatternSet, repeat: bool
) -> _Walker:
    pattern = patterns if isinstance(patterns, PatternSet) else PatternSet(patterns)
    walker = _Walker(pattern, apply_recursively=repeat)
    if pattern.needs_static_shapes and is_dynamic(module):
        walker.dynamic_module = module
    return walker
