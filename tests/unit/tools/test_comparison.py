import ml_dtypes
import numpy as np
import pytest

import hlo_dialect as hlo
from hlo_dialect.tools.checking.comparison import Tolerance, compare, scale_of
from hlo_dialect.tools.checking.result_names import result_names

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1, 1e30])
def test_the_default_bound_follows_the_size_of_a_result(size):
    expected = np.float32([1, -2, 0, 3]) * np.float32(size)
    assert not compare(0 * expected, expected).agrees
    assert not compare(expected + np.float32(size / 100), expected).agrees
    assert compare(expected + np.float32(size / 1000), expected).agrees


def test_masks_and_zeros_do_not_set_the_scale():
    assert scale_of(np.float32([0, 0, 0, 0, 2, NAN, -INF])) == 2
    assert scale_of(np.float32([1, 1, 1, -1e30])) == 13 / 4
    assert not compare(np.float32([1, -1e30]) + 1, np.float32([1, -1e30])).agrees


def test_bounds_that_are_given_keep_their_meaning():
    small = np.float32([1e-4, 2e-4])
    assert compare(2 * small, small, Tolerance(absolute=1e-3)).agrees
    assert not compare(2 * small, small, Tolerance(absolute=1e-5, relative=0.5)).agrees
    assert compare(2 * small, small, Tolerance(absolute=0, relative=1)).agrees
    assert not compare(np.nextafter(small, 1), small, Tolerance(relative=0)).agrees


def test_a_flushed_subnormal_agrees():
    assert compare(np.float32([0]), np.float32([1e-40])).agrees
    assert not compare(np.float16([0]), np.float16([1e-5])).agrees


def test_each_result_has_its_error():
    expected = (np.float32([[4, 4], [4, 4]]), np.float32([NAN, INF]), np.int32([1, 2]))
    actual = (np.float32([[4, 4], [5, 4.5]]), np.float32([NAN, INF]), np.int32([1, 2]))
    comparison = compare(actual, expected, names=["a", "b", "c"])
    assert [(r.agrees, r.error, r.nans) for r in comparison.results] == [
        (False, 0.25, 0),
        (True, 0, 1),
        (True, 0, 0),
    ]
    assert comparison.problem == "a[1, 0] is 5.0 against 4.0; 2 of 4 elements differ"
    assert "result 0[0] on device 1 is" in compare(actual, expected, by_device=True).problem


@pytest.mark.parametrize("dtype", ["f4", "c8", ml_dtypes.bfloat16])
@pytest.mark.parametrize(("a", "b"), [(NAN, 1), (1, NAN), (INF, -INF), (1, INF), (INF, 1)])
def test_what_is_not_finite_must_match(a, b, dtype):
    (result,) = compare(np.array(a, dtype), np.array(b, dtype), Tolerance(1e9, 1e9)).results
    assert (result.agrees, result.error) == (False, INF)


def test_integers_and_shapes_must_match():
    large = np.int64([1 << 62])
    assert not compare(large + 1, large, Tolerance(10, 10)).agrees
    assert compare(large, large.astype("u8")).problem == "s64[1] against u64[1]"


def test_results_have_the_names_that_the_dump_gives_them():
    module = hlo.parse(r"""HloModule m, input_output_alias={ {1}: (0, {}, may-alias) }
    ENTRY main {
      w = f32[2] parameter(0), metadata={op_name="params[\'w\']\033"}
      loss = f32[2] negate(w)
      marked = f32[2] custom-call(loss), custom_call_target="Sharding"
      sorted = (f32[2], f32[2]) custom-call(w), custom_call_target="two"
      ROOT r = tuple(marked, abs(w), sorted)
    }""")
    names = ["result 0 (%loss)", r"result 1 (params['w']\x1b)", "result 2", "result 3"]
    assert result_names(module) == names
