"""Random numbers. `rng-bit-generator` gives the bits that XLA:CPU gives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from xdsl.interpreter import Interpreter

from hlo_dialect import ops
from hlo_dialect.errors import require
from hlo_dialect.interpreters.reference.live_arrays import known
from hlo_dialect.interpreters.reference.numerics import convert, widest
from hlo_dialect.interpreters.reference.semantics import semantics, state_of
from hlo_dialect.rounding import ceil_div
from hlo_dialect.values.element_types import Array

_LOW = 0xFFFFFFFF
_WORD = (1 << 64) - 1


@semantics(ops.RngOp)
def rng(interpreter: Interpreter, op: ops.RngOp, a: Array, b: Array) -> Any:
    generator, element, dims = (
        state_of(interpreter).generator,
        op.shape.element,
        known(op.shape.dims),
    )
    if op.distribution == "rng_normal":
        return widest(a) + widest(b) * generator.standard_normal(dims)
    if not element.is_float:
        wide = np.int64 if element.kind == "signed" else np.uint64
        return generator.integers(int(a), max(int(b), int(a) + 1), dims, wide)
    drawn = convert(
        np.asarray(widest(a) + (widest(b) - widest(a)) * generator.random(dims)), element
    )
    # Rounding must not reach the end of the half-open interval.
    return np.where(widest(drawn) >= widest(b), convert(a, element), drawn)


@semantics(ops.RngGetAndUpdateStateOp)
def rng_get_and_update_state(interpreter: Interpreter, op: ops.RngGetAndUpdateStateOp) -> Array:
    state = state_of(interpreter)
    counter, state.rng_counter = state.rng_counter, state.rng_counter + op.delta
    return np.array([counter & _WORD, counter >> 64 & _WORD], np.uint64)


@semantics(ops.RngBitGeneratorOp)
def rng_bit_generator(_: Interpreter, op: ops.RngBitGeneratorOp, state: Array) -> Any:
    shape = op.shape.leaves()[-1]
    words = np.ascontiguousarray(state).reshape(-1)
    require(
        words.nbytes in (16, 24), "the state must be u64[2] or u64[3], not {}", op.operand_shapes[0]
    )
    require(not shape.element.is_complex and shape.element.bits >= 8, "it cannot make {}", shape)
    generate = _three_fry if op.algorithm == "rng_three_fry" else _philox
    next_words, bits = generate(words.view(np.uint64).tolist(), shape.dims, shape.element.bits)
    output = bits.astype(f"u{shape.element.itemsize}").view(shape.element.dtype).reshape(shape.dims)
    next_state = np.array(next_words, np.uint64).view(state.dtype).reshape(state.shape)
    return (next_state, output) if op.shape.is_tuple else output


def _three_fry(state: list[int], dims: tuple[int, ...], width: int) -> tuple[list[int], Array]:
    key, counter, *rest = state
    dims = dims or (1,)
    axis = paired_axis(dims)
    halves = dims if width == 64 else (*dims[:axis], (dims[axis] + 1) // 2, *dims[axis + 1 :])
    counters = np.arange(math.prod(halves), dtype=np.uint64).reshape(halves) + np.uint64(counter)
    words = counters.astype(np.uint32), (counters >> 32).astype(np.uint32)
    low, high = three_fry_rounds(key & _LOW, key >> 32, *words)
    if width == 64:
        bits = low.astype(np.uint64) | high.astype(np.uint64) << 32
    else:
        paired = np.stack([low, high], axis + 1).reshape(
            *dims[:axis], 2 * halves[axis], *dims[axis + 1 :]
        )
        bits = paired.take(range(dims[axis]), axis)
    return [key, counter + counters.size & _WORD, *rest], bits


def paired_axis(dims: tuple[int, ...]) -> int:
    """Two narrow outputs of a block are neighbours along the first even, or largest, dimension."""
    return next((d for d, size in enumerate(dims) if size % 2 == 0), int(np.argmax(dims)))


def three_fry_rounds(key_low: Any, key_high: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on anything with the operators of u32."""
    keys = (key_low, key_high, key_low ^ key_high ^ 0x1BD11BDA)
    x, y = x + key_low, y + key_high
    for step in range(1, 6):
        for rotation in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[step % 3], y + (keys[(step + 1) % 3] + step & _LOW)
    return x, y


def _philox(state: list[int], dims: tuple[int, ...], width: int) -> tuple[list[int], Array]:
    key, low, high = state if len(state) == 3 else (*state, state[0])
    needed = math.prod(dims) * (2 if width == 64 else 1)
    lows = np.arange(ceil_div(needed, 4), dtype=np.uint64) + np.uint64(low)
    highs = (lows < low) + np.uint64(high)
    words = np.stack(philox_rounds(key, lows, highs), 1).astype(np.uint32).reshape(-1)[:needed]
    counter = (high << 64 | low) + len(lows)
    next_state = [key, counter & _WORD, counter >> 64 & _WORD][: len(state)]
    return next_state, words.view(np.uint64) if width == 64 else words


def philox_rounds(key: Any, lows: Any, highs: Any) -> tuple[Any, ...]:
    """Philox-4x32 with 10 rounds (Salmon et al., 2011), on anything with the operators of u64."""
    a, b, c, d = lows & _LOW, lows >> 32, highs & _LOW, highs >> 32
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        keys = (key + step * 0x9E3779B9) & _LOW, ((key >> 32) + step * 0xBB67AE85) & _LOW
        a, b, c, d = (
            second >> 32 ^ b ^ keys[0],
            second & _LOW,
            first >> 32 ^ d ^ keys[1],
            first & _LOW,
        )
    return a, b, c, d
