"""JAX programs, lowered to linalg, give JAX's results on a real MLIR compiler."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from iree import compiler, runtime
from support import assert_same, entry_module

import hlo_dialect as hlo

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # IREE leaves files there.


def run_on_iree(module, before, arguments):
    hlo.run_passes(module, before + "convert-hlo-to-linalg{strict}")
    binary = compiler.compile_str(
        hlo.to_mlir(module),
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    name = hlo.entry(module).parent_op().sym_name.data
    run = runtime.load_vm_flatbuffer(binary, driver="local-sync")[name]
    return tuple(map(np.asarray, jax.tree.leaves(run(*arguments))))


def normal(*dims):
    return RANDOM.standard_normal(dims, np.float32)


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(3)(nn.LayerNorm()(x).reshape(len(x), -1))


def convolutional_gradient():
    images = normal(2, 4, 4, 2)
    shapes = jax.eval_shape(Pooled().init, jax.random.key(0), images)
    weights = jax.tree.map(lambda each: normal(*each.shape), shapes)
    return jax.grad(lambda w, x: Pooled().apply(w, x).mean()), weights, images


def recurrence_in_bf16():
    def run(xs, weights):
        def step(state, x):
            mixed = state.astype(jnp.bfloat16) @ weights.astype(jnp.bfloat16)
            return eqx.nn.RMSNorm(4)(mixed.astype(jnp.float32) + x), None

        return jax.lax.scan(step, jnp.zeros(4), xs)[0]

    return run, normal(3, 4), normal(4, 4)


def indexing():
    def run(x, rows):
        sums = jnp.zeros((3, 5)).at[rows].add(x, mode="drop")
        powers = x ** rows[:, None].astype(jnp.float32)
        angles = jnp.arctan2(jnp.trunc(x), jnp.trunc(x[::-1]))
        return sums, powers, angles, jnp.argsort(x), jax.lax.top_k(x, 2), x.argmax(1), 7 // rows

    return run, normal(4, 5), np.int32([2, 0, 3, 2])


def sums_of_equal_elements():
    def run(x):
        ones = jnp.ones((64, 4))
        counts = jax.lax.reduce_window(ones, 0.0, jax.lax.add, (2, 4), (2, 1), "VALID")
        return ones.sum(1), jnp.full((64, 4), x).sum(1), counts

    return run, normal()


PREPARED = "optimize,while-to-for,fusion,"


@pytest.mark.parametrize(
    ("program", "before", "tolerance"),
    [
        (convolutional_gradient, PREPARED, 1e-4),
        (recurrence_in_bf16, PREPARED, 3e-2),
        (indexing, "", 1e-5),
        (sums_of_equal_elements, "", 1e-5),
    ],
)
def test_programs(program, before, tolerance):
    function, *arguments = program()
    traced = jax.jit(function, keep_unused=True).lower(*arguments)
    module = hlo.parse(traced.as_text("hlo", debug_info=True))
    results = run_on_iree(module, before, jax.tree.leaves(arguments))
    expected = jax.tree.leaves(traced.compile()(*arguments))
    assert_same(results, tuple(expected), tolerance)


@pytest.mark.parametrize("before", ["", "fusion,"])
def test_starts_from_floats_and_narrow_integers(before):
    """IREE computes the start of a slice on its virtual machine, whose arithmetic differs."""
    starts = ["s32[] convert(f)", "s32[] convert(f32[] sign(f))", "s8[] copy(n)", "s8[] add(n, n)"]
    slices = [
        f"""part{n} = f32[2] dynamic-slice(x, {start}), dynamic_slice_sizes={{2}}
        r{n} = f32[2] negate(part{n})"""
        for n, start in enumerate(starts)
    ]
    module = entry_module(
        f"""x = f32[8] parameter(0) f = f32[] parameter(1) n = s8[] parameter(2)
        {" ".join(slices)} ROOT all = tuple(r0, r1, r2, r3)"""
    )
    arguments = normal(8), np.array(2.7, np.float32), np.array(-127, np.int8)
    expected = hlo.evaluate(module, *arguments)
    assert_same(run_on_iree(module, before, arguments), expected)
