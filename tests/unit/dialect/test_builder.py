import numpy as np
import pytest

import hlo_dialect as hlo


def test_a_module_op_by_op():
    halve = hlo.build_function("halve", ["f32[2]"], lambda b, x: b.divide(x, b.full("f32[2]", 2)))

    def row_means(b, x):
        add = hlo.build_computation(["f32[]"] * 2, lambda b, p, q: b.add(p, q), name="add")
        sums = b.reduce(x, b.constant(0, "f32"), dimensions=[1], to_apply=add, name="sums")
        return b.tuple(
            b.call(halve, sums), b.transpose(x, dimensions=[1, 0], sharding="{replicated}")
        )

    module = hlo.build_module("means", ["f32[2,2]"], row_means, [halve])
    module.verify()
    text = hlo.to_hlo_text(module)
    assert "%sums = f32[2]{0} reduce(%param, %constant), dimensions={1}, to_apply=%add" in text
    means, transposed = hlo.evaluate(hlo.parse(text), np.float32([[1, 3], [5, 9]]))
    assert (means.tolist(), transposed.tolist()) == ([2, 7], [[1, 5], [3, 9]])


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        (lambda b, x: b.add(x, b.constant(1, "s32")), hlo.HloError, "add: the element types"),
        (lambda b, x: b.reverse(x, dimension=[0]), hlo.HloError, "did you mean 'dimensions'"),
        (lambda b, x: b.reverse(x), hlo.HloError, "'dimensions' is missing"),
        (lambda b, x: b.bitcast(x), hlo.HloError, "must be given"),
        (lambda b, x: b.constant(1.5, "s32"), hlo.HloError, "1.5 does not fit s32"),
        (lambda b, x: b.constant(300, "s8"), hlo.HloError, "300 does not fit s8"),
        (lambda b, x: b.multipy(x, x), AttributeError, "did you mean 'multiply'"),
    ],
)
def test_mistakes_are_explained(body, error, cause):
    with pytest.raises(error, match=cause):
        hlo.build_module("m", ["f32[2]"], body)


def test_a_property_may_be_given_in_its_hlo_spelling():
    module = hlo.build_module("m", ["f32[2,3]"], lambda b, x: b.transpose(x, dimensions="{1,0}"))
    assert hlo.root(hlo.entry(module)).owner.dimensions == (1, 0)


@pytest.mark.parametrize("name", ["compile", "entry", "evaluate", "to_hlo_text", "verify"])
def test_text_in_the_place_of_a_module_is_explained(name):
    with pytest.raises(hlo.HloError, match="parse makes one"):
        getattr(hlo, name)("ENTRY main { ROOT x = f32[] parameter(0) }")


def test_every_public_name_exists():
    assert all(getattr(hlo, name) for name in hlo.__all__)
