"""One program for each kind of work that is not dense f32. The form is that of programs.py."""

import blackjax
import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import optax
from jax import lax
from model_programs import Function, weights_of
from mujoco import mjx
from ott.geometry import pointcloud
from ott.solvers import linear
from programs import normal

VOCABULARY = 2048


def transformer(layers, width, *, dtype="f4", decode=False):
    def body(tokens):
        x = nn.Embed(VOCABULARY, width, dtype)(tokens)
        causal = None if decode else nn.make_causal_mask(tokens)
        for _ in range(layers):
            attention = nn.MultiHeadAttention(4, dtype, decode=decode)
            x = x + attention(nn.LayerNorm(dtype=dtype)(x), mask=causal)
            hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
            x = x + nn.Dense(width, dtype=dtype)(hidden)
        return nn.Dense(VOCABULARY, dtype=dtype)(x).astype("f4")

    return Function(body)


def flax_training_bf16(n):
    model = transformer(n // 2 + 1, 32 * n, dtype=jnp.bfloat16)
    text = np.random.default_rng(0).integers(VOCABULARY, size=(4, 16 * n + 1), dtype="i4")
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-5))

    def loss(weights, text):
        scores = model.apply(weights, text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()

    def step(weights, moments, text):
        value, slopes = jax.value_and_grad(loss)(weights, text)
        changes, _ = optimizer.update(slopes, moments, weights)
        return optax.apply_updates(weights, changes), value

    weights = weights_of(model, text[:, :-1])
    return step, [weights, jax.tree.map(np.asarray, optimizer.init(weights)), text]


def flax_decoding(n):
    model, prompt = transformer(n // 2, 48 * n, decode=True), np.arange(4 * n, dtype="i4")
    variables = weights_of(model, prompt[None])

    def read(weights, cache, prompt):
        def one_token(cache, token):
            scores, cache = model.apply(weights | cache, token.reshape(1, 1), mutable="cache")
            return cache, jax.nn.logsumexp(scores)

        return lax.scan(one_token, cache, prompt)[1]

    return read, [{"params": variables["params"]}, {"cache": variables["cache"]}, prompt]


def diffrax_orbits(n):
    def predation(t, counts, _):
        prey, predators = counts
        return jnp.stack([prey * (1 - predators), predators * (prey - 1)])

    def orbit(start):
        term, solver = diffrax.ODETerm(predation), diffrax.Tsit5()
        control = diffrax.PIDController(rtol=1e-6, atol=1e-6)
        return diffrax.diffeqsolve(
            term, solver, 0, 5, 0.1, start, stepsize_controller=control, throw=False
        ).ys

    return jax.vmap(orbit), [0.7 + abs(normal(32 * n * n, 2, scale=0.3))]


def blackjax_hmc(n):
    def sample(features, signs, start):
        def log_posterior(weights):
            return jax.nn.log_sigmoid(features @ weights * signs).sum() - weights @ weights / 2

        sampler = blackjax.hmc(log_posterior, 1e-3, jnp.ones(len(start)), num_integration_steps=10)

        def draw(state, key):
            return sampler.step(key, state)[0], state.logdensity

        return lax.scan(draw, sampler.init(start), jax.random.split(jax.random.key(0), 5 * n))[1]

    return sample, [normal(125 * n, 25), np.sign(normal(125 * n)), normal(25, scale=0.1)]


def ott_sinkhorn(n):
    def distance(sources, targets):
        costs = pointcloud.PointCloud(sources, targets, epsilon=0.5)
        return linear.solve(costs, min_iterations=20, max_iterations=20).reg_ot_cost

    return distance, [normal(64 * n, 5), normal(80 * n, 5)]


def mujoco_arm(n):
    spec = mujoco.MjSpec()
    spec.option.iterations, spec.option.ls_iterations = 2, 4
    link = spec.worldbody
    for number in range(6):
        link = link.add_body(pos=[0, 0, -0.3])
        link.add_joint(axis=[number % 2, 1, 0], range=[-90, 90])
        link.add_geom(type=mujoco.mjtGeom.mjGEOM_CAPSULE, size=[0.04, 0.1, 0], contype=0)
    model = mjx.put_model(spec.compile())
    at_rest = mjx.make_data(model)

    def advance(angles, speeds):
        after = mjx.step(model, at_rest.replace(qpos=angles, qvel=speeds))
        return after.qpos, after.xpos

    return jax.vmap(advance), [normal(4 * n * n, 6, scale=scale) for scale in (0.02, 0.1)]


def quantum_circuit(n):
    def amplitudes(turns, phases):
        state = jnp.zeros(2 ** len(turns), "c8").at[0].set(1).reshape([2] * len(turns))
        for qubit, (turn, phase) in enumerate(zip(turns, phases, strict=True)):
            cos, sin, shift = jnp.cos(turn), jnp.sin(turn), jnp.exp(1j * phase)
            gate = jnp.array([[cos, -shift * sin], [sin, shift * cos]])
            state = jnp.moveaxis(jnp.tensordot(gate, state, (1, qubit)), 0, qubit)
        return abs(1 + state.ravel() * jnp.exp(1j * jnp.arange(state.size) / state.size))

    return amplitudes, [normal(10 + n), normal(10 + n, seed=1)]


def spectrogram(n):
    def log_bands(sound, bands):
        _, _, spectra = jax.scipy.signal.stft(sound, nperseg=400, noverlap=240, nfft=512)
        return jnp.log(jnp.einsum("bft,fm->btm", abs(spectra) ** 2, bands) + 1e-3)

    return log_bands, [normal(n, 8000 * n), abs(normal(257, 80))]


def ranking(n):
    def mean_precision(scores, gains):
        best_first = jnp.take_along_axis(gains, (-scores).argsort(), -1)
        precisions = best_first.cumsum(-1) / (1 + jnp.arange(gains.shape[-1]))
        return precisions.mean(-1), jnp.quantile(scores, 0.9)

    return mean_precision, [normal(16 * n, 250 * n, seed=seed) for seed in range(2)]


def upsampler(n):
    def body(x):
        for width in 64, 32, 8:
            x = nn.leaky_relu(nn.ConvTranspose(width, (4, 4), 2, use_bias=False)(x))
        return jax.image.resize(x, (len(x), 100, 100, 8), "bilinear")

    model, x = Function(body), normal(n, 8, 8, 128)
    return model.apply, [weights_of(model, x), x]


def int8_layer(n):
    def layer(x, codes, scales):
        return scales * jnp.dot((16 * x).round().astype("i1"), codes, preferred_element_type="i4")

    width = 128 * n
    return layer, [
        normal(32 * n, width),
        normal(width, width, scale=20).astype("i1"),
        normal(width),
    ]


def square_product(n):
    return jnp.matmul, [normal(128 * n, 128 * n, seed=seed) for seed in range(2)]


def small_systems(n):
    def solve(roots, sides):
        factors = jnp.linalg.cholesky(6 * jnp.eye(6) + roots @ roots.mT)
        return jax.scipy.linalg.cho_solve((factors, True), sides)

    return solve, [normal(100 * n * n, 6, columns) for columns in (6, 1)]


def newton_steps(n):
    def follow(linear_part, targets):
        def improve(x, target):
            miss, slope = linear_part @ x + x**3 - target, linear_part + 3 * jnp.diag(x * x)
            better = x - jnp.linalg.solve(slope, miss)
            return better, better

        return lax.scan(improve, jnp.zeros(4), targets)[1]

    return follow, [8 * np.eye(4, dtype="f4") + normal(4, 4), normal(30 * n * n, 4)]


def tiny_call(n):
    return lambda x, weights: jnp.tanh(x @ weights), [normal(16), normal(16, 4)]


TIMED = [
    flax_training_bf16,
    flax_decoding,
    diffrax_orbits,
    blackjax_hmc,
    ott_sinkhorn,
    mujoco_arm,
    quantum_circuit,
    spectrogram,
    ranking,
    upsampler,
    int8_layer,
    square_product,
    small_systems,
    newton_steps,
    tiny_call,
]
