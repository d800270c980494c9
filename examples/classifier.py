"""A JAX function to lower to linalg. Run, it prints its HLO. docs/embedding.md goes on from there.

python examples/classifier.py | xdsl-opt -f hlo -p convert-hlo-to-linalg
"""

import jax
import numpy as np


def classifier(x, weights):
    return jax.nn.softmax(x @ weights)


random = np.random.default_rng(0)
ARGUMENTS = [random.standard_normal(dims, np.float32) for dims in ((8, 16), (16, 4))]


def hlo_text():
    return jax.jit(classifier).lower(*ARGUMENTS).as_text("hlo", debug_info=True)


if __name__ == "__main__":
    print(hlo_text())
