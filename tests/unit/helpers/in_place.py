"""Checks that a module can run in place, by acting out a run. It shares no code with the pass.

Each array is a (buffer, name) pair. A loop's next state and the results of a conditional's
branches are made to share buffers, and then every read must still find the name that it expects.
"""

import random
from itertools import count

import hlo_dialect as hlo
from hlo_dialect import ops
from hlo_dialect.ops.base import instructions


def fault_in_place(module, runs=6):
    """What goes wrong in one of a few runs, each in another order that the edges allow."""
    faults = (_Run(random.Random(seed)).fault(hlo.entry(module)) for seed in range(runs))
    return next(filter(None, faults), None)


def _flat(value):
    return [leaf for each in value for leaf in _flat(each)] if isinstance(value, list) else [value]


class _Run:
    def __init__(self, pick):
        self.pick, self.numbers, self.shared, self.fixed = pick, count(), {}, []

    def find(self, buffer):
        while buffer in self.shared:
            buffer = self.shared[buffer]
        return buffer

    def share(self, first, second):
        for (one, _), (other, _) in zip(_flat(first), _flat(second), strict=True):
            if self.find(one) != self.find(other):
                self.shared[self.find(one)] = self.find(other)

    def new(self, shape):
        if shape.is_tuple:
            return [self.new(each) for each in shape.elements]
        return (number := next(self.numbers), number)

    def given(self, shape):
        value = self.new(shape)
        self.fixed += _flat(value)
        return value

    def fault(self, block):
        events = []
        result = self.block(block, [self.given(hlo.shape_of(x)) for x in block.args], events)
        buffers = [self.find(buffer) for buffer, _ in (*_flat(result), *self.fixed)]
        if len(set(buffers)) < len(buffers):
            return "a result, a parameter or a constant shares its buffer"
        fixed = {self.find(buffer): {name} for buffer, name in self.fixed}
        memory = dict(fixed)
        for op, reads, writes in [*events, ("the result", _flat(result), [])]:
            if any(name not in memory.get(self.find(buffer), ()) for buffer, name in reads):
                return f"{op} reads what was overwritten"
            for buffer, name in writes:
                place = self.find(buffer)
                if op == "branch":
                    memory[place] = {*memory[place], name}
                    continue
                in_step = isinstance(op, ops.ElementwiseOp | ops.CopyOp)
                inputs = reads[isinstance(op, ops.DynamicUpdateSliceOp) :]
                if place in fixed or (not in_step and place in {self.find(x) for x, _ in inputs}):
                    return f"{op} overwrites what it must not"
                memory[place] = {name}
        return None

    def block(self, block, arguments, events):
        values, pending = dict(zip(block.args, arguments, strict=True)), instructions(block)
        while pending:
            ready, unfinished = [], set()
            for op in pending:
                awaited = hlo.get_attribute(op.result, "control_predecessors") or ()
                if all(x in values for x in op.args) and unfinished.isdisjoint(awaited):
                    ready.append(op)
                unfinished.add(hlo.get_attribute(op.result, "control_id"))
            pending.remove(op := self.pick.choice(ready))
            values[op.result] = self.op(op, [values[x] for x in op.args], events)
        return values[hlo.root(block)]

    def op(self, op, operands, events):
        match op:
            case ops.TupleOp():
                return operands
            case ops.GetTupleElementOp():
                return operands[0][op.index]
            case ops.OptBarrierOp():
                return operands[0]
            case ops.ConstantOp():
                return self.given(op.shape)
            case ops.CallOp():
                return self.block(op.called_blocks()[0], operands, events)
            case ops.LoopOp():
                state = operands[0]
                for _ in range(3):
                    self.block(op.condition_block(), [state], events)
                    state = self.block(op.body_block, [state], events)
                    self.share(state, operands[0])
                return state
            case ops.ConditionalOp():
                result, chosen = self.new(op.shape), self.pick.choice(op.regions)
                events.append((op, operands[:1], []))
                for region, operand in zip(op.regions, operands[1:], strict=True):
                    log = events if region is chosen else []
                    returned = self.block(region.block, [operand], log)
                    self.share(returned, result)
                    log.append(("branch", _flat(returned), _flat(result)))
                return result
        result = self.new(op.shape)
        if isinstance(op, ops.DynamicUpdateSliceOp):
            self.share(result, operands[0])
        events.append((op, _flat(operands), _flat(result)))
        return result
