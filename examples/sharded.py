"""Writes sharded.hlo: two layers of a perceptron, on a mesh of 2 x 4 devices.

Needs JAX: python examples/sharded.py > examples/sharded.hlo
"""

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def perceptron(x, up, down):
    hidden = jax.numpy.tanh(x @ up)
    return x + hidden @ down


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    # So that the dump names its source as examples/sharded.py, wherever the clone is.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", r".*/(?=examples/)")
    mesh = jax.make_mesh((2, 4), ("d", "m"), (AxisType.Auto,) * 2)
    specs = [("d", "m"), (None, "m"), ("m", None)]
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
    shapes = [jax.ShapeDtypeStruct(dims, "float32") for dims in ((32, 64), (64, 256), (256, 64))]
    sharded = jax.jit(perceptron, in_shardings=shardings, out_shardings=shardings[0])
    print(sharded.lower(*shapes).as_text("hlo", debug_info=True).rstrip())
