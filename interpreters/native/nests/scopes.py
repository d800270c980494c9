"""The values that are at hand at one place in a kernel, and the code that makes more of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hlo_dialect.analysis.affine import Atom, Index, Quotient, Runtime, Var, vars_of
from hlo_dialect.interpreters.native.buffers import Buffer
from hlo_dialect.interpreters.native.llvm import arithmetic
from hlo_dialect.interpreters.native.llvm.assembler import Function, Value
from hlo_dialect.interpreters.native.nests.expressions import Graph, Node, Store
from hlo_dialect.interpreters.native.nests.schedule import Loop
from hlo_dialect.values.element_types import PRED

# What a load reads instead when its guard fails: room for the widest vector.
_ZEROS = "@zeros = private constant [2048 x i8] zeroinitializer, align 64\n"
# Up to this stride, loading the gaps too and dropping them beats loading lane by lane.
_WIDEST_SHUFFLE = 4


@dataclass
class Scope:
    function: Function
    graph: Graph
    pointer: Callable[[Buffer], Value]
    fold: Callable[[Scope, Node], Sequence[Value]]
    # Outermost first. The vector variable holds the index of the first lane.
    counters: dict[Var, Value] = field(default_factory=dict)
    vector: Var | None = None
    lanes: int = 1
    values: dict[Node, Value] = field(default_factory=dict)
    folded: dict[Node, Sequence[Value]] = field(default_factory=dict)
    atoms: dict[Atom, Value] = field(default_factory=dict)
    # Where an earlier pass over a row left a costly node's values.
    rows: dict[tuple[Node, Loop], Value] = field(default_factory=dict)

    def without(self, variables: Sequence[Var]) -> Scope:
        """A nested scope that forgets `variables`, for a loop that is to bind them anew."""
        hidden = frozenset(variables)
        return replace(
            self,
            counters={var: value for var, value in self.counters.items() if var not in hidden},
            vector=None if self.vector in hidden else self.vector,
            values={
                node: value for node, value in self.values.items() if hidden.isdisjoint(node.vars)
            },
            folded={
                node: value for node, value in self.folded.items() if hidden.isdisjoint(node.vars)
            },
            atoms={
                atom: value
                for atom, value in self.atoms.items()
                if hidden.isdisjoint(vars_of(atom))
            },
            rows={
                key: row
                for key, row in self.rows.items()
                if hidden.isdisjoint(key[0].vars - set(key[1].vars))
            },
        )

    def inside(self, loop: Loop, counter: Value, lanes: int | None) -> Scope:
        """The scope of one trip; `lanes` is given for the vector loop."""
        scope = self.without(loop.vars)
        scope.counters |= dict.fromkeys(loop.merged, counter.like(0)) | {loop.var: counter}
        if lanes is not None:
            scope.vector, scope.lanes = (loop.var if lanes > 1 else None), lanes
        return scope

    def hoist(self, roots: Sequence[Node], rebound: Sequence[Var] = ()) -> None:
        """Compute here all that the roots need and that no further loop changes."""
        pending = [(node, frozenset(self.counters).difference(rebound)) for node in reversed(roots)]
        seen = set()
        while pending:
            node, bound = entry = pending.pop()
            if entry in seen or (node in self.values and node.vars <= bound):
                continue
            seen.add(entry)
            if node.vars <= bound:
                self.results(node) if node.op == "fold" else self.value(node)
            else:
                inner = bound.difference(node.detail.loops) if node.op == "fold" else bound
                pending += [(arg, inner) for arg in reversed(node.args)]

    def results(self, fold: Node) -> Sequence[Value]:
        if fold not in self.folded:
            self.folded[fold] = self.fold(self, fold)
        return self.folded[fold]

    def value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _compute(self, node: Node) -> Value:
        match node.op:
            case "constant":
                return arithmetic.constant(self.function, node.element, node.detail)
            case "load":
                return arithmetic.from_memory(self._load(node), node.element)
            case "index":
                return self.index(node.detail, arithmetic.register_type(node.element))
            case "within":
                index, size = node.detail
                return self.index(index, self._index_type(index, size)).compare("ult", size)
            case "pick":
                return self.results(node.args[0])[int(node.detail)]
            case "select" if (known := self.value(node.args[0]).number) is not None:
                return self.value(node.args[1 if known else 2])
            case "and" if node.element is PRED:
                left, right = map(self.value, node.args)
                for one, other in ((left, right), (right, left)):
                    if one.number is not None:
                        return other if one.number else one
        operands = [self.value(arg) for arg in node.args]
        return arithmetic.apply(node.op, operands, node.args[-1].element, node.element, node.detail)

    def _index_type(self, index: Index, size: int = 0) -> str:
        """Vectors of indices are kept narrow, so that they fill as few registers as the data."""
        is_small = max(index.high, -index.low, size) < 1 << 31
        return "i32" if self.vector in index.vars and is_small else "i64"

    def index(self, index: Index, scalar: str) -> Value:
        """Its value in every lane."""
        varying = [
            atom for atom in index.terms if type(atom) is not Var and self.vector in vars_of(atom)
        ]
        total = self._sum(index, varying).resize(scalar, signed=True)
        if self.vector in index.terms:
            stride = index.terms[self.vector]
            total += self.function.lane_numbers(scalar, range(0, stride * self.lanes, stride))
        for atom in varying:
            total += self._atom(atom).resize(scalar, signed=False) * index.terms[atom]
        return total

    def _sum(self, index: Index, skipped: Sequence[Atom] = ()) -> Value:
        """Its value in the first lane, summed from the outside in so that LLVM can hoist parts."""
        depths = {var: depth for depth, var in enumerate(self.counters)}
        constant, total = index.constant, None
        for atom in sorted(
            index.terms, key=lambda atom: max(map(depths.__getitem__, vars_of(atom)), default=-1)
        ):
            if atom not in skipped:
                value, factor = self._atom(atom).resize("i64", signed=False), index.terms[atom]
                if value.number is not None:
                    constant += int(value.number) * factor
                    continue
                term = value if factor == 1 else value * factor
                total = term if total is None else total + term
        if total is None:
            return self.function.constant("i64", constant)
        return total + constant if constant else total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return self.counters[atom]
        if atom not in self.atoms:
            if isinstance(atom, Quotient):
                dividend = self.index(atom.dividend, self._index_type(atom.dividend, atom.divisor))
                self.atoms[atom] = dividend.binary("udiv", atom.divisor)
            else:
                self.atoms[atom] = self._clamped(atom)
        return self.atoms[atom]

    def _clamped(self, atom: Runtime) -> Value:
        source = self.graph.sources[atom]
        value, high = self.value(source), min(atom.high, source.element.integer_range[1])
        if value.number is not None:
            return self.function.constant("i64", min(max(int(value.number), 0), high))
        value = value.intrinsic("smax", 0) if source.element.kind == "signed" else value
        return value.intrinsic("umin", high)

    def _stride(self, offset: Index) -> int | None:
        return 0 if self.vector is None else offset.stride(self.vector)

    def _load(self, node: Node) -> Value:
        buffer, offset, is_guarded = node.detail
        scalar, stride, lanes = (
            arithmetic.memory_type(node.element),
            self._stride(offset),
            self.lanes,
        )
        guard = self.value(node.args[0]) if is_guarded else None
        if guard is not None and guard.number is not None:
            if not guard.number:
                return self.function.constant(scalar, 0)
            guard = None
        if stride is None or abs(stride) > _WIDEST_SHUFFLE:
            return self._gather(buffer, offset, scalar, guard)
        span = abs(stride) * (lanes - 1) + 1
        start = self._sum(offset + min(stride, 0) * (lanes - 1))
        address = self.pointer(buffer).offset(scalar, start)

        def loaded_from(first: Value) -> Value:
            loaded = first.load(scalar, span)
            return loaded if stride in (0, 1) else loaded.take(range(span)[::stride])

        if guard is None:
            return loaded_from(address)
        if guard.lanes == 1:
            self.function.needs.add(_ZEROS)
            return loaded_from(guard.select(address, self.function.parameter("ptr", "@zeros")))
        if stride == 1:
            return address.masked_load("load", scalar, guard)
        # Lanes that fail the guard are not used, so only the ends of the buffer need care.
        room = max(buffer.nbytes // node.element.itemsize - span + 1, 0)
        return self.function.when(
            start.compare("uge", room),
            lambda: [self._gather(buffer, offset, scalar, guard)],
            lambda: [loaded_from(address).splat(lanes)],
            rarely=True,
        )[0]

    def _addresses(
        self, buffer: Buffer, offset: Index, scalar: str, guard: Value | None = None
    ) -> Value:
        offsets = self.index(offset, self._index_type(offset))
        offsets = guard.select(offsets, 0) if guard else offsets
        return self.pointer(buffer).offset(scalar, offsets.splat(self.lanes))

    def _gather(self, buffer: Buffer, offset: Index, scalar: str, guard: Value | None) -> Value:
        lanes, stride = self.lanes, self._stride(offset)
        if stride is not None and guard is None:
            first = self.pointer(buffer).offset(scalar, self._sum(offset))
            return self._assembled(
                [first.offset(scalar, lane * stride).load(scalar) for lane in range(lanes)]
            )
        addresses = self._addresses(buffer, offset, scalar, guard)
        return addresses.masked_load("gather", scalar, self.function.constant("i1", 1).splat(lanes))

    def _assembled(self, parts: Sequence[Value]) -> Value:
        vector = Value(self.function, parts[0].scalar, len(parts), "poison")
        for lane, part in enumerate(parts):
            vector = self.function.emit(
                part.scalar, len(parts), f"insertelement {vector}, {part}, i32 {lane}"
            )
        return vector

    def store(self, store: Store) -> None:
        value = arithmetic.to_memory(self.value(store.value), store.value.element)
        scalar, stride = value.scalar, self._stride(store.offset)
        value = value if stride == 0 else value.splat(self.lanes)
        if stride is None:
            self._addresses(store.buffer, store.offset, scalar).scatter(value)
            return
        first = self.pointer(store.buffer).offset(scalar, self._sum(store.offset))
        if stride in (0, 1):
            first.store(value)
        else:
            for lane in range(self.lanes):
                first.offset(scalar, lane * stride).store(value.take([lane]))
