"""Writes attention.hlo: a layer norm, then self-attention, with a sharding constraint.

Needs JAX: python examples/attention.py > examples/attention.hlo
"""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def attention(x, weights):
    with jax.named_scope("layer_norm"):
        centered = x - x.mean(-1, keepdims=True)
        normalized = centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5)
    by_token = NamedSharding(Mesh(jax.devices()[:1], ["tokens"]), PartitionSpec("tokens"))
    normalized = jax.lax.with_sharding_constraint(normalized, by_token)
    with jax.named_scope("self_attention"):
        with jax.named_scope("project"):
            queries, keys, values = jnp.split(normalized @ weights / 8, 3, axis=-1)
        with jax.named_scope("scores"):
            scores = jax.nn.softmax(queries @ keys.T / 8)
        with jax.named_scope("mix"):
            mixed = scores @ values
    with jax.named_scope("residual"):
        return x + jax.nn.gelu(mixed)


if __name__ == "__main__":
    # So that the dump names its source as examples/attention.py, wherever the clone is.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", r".*/(?=examples/)")
    shapes = [jax.ShapeDtypeStruct(dims, "float32") for dims in ((512, 64), (64, 192))]
    print(jax.jit(attention).lower(*shapes).as_text("hlo", debug_info=True).rstrip())
