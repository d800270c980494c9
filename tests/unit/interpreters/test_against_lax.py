"""Both engines against `jax.lax`, over random configurations."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support import assert_same, native

import hlo_dialect as hlo

sizes = st.integers(1, 4)
few = settings(max_examples=settings().max_examples // 3)


def numbers(*dims):
    """Small whole numbers, so that sums are exact."""
    return np.random.default_rng(dims).integers(1, 9, dims).astype(np.float32)


def assert_agrees(function, *arguments):
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    expected, module = np.asarray(lowered.compile()(*arguments)), hlo.parse(lowered.as_text("hlo"))
    assert_same(hlo.evaluate(module, *arguments), expected)
    assert_same(native(module, *arguments), expected)


def subset(draw, items):
    return tuple(item for item in items if draw(st.booleans()))


@st.composite
def addressing(draw):
    """The operand's sizes, the slices' sizes, indices, and the five lists of dimensions."""
    dims = draw(st.lists(sizes, min_size=1, max_size=3))
    batching = subset(draw, range(len(dims) - 1))[:1]
    others = [d for d in range(len(dims)) if d not in batching]
    collapsed = subset(draw, others)
    indexed = tuple(draw(st.permutations(others)))[: draw(st.integers(1, len(others)))]
    slices = [
        1 if d in batching + collapsed else draw(st.integers(1, n)) for d, n in enumerate(dims)
    ]
    batch = draw(st.lists(sizes, max_size=2))
    paired = tuple(draw(st.integers(0, len(batch))) for _ in batching)
    for dim, place in zip(batching, paired, strict=True):
        batch.insert(place, dims[dim])
    kept = len(others) - len(collapsed)
    window = tuple(sorted(draw(st.permutations(range(len(batch) + kept)))[:kept]))
    indices = np.random.default_rng(draw(st.integers(0, 99))).integers(
        -1, 4, (*batch, len(indexed))
    )
    return dims, slices, indices.astype(np.int32), (window, collapsed, indexed, batching, paired)


@few
@given(addressing())
def test_gather(case):
    dims, slices, indices, lists = case
    numbering = lax.GatherDimensionNumbers(*lists)
    assert_agrees(
        lambda x, i: lax.gather(x, i, numbering, slices, mode="promise_in_bounds"),
        numbers(*dims),
        indices,
    )


@few
@given(addressing(), st.sampled_from([lax.scatter_add, lax.scatter_max, lax.scatter_sub]))
def test_scatter(case, scatter):
    dims, slices, indices, lists = case
    window, collapsed, _, batching, _ = lists
    batch = iter(indices.shape[:-1])
    within = (size for d, size in enumerate(slices) if d not in collapsed + batching)
    updates = numbers(
        *(next(within if d in window else batch) for d in range(indices.ndim - 1 + len(window)))
    )
    numbering = lax.ScatterDimensionNumbers(*lists)
    assert_agrees(
        lambda x, i, u: scatter(x, i, u, numbering, mode="drop"),
        numbers(*dims),
        indices,
        updates + 9,
    )


def each_dimension(rank, values):
    return st.lists(values, min_size=rank, max_size=rank)


def geometry(data, rank, least_padding):
    """Strides, padding, and the dilations of the operand and of the window."""
    edges, factors = st.integers(least_padding, 2), each_dimension(rank, st.integers(1, 2))
    return data.draw(
        st.tuples(factors, each_dimension(rank, st.tuples(edges, edges)), factors, factors)
    )


@few
@given(st.data(), st.integers(1, 2), st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]))
def test_convolution(data, rank, groups):
    features, batches = groups
    inputs, outputs = data.draw(sizes), data.draw(st.sampled_from([1, 2, 9]))
    image = {"N": 2 * batches, "C": inputs * features, "H": 7, "W": 6}
    kernel = {"O": outputs * features * batches, "I": inputs, "H": data.draw(sizes), "W": 2}
    labels = [
        "".join(data.draw(st.permutations(each + "HW"[:rank]))) for each in ("NC", "OI", "NC")
    ]
    options = (*geometry(data, rank, -1), labels, features, batches)
    assert_agrees(
        lambda x, w: lax.conv_general_dilated(x, w, *options) + 0.5,
        numbers(*(image[label] for label in labels[0])),
        numbers(*(kernel[label] for label in labels[1])),
    )


@few
@given(
    st.data(),
    st.lists(st.integers(3, 6), min_size=1, max_size=3),
    st.sampled_from([(0.0, lax.add), (-np.inf, lax.max)]),
)
def test_reduce_window(data, dims, reduction):
    window, options = (
        data.draw(each_dimension(len(dims), st.integers(1, 3))),
        geometry(data, len(dims), 0),
    )
    assert_agrees(lambda x: lax.reduce_window(x, *reduction, window, *options), numbers(*dims))


@few
@given(st.data(), st.lists(st.integers(4, 6), min_size=1, max_size=3))
def test_pad(data, dims):
    edge = st.integers(-2, 3)
    padding = data.draw(each_dimension(len(dims), st.tuples(edge, edge, st.integers(0, 2))))
    assert_agrees(lambda x: lax.pad(x, np.float32(-1), padding), numbers(*dims))


@few
@given(
    st.data(),
    st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 7, 19]), max_size=2), min_size=4, max_size=4),
)
def test_dot(data, groups):
    batch, contracting, *free = groups[0][:1], *groups[1:]
    operands, places = [], []
    for own in free:
        dims = batch + contracting + own
        places.append(data.draw(st.permutations(range(len(dims)))))
        operands.append(numbers(*(dims[places[-1].index(d)] for d in range(len(dims)))))
    summed = [each[len(batch) : len(batch) + len(contracting)] for each in places]
    numbering = (summed, [each[: len(batch)] for each in places])
    assert_agrees(lambda x, y: lax.dot_general(x, y, numbering), *operands)
