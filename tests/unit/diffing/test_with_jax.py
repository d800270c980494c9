"""hlo-diff on what the installed JAX and XLA write."""

import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class Tower(nn.Module):
    widths: tuple
    activations: tuple

    @nn.compact
    def __call__(self, x):
        for width, activation in zip(self.widths, self.activations, strict=True):
            hidden = activation(nn.Dense(width, dtype="bfloat16")(x))
            x += nn.Dense(8, dtype="bfloat16")(hidden)
        return x.sum()


def write_gradient(path, width=16, activation=nn.gelu):
    """That of 40 layers, of which one has this width and activation."""
    model = Tower((*[16] * 17, width, *[16] * 22), (*[nn.gelu] * 17, activation, *[nn.gelu] * 22))
    x = jax.ShapeDtypeStruct((4, 8), "float32")
    weights = jax.eval_shape(model.init, jax.random.key(0), x)
    lowered = jax.jit(jax.grad(model.apply)).lower(weights, x)
    Path(path).write_text(lowered.as_text("hlo", debug_info=True))


def test_one_changed_layer_of_forty_takes_under_forty_lines(command):
    write_gradient("old.hlo")
    for edit, shown in (
        ({"activation": nn.relu}, " tanh("),
        ({"width": 32}, "[8,16] -> f32[8,32]"),
    ):
        write_gradient("new.hlo", **edit)
        status, out, _ = command("diff", "old.hlo", "new.hlo")
        assert status == 1
        assert out.count("\n") < 40
        assert f"{__file__}:" in out
        assert shown in out
        *edited, unchanged = map(int, re.findall(r"\d+", out.split("\n")[0].replace(",", "")))
        assert sum(edited) < unchanged / 30


def test_the_folder_that_xla_writes(command):
    def f(x):
        state = jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1].T * 2), (0, x))
        return state[1], jnp.abs(x) / 3

    options = {"xla_dump_to": str(Path("d").resolve()), "xla_dump_hlo_pass_re": ".*"}
    jax.jit(f).lower(np.ones((8, 8), "f4")).compile(compiler_options=options)
    status, out, err = command("diff", "d")
    assert (status, err) == (1, "")
    assert " algsimp " in out
    assert "copy-insertion (step" in command("diff", "d", "--find=copy")[1]
    assert command("diff", "d", "--values")[0] == 0
    # XLA multiplies by a third, which changes the last bit.
    status, out, _ = command("diff", "d", "--values", "--rel_error_bound=0")
    assert status == 1
    assert out.startswith("the first pass that changed a result is algsimp")
    assert "divide" in out
    assert "s32" not in out
