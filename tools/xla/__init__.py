"""The ways to and from JAX and real XLA. All of it needs the `jax` extra."""
