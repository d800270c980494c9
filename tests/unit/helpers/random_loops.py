"""Seeded modules whose loops and calls share, swap, repeat and overwrite their values."""

import random

import numpy as np

import hlo_dialect as hlo
from hlo_dialect import Shape, shape_of

VECTOR, INDEX = Shape("s32", [4]), Shape("s32")


def random_loop_module(seed):
    """A module of integer arithmetic, and its arguments."""
    pick, functions = random.Random(seed), []
    shapes = [VECTOR, VECTOR, INDEX]

    def main(b, *parameters):
        writer = _Writer(b, pick, functions, parameters, 0)
        writer.write(2)
        writer.loop()
        writer.write(2)
        return b.tuple(*writer.values[-2:], writer.any(VECTOR), writer.any(INDEX))

    module = hlo.build_module("loops", shapes, main, functions)
    numbers = np.random.default_rng(seed)
    return module, [numbers.integers(-9, 9, shape.dims).astype("i4") for shape in shapes]


class _Writer:
    def __init__(self, b, pick, functions, values, depth):
        self.b, self.pick, self.functions, self.depth = b, pick, functions, depth
        self.values = [leaf for value in values for leaf in self.leaves(value)]

    def inner(self, b, *parameters):
        return _Writer(b, self.pick, self.functions, parameters, self.depth + 1)

    def leaves(self, value):
        if not shape_of(value).is_tuple:
            return [value]
        reads = [self.b.get_tuple_element(value, index=i) for i in _indices(shape_of(value))]
        return [leaf for read in reads for leaf in self.leaves(read)]

    def packed(self, shape, leaves):
        if not shape.is_tuple:
            return next(leaves)
        return self.b.tuple(*[self.packed(each, leaves) for each in shape.elements])

    def any(self, shape):
        if shape.is_tuple:
            return self.packed(shape, iter([self.any(leaf) for leaf in shape.leaves()]))
        fitting = [value for value in self.values if shape_of(value) == shape]
        if fitting and self.pick.random() < 0.85:
            return self.pick.choice(fitting[-self.pick.choice([2, 4, 99]) :])
        if shape.rank and self.pick.random() < 0.4:
            return self.b.constant([3, 1, 4, 1], "s32")
        return self.b.full(shape, self.pick.randrange(2))

    def some_shape(self):
        shapes = self.pick.choices([VECTOR, VECTOR, INDEX], k=self.pick.randint(1, 4))
        if self.pick.random() < 0.2:
            shapes[-2:] = [Shape.tuple_of(shapes[-2:])]
        return Shape.tuple_of(shapes)

    def write(self, steps):
        nested = [self.loop, self.call, self.conditional] * (self.depth < 2)
        for _ in range(steps):
            self.pick.choice([self.arithmetic] * 5 + [self.update] * 2 + nested)()

    def arithmetic(self):
        b, shape = self.b, self.pick.choice([VECTOR, VECTOR, INDEX])
        x, y = self.any(shape), self.any(shape)
        choices = [
            lambda: b.add(x, y),
            lambda: b.multiply(x, y),
            lambda: b.subtract(x, b.full(shape, 3)),
            lambda: b.select(b.compare(x, b.full(shape, 2), direction="LT"), x, y),
            lambda: b.reverse(self.any(VECTOR), dimensions=[0]),
            lambda: b.broadcast(self.any(INDEX), [4]),
            lambda: b.copy(x),
            lambda: b.opt_barrier(x),
        ]
        self.values.append(self.pick.choice(choices)())

    def update(self):
        b, at = self.b, self.any(INDEX)
        part = b.dynamic_slice(self.any(VECTOR), self.any(INDEX), dynamic_slice_sizes=[2])
        self.values.append(b.dynamic_update_slice(self.any(VECTOR), b.negate(part), at))

    def computation(self, result):
        def body(b, parameter):
            writer = self.inner(b, parameter)
            writer.write(self.pick.randrange(3))
            return writer.any(result)

        return body

    def call(self):
        taken, name = self.some_shape(), f"f{self.pick.getrandbits(32)}"
        function = hlo.build_function(name, [taken], self.computation(self.some_shape()))
        self.functions.append(function)
        self.values += self.leaves(self.b.call(function, self.any(taken)))

    def conditional(self):
        operand, result = self.any(self.some_shape()), self.some_shape()
        branches = [
            hlo.build_computation([shape_of(operand)], self.computation(result)) for _ in range(2)
        ]
        chosen = self.b.conditional(self.any(INDEX), operand, operand, branches=branches)
        self.values += self.leaves(chosen)

    def loop(self):
        pick = self.pick
        shapes = list(self.some_shape().elements)
        shapes.insert(at := pick.randint(0, len(shapes)), INDEX)
        state, counter = Shape.tuple_of(shapes), sum(len(x.leaves()) for x in shapes[:at])
        step, trips = pick.choice([1, 1, 2, -1]), pick.choice([0, 1, 2, 3, 3, 4])

        def condition(b, parameter):
            i, limit = b.get_tuple_element(parameter, index=at), b.constant(trips * step, "s32")
            return b.compare(i, limit, direction="LT" if step > 0 else "GT")

        def body(b, parameter):
            writer = self.inner(b, parameter)
            old = list(writer.values)
            writer.write(pick.randrange(5))
            new = [
                pick.choice([x, writer.any(shape), writer.any(shape), b.add(x, b.full(shape, 2))])
                for x, shape in zip(old, state.leaves(), strict=True)
            ]
            new[counter] = b.add(old[counter], b.constant(step, "s32"))
            return writer.packed(state, iter(new))

        first = [self.any(shape) for shape in state.leaves()]
        first[counter] = self.b.constant(0, "s32")
        regions = [hlo.build_computation([state], each) for each in (condition, body)]
        loop = self.b.while_(self.packed(state, iter(first)), condition=regions[0], body=regions[1])
        self.values += self.leaves(loop)


def _indices(shape):
    return range(len(shape.elements))
