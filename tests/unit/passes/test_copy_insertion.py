import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from in_place import fault_in_place
from random_loops import random_loop_module
from random_modules import random_module
from support import after_passes, assert_same, entry_module, opcodes

import hlo_dialect as hlo
from hlo_dialect.xdsl_private import nested_ops


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_afterwards_the_module_runs_in_place(seed):
    module, arguments = random_loop_module(seed)
    expected = hlo.evaluate(module, *arguments)
    assert fault_in_place(module)
    assert hlo.run_passes(module, "copy-insertion")
    hlo.verify(module)
    assert fault_in_place(module, runs=3) is None
    assert_same(hlo.evaluate(module, *arguments), expected)
    assert not hlo.run_passes(module, "copy-insertion")


@pytest.mark.parametrize("seed", range(6))
def test_no_copy_can_be_spared(seed):
    module, _ = random_loop_module(seed)
    hlo.run_passes(module, "copy-insertion")
    copies = [op for op in nested_ops(module) if isinstance(op, hlo.ops.CopyOp)]
    assert copies
    for copy in copies:
        uses = list(copy.result.uses)
        copy.result.replace_all_uses_with(copy.operand)
        assert fault_in_place(module, runs=500)
        for use in uses:
            use.operation.operands[use.index] = copy.result


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_fused_modules_keep_their_results(seed):
    module, arguments = random_module(seed)
    after_passes(module, "fusion,copy-insertion", *arguments)


@pytest.mark.parametrize(
    ("read_at", "change", "copies"),
    [("i", "sine(old)", 0), ("j", "sine(old)", 1), ("i", "reverse(old), dimensions={0}", 1)],
)
def test_a_fused_update_is_in_place_unless_it_reads_elsewhere(read_at, change, copies):
    fused = f"""f {{ x = f32[8] parameter(0) i = s32[] parameter(1) j = s32[] constant(1)
        old = f32[2] dynamic-slice(x, {read_at}), dynamic_slice_sizes={{2}}
        new = f32[2] {change}
        ROOT r = f32[8] dynamic-update-slice(x, new, i) }}"""
    module = hlo.parse(f"""HloModule m, input_output_alias={{ {{}}: (0, {{}}) }} {fused}
        ENTRY main {{ x = f32[8] parameter(0) i = s32[] parameter(1)
        ROOT r = f32[8] fusion(x, i), kind=kLoop, calls=f }}""")
    assert opcodes(after_passes(module, "copy-insertion")).count("copy") == copies


def test_side_effects_keep_their_order():
    module = entry_module("""a = f32[] parameter(0) i = s32[] parameter(1)
        x = f32[4] broadcast(a), dimensions={}
        written = f32[4] dynamic-update-slice(x, f32[1] constant({7}), i)
        head = f32[1] slice(written), slice={[0:1]}
        first = f32[4] rng(f32[] reshape(head), a), distribution=rng_normal
        second = f32[1] rng(a, a), distribution=rng_normal
        late = f32[5] concatenate(x, second), dimensions={0}
        ROOT r = (f32[4], f32[5]) tuple(first, late)""")
    assert opcodes(after_passes(module, "copy-insertion", 1.0, 2)).count("copy") == 1


def test_a_long_chain_of_updates_takes_one_copy():
    steps = (f"v{k + 1} = f32[8] dynamic-update-slice(copy(v{k}), part, i)" for k in range(1500))
    parameters = "v0 = f32[8] parameter(0) part = f32[1] parameter(1) i = s32[] parameter(2)"
    module = entry_module(" ".join([parameters, *steps]))
    assert hlo.run_passes(module, "copy-insertion")
    assert opcodes(module).count("copy") == 1
