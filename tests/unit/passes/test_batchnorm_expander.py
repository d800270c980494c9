import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import after_passes, assert_same, both_engines, entry_module, opcodes

import hlo_dialect as hlo
from hlo_dialect.ops.base import instructions

RANDOM = np.random.default_rng(0)
X, GRADIENT = RANDOM.standard_normal((2, 4, 3, 5), np.float32)
SCALE, OFFSET = RANDOM.standard_normal((2, 3), np.float32)
PARAMETERS = "x = f32[4,3,5] parameter(0) a = f32[3] parameter(1) b = f32[3] parameter(2)\n"
RESULTS = "(f32[4,3,5], f32[3], f32[3])"
OPTIONS = "epsilon=0.01, feature_index=1"
TRAINING = f"{PARAMETERS} ROOT r = {RESULTS} batch-norm-training(x, a, b), {OPTIONS}"
INFERENCE = f"{PARAMETERS} ROOT r = f32[4,3,5] batch-norm-inference(x, a, b, b, abs(a)), {OPTIONS}"
GRAD = f"""{PARAMETERS} variance = f32[3] parameter(3) dy = f32[4,3,5] parameter(4)
    ROOT r = {RESULTS} batch-norm-grad(x, a, b, variance, dy), {OPTIONS}"""
GRAD_ARGUMENTS = (X, SCALE, X.mean((0, 2)), X.var((0, 2)), GRADIENT)


def normalized(x, scale, offset):
    centered = x - x.mean((0, 2), keepdims=True)
    deviation = jnp.sqrt(x.var((0, 2), keepdims=True) + 0.01)
    return centered / deviation * scale[:, None] + offset[:, None]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [(TRAINING, (X, SCALE, OFFSET)), (INFERENCE, (X, SCALE, OFFSET)), (GRAD, GRAD_ARGUMENTS)],
    ids=["training", "inference", "grad"],
)
def test_expansion_keeps_the_result(text, arguments):
    expanded = after_passes(entry_module(text), "batchnorm_expander", *arguments, tolerance=1e-4)
    assert not any(opcode.startswith("batch-norm") for opcode in opcodes(expanded))
    assert not hlo.run_passes(expanded, "batchnorm_expander")


@both_engines
def test_training_agrees_with_jax(run):
    expected = np.asarray(normalized(X, SCALE, OFFSET)), X.mean((0, 2)), X.var((0, 2))
    assert_same(run(entry_module(TRAINING), X, SCALE, OFFSET), expected, 1e-4)


@both_engines
def test_grad_agrees_with_jax_grad(run):
    module = entry_module(GRAD)
    assert hlo.run_passes(module, "batchnorm_expander")
    expected = jax.grad(lambda *p: (normalized(*p) * GRADIENT).sum(), (0, 1, 2))(X, SCALE, OFFSET)
    assert_same(run(module, *GRAD_ARGUMENTS), tuple(map(np.asarray, expected)), 1e-4)


@both_engines
def test_a_large_mean_does_not_cancel_the_variance(run):
    module = entry_module(TRAINING)
    hlo.run_passes(module, "batchnorm_expander")
    x = np.broadcast_to(np.float32([29999, 30001, 29999, 30001])[:, None, None], X.shape)
    assert_same(run(module, x, SCALE, OFFSET)[2], np.ones(3, np.float32))


def test_a_count_beyond_f16_does_not_overflow():
    module = entry_module("""x = f16[70000,1] parameter(0) p = f16[1] parameter(1)
        ROOT r = (f16[70000,1], f16[1], f16[1]) batch-norm-training(x, p, p),
            epsilon=1, feature_index=1""")
    ones = np.ones((70000, 1), np.float16)
    expanded = after_passes(module, "batchnorm_expander", ones, ones[0])
    assert hlo.evaluate(expanded, ones, ones[0])[1] == 1


def test_one_device_lands_on_every_new_instruction():
    module = entry_module(TRAINING + ", sharding={maximal device=1}")
    expanded = after_passes(module, "batchnorm_expander", tolerance=1e-4)
    assert {op.sharding.unique_device for op in instructions(hlo.entry(expanded))} == {1}
