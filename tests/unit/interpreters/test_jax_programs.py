"""Whole JAX programs, from the dumps before and after XLA's optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from jax import lax
from support import assert_same, both_engines, native

import hlo_dialect as hlo


def assert_agrees(run, function, *arguments, optimized=False, tolerance=1e-3):
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    # Left to itself, XLA keeps bf16 values in f32 between instructions.
    compiled = lowered.compile({"xla_allow_excess_precision": False})
    module = hlo.parse(compiled.as_text() if optimized else lowered.as_text("hlo"))
    expected = tuple(map(np.asarray, jax.tree.leaves(compiled(*arguments))))
    result = run(module, *map(np.asarray, jax.tree.leaves(arguments)))
    assert_same(result if isinstance(result, tuple) else (result,), expected, tolerance)


@pytest.mark.parametrize(
    "program", programs.TIMED + programs.CHECKED_ONLY, ids=lambda p: p.__name__
)
@pytest.mark.parametrize(
    ("run", "optimized"), [(hlo.evaluate, True), (native, False)], ids=["reference", "native"]
)
def test_programs(program, run, optimized):
    function, arguments = program(1)
    assert_agrees(run, function, *arguments, optimized=optimized)


def rebuilt_from_svd(a):
    u, s, vt = jnp.linalg.svd(a, full_matrices=False)
    return u * s[..., None, :] @ vt, s


def rebuilt_from_eigh(a):
    values, vectors = jnp.linalg.eigh(a @ a.mT.conj())
    return vectors * values[..., None, :] @ vectors.mT.conj(), values


def rebuilt_from_schur(a):
    form, vectors = lax.linalg.schur(a[..., :4])
    return vectors @ form @ vectors.mT.conj(), jnp.tril(form, -2)


def times_q(a):
    reflectors, taus = jnp.linalg.qr(a[..., :3], mode="raw")
    return [
        lax.linalg.ormqr(reflectors.mT, taus, a if left else a.mT, left=left, transpose=transpose)
        for left in (False, True)
        for transpose in (False, True)
    ]


LINEAR_ALGEBRA = {
    "cholesky": lambda a: jnp.linalg.cholesky(a @ a.mT.conj() + jnp.eye(4)),
    "not positive definite": lambda a: jnp.linalg.cholesky(-(a @ a.mT.conj())).real,
    "lu": lambda a: lax.linalg.lu(a),
    "solve": lambda a: jnp.linalg.solve(a[..., :4] + 4 * jnp.eye(4), a),
    "qr": lambda a: jnp.linalg.qr(a.mT, mode="complete"),
    "pivoted qr": lambda a: lax.linalg.qr(a, pivoting=True),
    "svd": rebuilt_from_svd,
    "eigh": rebuilt_from_eigh,
    "schur": rebuilt_from_schur,
    "product with q": times_q,
    "hessenberg": lambda a: [lax.linalg.hessenberg(a[..., :n, :n]) for n in (1, 4)],
    "to tridiagonal": lambda a: [lax.linalg.tridiagonal(a[..., :n, :n]) for n in (1, 4)],
    "eig": lambda a: jnp.sort(abs(jnp.linalg.eigvals(a[..., :4]))),
    "tridiagonal": lambda a: lax.linalg.tridiagonal_solve(
        a[..., 0].at[..., 0].set(0), a[..., 1] + 9, a[..., 2].at[..., -1].set(0), a
    ),
}


@pytest.mark.parametrize("function", LINEAR_ALGEBRA.values(), ids=LINEAR_ALGEBRA)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_lapack_calls(function, dtype):
    a = programs.normal(2, 4, 5) + (
        1j * programs.normal(2, 4, 5, seed=1) if dtype is np.complex64 else 0
    )
    assert_agrees(hlo.evaluate, function, a.astype(dtype))


@pytest.mark.parametrize("algorithm", lax.RandomAlgorithm, ids=lambda a: a.name)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_random_bits_are_those_of_xla(algorithm, dtype):
    def draw(key):
        return [
            lax.rng_bit_generator(key, dims, dtype, algorithm)
            for dims in ((), (3, 5), (3, 4, 2), (7, 12))
        ]

    with jax.enable_x64():
        assert_agrees(hlo.evaluate, draw, np.uint32([7, 2**31, 2**32 - 2, 2**32 - 1]))


OTHERS = {
    "lexsort": lambda x: jnp.lexsort([x, jnp.floor(x)]),
    "descending sort": lambda x: jnp.argsort(
        jnp.where(x > 1, jnp.nan, jnp.round(x)), 0, descending=True
    ),
    "running": lambda x: (
        lax.cummax(x, 1, reverse=True),
        lax.cumprod(x, 0),
        lax.cumlogsumexp(x, 1),
    ),
    "arg extremes": lambda x: (jnp.argmin(jnp.round(x)), jnp.argmax(x.at[2, 30].set(jnp.nan), 1)),
    "fft": lambda x: (jnp.fft.fft2(x), jnp.fft.irfft2(jnp.fft.rfft2(x))),
    "narrow types": lambda x: [
        (x * 3).astype(t) for t in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn, jnp.int4)
    ],
    "bit casts": lambda x: lax.bitcast_convert_type(
        lax.bitcast_convert_type(x, jnp.uint4).reshape(6, -1, 4), jnp.int16
    ),
    "complex": lambda x: [
        f(x + 1j * x[::-1])
        for f in (jnp.tanh, jnp.log1p, jnp.expm1, jnp.sign, lax.rsqrt, lambda z: z**z)
    ],
    "histogram": lambda x: jnp.histogram(x, 5, (-2, 2)),
    "search": lambda x: jnp.searchsorted(jnp.sort(x[0]), x),
}


@both_engines
@pytest.mark.parametrize("function", OTHERS.values(), ids=OTHERS)
def test_other_operations(run, function):
    assert_agrees(run, function, programs.normal(6, 40))
