"""Neural networks, as flax, equinox and optax write them. The form is that of programs.py."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from programs import normal


def weights_of(model, *inputs):
    """Small random values, without running the model's own initialisers."""
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), *inputs))
    return tree.unflatten(
        normal(*each.shape, seed=seed, scale=0.05).astype(each.dtype)
        for seed, each in enumerate(shapes)
    )


def gradient_of(model, x):
    def loss(weights, x):
        return jnp.mean(model.apply(weights, x).astype("f4") ** 2)

    return jax.value_and_grad(loss), [weights_of(model, x), x]


class Function(nn.Module):
    """A flax module from a function that makes its own layers."""

    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def resnet_grad(n):
    def body(x):
        for width, stride in (32, 1), (64, 2):
            y = nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3), stride)(x)))
            x = nn.tanh(nn.Conv(width, (1, 1), stride)(x) + nn.Conv(width, (3, 3))(y))
        return nn.Dense(10)(nn.avg_pool(x, (2, 2), (2, 2)).mean((1, 2)))

    return gradient_of(Function(body), normal(n, 32, 32, 16))


def mobile_block_grad(n):
    def body(x):
        wide = nn.silu(nn.Conv(96, (1, 1))(x))
        return nn.Conv(24, (1, 1))(nn.silu(nn.Conv(96, (3, 3), feature_group_count=96)(wide)))

    return gradient_of(Function(body), normal(n, 28, 28, 24))


