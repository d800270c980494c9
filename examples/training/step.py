"""Writes the dumps in this folder: a flax training step, with two activations, and compiled.

Needs JAX, flax and optax: python examples/training/step.py
"""

from pathlib import Path

import flax.linen as nn
import jax
import optax


class Layer(nn.Module):
    activation: callable

    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(256, use_bias=False, name="up")(x)
        hidden = self.activation(hidden)
        return x + nn.Dense(64, use_bias=False, name="down")(hidden) / 256


class Model(nn.Module):
    activation: callable

    @nn.compact
    def __call__(self, x):
        for number in range(4):
            layer = nn.remat(Layer) if number < 2 else Layer
            x = layer(self.activation, name=f"layer_{number}")(x)
        return x


def lowered(activation):
    model, optimizer = Model(activation), optax.sgd(0.01)

    def loss(weights, x):
        return (model.apply(weights, x) ** 2).mean()

    def step(weights, x):
        updates, _ = optimizer.update(jax.grad(loss)(weights, x), optimizer.init(weights))
        return optax.apply_updates(weights, updates)

    x = jax.ShapeDtypeStruct((512, 64), "float32")
    weights = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.jit(step, donate_argnums=0).lower(weights, x)


if __name__ == "__main__":
    # So that the dumps name no folder of the machine that made them.
    prefix = r".*/(?=examples/|site-packages/)"
    jax.config.update("jax_hlo_source_file_canonicalization_regex", prefix)
    folder = Path(__file__).parent
    for name, activation in (("gelu", nn.gelu), ("relu", nn.relu)):
        (folder / f"{name}.hlo").write_text(lowered(activation).as_text("hlo", debug_info=True))
    (folder / "compiled.hlo").write_text(lowered(nn.gelu).compile().as_text())
