import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_modules import random_module
from support import after_passes, assert_same, entry_module, opcodes

import hlo_dialect as hlo
from hlo_dialect.ops.base import instructions

CHAIN = """x = f32[4] parameter(0)
    a = f32[4] negate(x)
    aside = f32[4] sine(a)
    b = f32[4] abs(a)
    c = f32[4] exponential(b)
    ROOT d = f32[4] add(c, aside)"""


def named(block, *names):
    return [op for op in instructions(block) if op.instruction_name in names]


@given(st.integers(0, 2**32), st.sampled_from(["fusion", "fusion{may_duplicate=false},fusion"]))
def test_fusing_and_defusing_keep_the_result(seed, pipeline):
    module, arguments = random_module(seed)
    fused = after_passes(module, pipeline, *arguments)
    assert "fusion" not in opcodes(after_passes(fused, "defuser", *arguments))


def test_duplication_fuses_what_was_fused_without_it():
    module = entry_module("""x = f32[100] parameter(0)
        n = f32[100] negate(x)
        ROOT r = (f32[100], f32[100]) tuple(abs(sine(n)), abs(cosine(n)))""")
    assert hlo.run_passes(module, "fusion{may_duplicate=false multi_output=false}")
    assert opcodes(module).count("negate") == 1
    module = after_passes(module, "fusion{may_duplicate}")
    assert [op.opcode for op in instructions(hlo.entry(module))] == ["fusion", "fusion", "tuple"]
    assert opcodes(module).count("fusion") == 2
    assert not hlo.run_passes(module, "fusion")


def test_chosen_ops_fuse_and_nest():
    module, x = entry_module(CHAIN), [1.0, -2.0, 0.5, 3.0]
    expected = hlo.evaluate(module, x)
    outer = hlo.fuse(named(hlo.entry(module), "a", "b", "c"))
    inner = hlo.fuse(named(outer.calls.block, "b", "c"))
    hlo.verify(module)
    assert len(outer.shape.elements) == 2
    assert inner.parent_op() is outer
    assert_same(hlo.evaluate(hlo.parse(hlo.to_hlo_text(module)), x), expected)
    assert_same(hlo.compile(module)(x), expected, 1e-6)
    assert sorted(opcodes(after_passes(module, "defuser"))) == sorted(opcodes(entry_module(CHAIN)))


def test_a_choice_that_makes_a_cycle_is_refused():
    module = entry_module(CHAIN)
    before = hlo.to_hlo_text(module)
    with pytest.raises(hlo.HloError, match=r"%d .* left out"):
        hlo.fuse(named(hlo.entry(module), "a", "d"))
    assert hlo.to_hlo_text(module) == before


def test_a_side_effect_is_not_hidden():
    module = entry_module("""a = f32[] parameter(0)
        drawn = f32[4] rng(a, a), distribution=rng_normal
        ROOT r = f32[4] negate(drawn)""")
    with pytest.raises(hlo.HloError, match=r"%drawn .* side effect"):
        hlo.fuse(instructions(hlo.entry(module)))


def test_side_effects_keep_their_order_around_a_choice():
    module = entry_module("""x = f32[] parameter(0)
        a = f32[] negate(x)
        first = f32[4] rng(a, x), distribution=rng_normal
        second = f32[4] rng(x, x), distribution=rng_normal
        b = f32[] abs(a)
        ROOT all = (f32[4], f32[4], f32[]) tuple(first, second, b)""")
    expected = hlo.evaluate(module, 1.0)
    hlo.fuse(named(hlo.entry(module), "a", "b"))
    assert_same(hlo.evaluate(module, 1.0), expected)