def unet(n):
    def body(x):
        high = nn.gelu(nn.Conv(16, (3, 3))(x))
        low = nn.gelu(nn.Conv(32, (3, 3))(nn.max_pool(high, (2, 2), (2, 2))))
        return nn.Conv(3, (3, 3))(jnp.concatenate([high, nn.ConvTranspose(16, (2, 2), 2)(low)], -1))

    model, x = Function(body), normal(n // 2 + 1, 64, 64, 3)
    return model.apply, [weights_of(model, x), x]


def wavenet(n):
    def body(x):
        for dilation in 1, 4, 16:
            a, b = jnp.split(nn.Conv(64, 2, kernel_dilation=dilation, padding="CAUSAL")(x), 2, -1)
            x += nn.Dense(32)(nn.tanh(a) * nn.sigmoid(b))
        return x

    model, x = Function(body), normal(2, 500 * n, 32)
    return model.apply, [weights_of(model, x), x]


def gru_grad(n):
    return gradient_of(nn.RNN(nn.GRUCell(16 * n)), normal(16, 8 * n, 32))


def vision_transformer_bf16(n):
    half = {"dtype": jnp.bfloat16}

    def body(x):
        x = nn.Conv(24 * n, (8, 8), 8, **half)(x).reshape(len(x), -1, 24 * n)
        for _ in range(2):
            x += nn.MultiHeadAttention(4, **half)(nn.RMSNorm(**half)(x))
            x += nn.Dense(24 * n, **half)(nn.gelu(nn.Dense(96 * n, **half)(x)))
        return x.astype("f4").mean()

    model, x = Function(body), normal(n, 64, 64, 3)
    return model.apply, [weights_of(model, x), x]


def mixture_of_experts(n):
    def run(x, router, up, down):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=8)
        hidden = jax.nn.silu(lax.ragged_dot(x[order // 2], up, sizes))
        outputs = lax.ragged_dot(hidden, down, sizes) * gates.ravel()[order, None]
        return jax.ops.segment_sum(outputs, order // 2, len(x))

    weights = normal(128, 8), normal(8, 128, 256, scale=0.1), normal(8, 256, 128, scale=0.1)
    return run, [normal(32 * n, 128), *weights]


def cached_attention(n):
    def run(keys, values, query, key, position):
        angles = position * 1e4 ** -jnp.linspace(0, 1, 32)
        turned = lax.complex(key[..., ::2], key[..., 1::2]) * jnp.exp(1j * angles)
        key = jnp.stack([turned.real, turned.imag], -1).reshape(key.shape)
        keys = lax.dynamic_update_slice_in_dim(keys, key, position, 1)
        lengths = jnp.full(len(keys), position + 1)
        return jax.nn.dot_product_attention(query, keys, values, key_value_seq_lengths=lengths)

    cache = (4, 128 * n, 2, 64)
    arrays = normal(*cache), normal(*cache, seed=1), normal(4, 1, 8, 64), normal(4, 1, 2, 64)
    return run, [*arrays, np.int32(100 * n)]


def int4_matvec(n):
    def run(x, codes, scales):
        return x @ (codes.astype("f4").reshape(len(scales), 32, -1) * scales).reshape(codes.shape)

    codes = normal(256 * n, 128 * n, scale=2).clip(-7, 7).astype(jnp.int4)
    return run, [normal(2, 256 * n), codes, normal(8 * n, 1, 128 * n)]


def f8_layer(n):
    def run(x, w):
        x, w = (each.astype(jnp.float8_e4m3fn) for each in (x, w))
        return jnp.dot(x, w, preferred_element_type="f4")

    return run, [normal(32 * n, 64 * n), normal(64 * n, 64 * n)]


def state_space_layer(n):
    def run(rates, x, into, out_of):
        driven = x @ lax.complex(*into)
        decay = jnp.broadcast_to(jnp.exp(lax.complex(-abs(rates[0]), rates[1])), driven.shape)
        states = lax.associative_scan(
            lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, driven)
        )
        return (states[1] @ lax.complex(*out_of)).real

    return run, [normal(2, 64), normal(256 * n, 32), normal(2, 32, 64), normal(2, 64, 32)]


def graph_network_grad(n):
    def loss(weights, nodes, senders, receivers):
        for w in weights:
            messages = jnp.tanh(jnp.concatenate([nodes[senders], nodes[receivers]], 1) @ w)
            nodes = jax.ops.segment_sum(messages, receivers, len(nodes)) / 8
        return (nodes**2).mean()

    edges = np.random.default_rng(0).integers(250 * n, size=(2, 2000 * n), dtype="i4")
    weights = [normal(64, 32, seed=seed, scale=0.2) for seed in range(2)]
    return jax.grad(loss), [weights, normal(250 * n, 32), *edges]


def physics_informed_grad(n):
    model = eqx.nn.MLP(2, "scalar", 32, 3, jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(model, eqx.is_array)

    def loss(weights, points):
        curvatures = jax.vmap(jax.hessian(eqx.combine(weights, rest)))(points)
        return ((jnp.trace(curvatures, axis1=1, axis2=2) - 1) ** 2).mean()

    return jax.grad(loss), [weights, normal(128 * n, 2)]


def ctc_grad(n):
    def loss(scores, labels):
        no_padding = jnp.zeros(scores.shape[:2]), jnp.zeros(labels.shape)
        return optax.ctc_loss(scores, no_padding[0], labels, no_padding[1]).mean()

    labels = np.random.default_rng(0).integers(1, 30, (16, 3 * n), "i4")
    return jax.grad(loss), [normal(16, 16 * n, 30), labels]


def muon_update(n):
    optimizer = optax.contrib.muon(1e-2)
    weights = [normal(32 * n, 64 * n, seed=seed) for seed in range(2)]
    state = jax.tree.map(np.asarray, optimizer.init(weights))
    return optimizer.update, [weights[::-1], state, weights]


def nucleus_sampling(n):
    def run(scores, key):
        ordered = -jnp.sort(-scores)
        is_kept = jax.nn.softmax(ordered).cumsum(1) < 0.9
        least = jnp.where(is_kept, ordered, jnp.inf).min(1, keepdims=True)
        return jax.random.categorical(key, jnp.where(scores >= least, scores, -jnp.inf))

    return run, [normal(4, 4000 * n, scale=2), np.uint32([0, 1])]


TIMED = [
    resnet_grad,
    mobile_block_grad,
    unet,
    wavenet,
    gru_grad,
    vision_transformer_bf16,
    mixture_of_experts,
    cached_attention,
    int4_matvec,
    f8_layer,
    state_space_layer,
    graph_network_grad,
    physics_informed_grad,
    ctc_grad,
    muon_update,
    nucleus_sampling,
]
