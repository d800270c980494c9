"""Prints, as JSON, the HLO of some sharded JAX programs. It needs eight devices from the start."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType

jax.config.update("jax_num_cpu_devices", 8)
P, MESH = jax.P, jax.make_mesh((2, 4), ("d", "m"), (AxisType.Auto,) * 2)
X = (np.arange(8 * 16).reshape(8, 16) % 5 - 2).astype("f4")


def on(*spec):
    return jax.NamedSharding(MESH, P(*spec))


def partly_manual(x):
    def local(x):
        return lax.psum(lax.ppermute(x @ x.T, "d", [(0, 1), (1, 0)]), "d") + lax.axis_index("d")

    return jax.shard_map(local, mesh=MESH, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})(x)


def nested_manual(x):
    def inner(x):
        return lax.all_gather(x, "m", axis=1, tiled=True)[:, 2:6]

    def outer(x):
        return jax.shard_map(
            inner, in_specs=P(None, "m"), out_specs=P(None, "m"), axis_names={"m"}
        )(-x)

    return jax.shard_map(outer, mesh=MESH, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})(x)


def loop_in_manual(x):
    def local(x):
        ring = [(n, (n + 1) % 4) for n in range(4)]
        return lax.fori_loop(0, 3, lambda _, y: x + lax.ppermute(y, "m", ring), x)

    return jax.shard_map(local, mesh=MESH, in_specs=P("d", "m"), out_specs=P("d", "m"))(x)


def manual_without_operands(x):
    numbers = jax.shard_map(
        lambda: lax.axis_index("m")[None], mesh=MESH, in_specs=(), out_specs=P("m")
    )
    return x[:, :4] + numbers()


def open_dimension(x):
    return lax.with_sharding_constraint(x.T.cumsum(0), on(P.UNCONSTRAINED, "m")).T


def narrow_floats(x):
    y = x.astype(jnp.bfloat16)
    return (y @ y.T + jnp.roll(y, 3, 1)[:, :8] + lax.top_k(y, 8)[0]).astype("f4")


def batched_library_call(x):
    return jnp.linalg.cholesky(jnp.eye(4) * (x * x + 1).reshape(8, 4, 4) ** 2).reshape(8, 16)


def unreduced(x):
    @jax.sharding.explicit_axes(in_sharding=P("d", "m"))
    def gram(x):
        y = jax.sharding.reshard(x.T, P("m"))
        partial = jnp.dot(x, y, out_sharding=P("d", None, unreduced={"m"}))
        return jax.sharding.reshard(partial + partial, P("d"))

    with jax.sharding.use_abstract_mesh(MESH.abstract_mesh):
        return gram(x)


PROGRAMS = [
    partly_manual,
    nested_manual,
    loop_in_manual,
    manual_without_operands,
    open_dimension,
    narrow_floats,
    batched_library_call,
]

if __name__ == "__main__":
    found = {}
    for style in ("shardy", "gspmd"):
        jax.config.update("jax_use_shardy_partitioner", style == "shardy")
        for program in PROGRAMS + [unreduced] * (style == "shardy"):
            lowered = jax.jit(program, in_shardings=on("d", "m"), out_shardings=on("d")).lower(X)
            text = lowered.compiler_ir("hlo").as_hlo_text()
            found[f"{program.__name__}.{style}"] = text, np.asarray(lowered.compile()(X)).tolist()
    json.dump({"argument": X.tolist(), "programs": found}, sys.stdout)
