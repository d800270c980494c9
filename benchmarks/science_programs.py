"""Solvers, signals and statistics, from several libraries. The form is that of programs.py."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from jax import lax
from jax.experimental import sparse
from programs import normal


def stiff_ode(n):
    def solve(start):
        def rates(t, y, _):
            slow, fast = 0.04 * y[0] - 1e2 * y[1] * y[2], 3e3 * y[1] ** 2
            return jnp.stack([-slow, slow - fast, fast])

        control = diffrax.PIDController(1e-4, 1e-6)
        term, solver = diffrax.ODETerm(rates), diffrax.Kvaerno3()
        return diffrax.diffeqsolve(
            term, solver, 0, 5 * n, 1e-3, start, stepsize_controller=control, throw=False
        ).ys

    return solve, [np.float32([1, 0, 0])]


def curve_fit(n):
    def fit(times, values):
        def misses(p, _):
            return p[0] * jnp.exp(-p[1] * times) + p[2] - values

        solver = optimistix.LevenbergMarquardt(1e-6, 1e-6)
        return optimistix.least_squares(
            misses, solver, jnp.ones(3), max_steps=20, throw=False
        ).value

    times = np.linspace(0, 4, 50, dtype="f4")
    values = 2 * np.exp(-1.5 * times) + 0.5 + normal(8 * n, 50, scale=0.01)
    return jax.vmap(fit, (None, 0)), [times, values]


def implicit_diffusion(n):
    def run(u):
        side = jnp.full(u.shape[1] - 1, -1.0)
        matrix = lineax.TridiagonalLinearOperator(jnp.full(u.shape[1], 3.0), side, side)
        step = jax.vmap(lambda row: lineax.linear_solve(matrix, row, throw=False).value)
        return lax.fori_loop(0, 10, lambda _, u: step(u), u)

    return run, [normal(8 * n, 32 * n)]


def sparse_conjugate_gradients(n):
    size = 2000 * n

    def solve(values, places, b):
        a = sparse.BCOO((values, places), shape=(size, size))
        return jax.scipy.sparse.linalg.cg(lambda x: a.T @ (a @ x) + x, b, tol=0, maxiter=10)[0]

    places = np.random.default_rng(0).integers(size, size=(8 * size, 2), dtype="i4")
    return solve, [normal(8 * size, scale=0.2), places, normal(size)]


def kalman_filter(n):
    def run(motion, sensor, readings):
        def step(state, reading):
            mean, spread = motion @ state[0], motion @ state[1] @ motion.T + jnp.eye(8)
            total = sensor @ spread @ sensor.T + jnp.eye(3)
            gain = jax.scipy.linalg.solve(total, sensor @ spread, assume_a="pos").T
            new = mean + gain @ (reading - sensor @ mean), spread - gain @ total @ gain.T
            return new, jax.scipy.stats.multivariate_normal.logpdf(reading, sensor @ mean, total)

        return lax.scan(step, (jnp.zeros(8), jnp.eye(8)), readings)[1]

    return run, [normal(8, 8, scale=0.2), normal(3, 8), normal(125 * n, 3)]


def gaussian_process_grad(n):
    def evidence(scales, x, y):
        distances = (((x[:, None] - x) * scales) ** 2).sum(-1)
        factor = jnp.linalg.cholesky(jnp.exp(-distances) + jnp.eye(len(x)))
        whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return whitened @ whitened / 2 + jnp.log(jnp.diag(factor)).sum()

    return jax.grad(evidence), [np.ones(3, "f4"), normal(64 * n, 3), normal(64 * n)]


def align_point_clouds(n):
    def align(a, b):
        u, _, v = jnp.linalg.svd(a.T @ b)
        return u @ v, jnp.linalg.det(u @ v), jnp.linalg.eigvalsh(a.T @ a)

    return jax.vmap(align), [normal(125 * n, 20, 3), normal(125 * n, 20, 3, seed=1)]


def matrix_exponentials(n):
    return jax.vmap(jax.scipy.linalg.expm), [normal(32 * n, 10, 10, scale=0.3)]


def subspace_iteration(n):
    def run(a, basis):
        return abs(lax.fori_loop(0, 20, lambda _, q: jnp.linalg.qr(a @ (a.T @ q))[0], basis))

    return run, [normal(64 * n, 64 * n), normal(64 * n, 8)]


def split_step_waves(n):
    def run(real, phases):
        def step(_, wave):
            wave = jnp.fft.ifft2(jnp.fft.fft2(wave) * jnp.exp(1j * phases))
            return wave * jnp.exp(0.01j * abs(wave) ** 2)

        return abs(lax.fori_loop(0, 10, step, real + 0j))

    return run, [normal(16 * n, 16 * n), normal(16 * n, 16 * n, seed=1)]


def long_convolution(n):
    return jax.vmap(jax.scipy.signal.fftconvolve), [normal(16, 1000 * n), normal(16, 999)]


def warp_and_blur(n):
    def run(image, shifts, kernel):
        places = jnp.indices(image.shape) + 3 * shifts
        warped = jax.scipy.ndimage.map_coordinates(image, list(places), 1)
        return jax.scipy.signal.convolve2d(warped, kernel, "same")

    return run, [normal(64 * n, 64 * n), normal(2, 64 * n, 64 * n), normal(7, 7)]


def k_means(n):
    def run(points, centres):
        def step(_, centres):
            nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
            counts = jnp.bincount(nearest, length=len(centres))
            return jax.ops.segment_sum(points, nearest, len(centres)) / counts[:, None].clip(1)

        return lax.fori_loop(0, 3, step, centres)

    return run, [normal(2000 * n, 8), normal(32, 8)]


def particle_filter(n):
    def run(particles, readings, key):
        def step(particles, given):
            reading, key = given
            particles = 0.9 * particles + jax.random.normal(key, particles.shape)
            shares = jax.nn.softmax(-((particles - reading) ** 2)).cumsum()
            evenly = (jnp.arange(len(shares)) + 0.5) / len(shares)
            return particles[jnp.searchsorted(shares, evenly)], shares[0]

        keys = jax.random.split(key, len(readings))
        # One rounding can make a particle's neighbour be drawn, so engines agree only roughly.
        return 100 + lax.scan(step, particles, (readings, keys))[0].mean()

    return run, [normal(500 * n), normal(20), np.uint32([0, 1])]


def viterbi(n):
    def decode(moves, emissions):
        def forward(best, emission):
            scores = best[:, None] + moves
            return scores.max(0) + emission, scores.argmax(0)

        best, sources = lax.scan(forward, emissions[0], emissions[1:])
        return lax.scan(lambda s, row: (row[s], s), best.argmax(), sources, reverse=True)[1]

    return decode, [normal(48, 48), normal(250 * n, 48)]


def histograms(n):
    def run(x, y):
        grid = jnp.linspace(-3, 3, 200)
        return jnp.histogram2d(x, y, 32)[0], jnp.interp(x, grid, grid**2), jnp.median(y)

    return run, [normal(12_500 * n), normal(12_500 * n, seed=1)]


def special_functions(n):
    def run(x):
        special, a = jax.scipy.special, abs(x) + 0.5
        return special.gammaln(a) + special.digamma(a) + special.i0e(x), special.gammainc(a, a * a)

    return run, [normal(8000 * n)]


TIMED = [
    stiff_ode,
    curve_fit,
    implicit_diffusion,
    sparse_conjugate_gradients,
    kalman_filter,
    gaussian_process_grad,
    align_point_clouds,
    matrix_exponentials,
    subspace_iteration,
    split_step_waves,
    long_convolution,
    warp_and_blur,
    k_means,
    particle_filter,
    viterbi,
    histograms,
    special_functions,
]
