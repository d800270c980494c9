"""The ops that are written in other ops of HLO on their way to linalg."""

import numpy as np
import pytest
from linalg_semantics import run_lowered
from support import assert_same, entry_module, opcodes, reducer

import hlo_dialect as hlo
from hlo_dialect.interpreters.random_inputs import random_arguments
from hlo_dialect.passes.editing.pattern_driver import apply_patterns
from hlo_dialect.passes.lowering.random_bits import expand_rng_bit_generator

STEP = """step { x = f32[2] parameter(0) sum = f32[2] parameter(1)
  new = f32[2] add(x, sum) ROOT both = tuple(f32[2] negate(new), new) }"""
BY_ROWS = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}"
EXAMPLES = {
    "scaled": f"""f32[2,3] scaled-dot(bf16[2,4] parameter(0), bf16[4,3] parameter(1),
        f32[2,2] parameter(2), f32[] parameter(3)), {BY_ROWS}""",
    "blocks and zero points": f"""f32[2,3] dot-general(s8[2,8] parameter(0), f32[8,3] parameter(1),
        f32[1,2] parameter(2), s8[1,2] parameter(3)), {BY_ROWS}, block_scaling_config=
        {{lhs={{scale_idx=2 zero_idx=3 block_sizes=2x4 strides=1x4 steps=1x2}}}}""",
    "sparse": f"""f32[1,3] dot-general(f32[1,4] parameter(0), f32[12,3] parameter(1),
        s8[1,4] constant({{{{2, 0, 1, 2}}}})), {BY_ROWS},
        sparsity_config={{lhs={{sparsity=1x3 dimension=1 stride=2 idx=2}}}}""",
    "ragged rows": """f32[5,2] ragged-dot(f32[5,3] parameter(0), f32[3,3,2] parameter(1),
        s32[3] constant({1, 0, 3})), lhs_contracting_dims={1}, rhs_contracting_dims={1},
        lhs_ragged_dims={0}, rhs_group_dims={0}, algorithm=dot_bf16_bf16_f32""",
    "ragged rows in a batch": f"""f32[2,4,2] ragged-dot(f32[2,4,3] parameter(0),
        f32[2,3,2,2] parameter(1), s64[2,2] constant({{{{1, 3}}, {{2, 1}}}})), {BATCHED},
        rhs_contracting_dims={{1}}, lhs_ragged_dims={{1}}, rhs_group_dims={{3}}""",
    "ragged sum": f"""f32[2,2,3,2] ragged-dot(f32[2,3,4] parameter(0), f32[2,2,4] parameter(1),
        s32[2,2] constant({{{{1, 3}}, {{2, 1}}}})), {BATCHED}, rhs_contracting_dims={{2}},
        lhs_ragged_dims={{2}}""",
    "ragged batch": f"""f32[2,3,2] ragged-dot(f32[2,3,4] parameter(0), f32[2,4,2] parameter(1),
        s32[2] constant({{1, 1}})), {BATCHED}, rhs_contracting_dims={{1}}, lhs_ragged_dims={{0}}""",
    "threefry": "(u64[2], u32[3]) rng-bit-generator(u64[2] parameter(0)), algorithm=rng_three_fry",
    "philox": "(u32[4], u8[5]) rng-bit-generator(u32[4] parameter(0)), algorithm=rng_philox",
    "scan": """(f32[3,2], f32[2]) scan(f32[3,2] parameter(0), f32[2] parameter(1)),
        dimensions={0}, num_carries=1, is_reverse=true, to_apply=step""",
    "least": "(f32[2,3], s32[2,3]) topk(f32[2,7] parameter(0)), k=3, largest=false",
    "narrower bits": "u8[3,4] bitcast-convert(f32[3] parameter(0))",
    "wider bits": "s32[3] bitcast-convert(s16[3,2] parameter(0))",
    "bitcast": "s16[6,2]{0,1} bitcast(f32[2,3]{0,1} parameter(0))",
    "stochastic": """s8[3] stochastic-convert(f32[3] constant({1.25, -1.25, 300}),
        u32[3] constant({5, 4000000000, 0}))""",
    "asynchronous": "f32[3] copy-done((f32[3], f32[3], u32[]) copy-start(f32[3] parameter(0)))",
    "backwards": """f32[2,35] reduce-window(f32[2,35] parameter(0), f32[] constant(-inf)),
        window={size=1x35 pad=0_0x0_34}, to_apply=maximum""",
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_result_is_kept(name):
    module = entry_module(f"ROOT r = {EXAMPLES[name]}", STEP + reducer("maximum"))
    arguments = random_arguments(module)
    assert_same(run_lowered(module, *arguments), hlo.evaluate(module, *arguments), 1e-5)


@pytest.mark.parametrize("algorithm", ["rng_three_fry", "rng_philox"])
@pytest.mark.parametrize("bits", ["u32[]", "u16[3,5,3]", "s32[3,4,2]", "u64[3]", "f32[5]", "u8[0]"])
@pytest.mark.parametrize("words", [2, 3])
def test_random_bits_where_the_counter_wraps(algorithm, bits, words):
    state = np.uint64([0x0123456789ABCDEF, 2**64 - 2, 7][:words])
    module = entry_module(
        f"""ROOT r = (u64[{words}], {bits}) rng-bit-generator(u64[{words}] parameter(0)),
        algorithm={algorithm}"""
    )
    expected = hlo.evaluate(module, state)
    apply_patterns(module, [expand_rng_bit_generator])
    module.verify()
    assert "rng-bit-generator" not in opcodes(module)
    assert_same(hlo.evaluate(module, state), expected)
