"""Made the folder score_dump, with jax 0.10.2, whose XLA rewrites log(exp(x)) to x.

XLA_FLAGS="--xla_dump_to=FOLDER --xla_dump_hlo_pass_re=.*" python examples/score.py

Of XLA's files, the folder keeps those that differ from the one before.
"""

import jax
import jax.numpy as jnp
import numpy as np


def score(x, weights):
    logits = (x @ weights).T * 50
    odds = jnp.exp(logits)
    return jnp.log(odds) / 50, jnp.tanh(x) / 4


if __name__ == "__main__":
    jax.config.update("jax_hlo_source_file_canonicalization_regex", r".*/(?=examples/)")
    jax.jit(score)(np.ones((4, 8), np.float32), np.ones((8, 2), np.float32))
