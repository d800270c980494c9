"""How long partitioning takes, beside `optimize` and as the devices grow in number.

The module is the gradient of a transformer, with its batch and its weights sharded.
"""

import gc
import sys
import time
from itertools import product

import jax
from xdsl.dialects.builtin import ModuleOp

import hlo_dialect as hlo
from hlo_dialect.xdsl_private import nested_ops

BOTH_PASSES = "sharding-propagation,spmd-partitioning"
LAYERS = 108
# The quickest counts.
RUNS = 3
# As a multiple of the time that `optimize` takes, and of the time on the smallest mesh.
MOST_TIME, MOST_GROWTH = 2.0, 1.5
MESHES = ((2, 4), (64, 64))
WIDTH, HEADS, BATCH, LENGTH = 4096, 64, 128, 256


def norm(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(((x - mean) ** 2).mean(-1, keepdims=True) + 1e-5)


def loss(layers, x):
    for wq, wk, wv, wo, up, down in layers:
        q, k, v = ((norm(x) @ w).reshape(BATCH, LENGTH, HEADS, -1) for w in (wq, wk, wv))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ wo
        x += jax.nn.gelu(norm(x) @ up) @ down
    return (x**2).mean()


def module_text(layers: int) -> str:
    weights = [[jax.ShapeDtypeStruct((WIDTH, WIDTH), "f4")] * 6] * layers
    x = jax.ShapeDtypeStruct((BATCH, LENGTH, WIDTH), "f4")
    return jax.jit(jax.grad(loss)).lower(weights, x).compiler_ir("hlo").as_hlo_text()


def sharded(text: str, data: int, model: int) -> ModuleOp:
    module, count = hlo.parse(text), data * model
    columns = f"{{devices=[{data},{model}]<=[{count}]}}"
    rows = f"{{devices=[{model},{data}]<=[{data},{model}]T(1,0)}}"
    *weights, x = hlo.entry(module).args
    shardings = [columns, columns, columns, rows, columns, rows] * (len(weights) // 6)
    for parameter, sharding in zip(weights, shardings, strict=True):
        hlo.set_attribute(parameter, "sharding", sharding)
    batch = f"{{devices=[{data},1,1,{model}]<=[{count}] last_tile_dim_replicate}}"
    hlo.set_attribute(x, "sharding", batch)
    hlo.set_attribute(hlo.root(hlo.entry(module)), "sharding", f"{{{', '.join(shardings)}}}")
    return module


def seconds(module: ModuleOp, pipeline: str) -> float:
    gc.collect()
    started = time.process_time()
    hlo.run_passes(module, pipeline)
    return time.process_time() - started


def main(layers: int = LAYERS) -> int:
    seconds(sharded(module_text(1), *MESHES[0]), f"optimize,{BOTH_PASSES}")  # For the imports.
    text = module_text(layers)
    print(f"{len(nested_ops(hlo.parse(text))):,} instructions")
    cases = [("optimize", MESHES[0]), *product(("spmd-partitioning", BOTH_PASSES), MESHES)]
    runs = [[seconds(sharded(text, *mesh), passes) for passes, mesh in cases] for _ in range(RUNS)]
    base, *times = map(min, zip(*runs, strict=True))
    print(f"optimize: {base:.1f} s")
    for (passes, (data, model)), each in zip(cases[1:], times, strict=True):
        print(f"{passes}, {data * model:,} devices: {each:.1f} s, {each / base:.2f} times optimize")
    return int(max(times) > MOST_TIME * base or times[1] > MOST_GROWTH * times[0])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
