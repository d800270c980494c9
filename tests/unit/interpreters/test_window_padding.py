"""A reduce-window skips its padding and holes, whatever its initial value is."""

import numpy as np
import pytest
from support import after_passes, assert_same, both_engines, entry_module, reducer

import hlo_dialect as hlo

# The second is the same sum, but no engine or pass can tell its identity.
REDUCERS = (
    reducer("add", "s32")
    + """roundabout { a = s32[] parameter(0) b = s32[] parameter(1)
      n = s32[] negate(b) ROOT r = s32[] subtract(a, n) }"""
)
X, TEN = np.int32([1, 2]), np.int32(10)
any_reducer = pytest.mark.parametrize("combine", ["add", "roundabout"])


@both_engines
@any_reducer
@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ("size=2 pad=1_0", [11, 13]),
        ("size=1 pad=1_1", [10, 11, 12, 10]),
        ("size=1 lhs_dilate=2", [11, 10, 12]),
        ("size=3 pad=2_2 lhs_dilate=3", [11, 11, 11, 12, 12, 12]),
        ("size=70 pad=69_0", [11, 13]),
        ("size=70 pad=35_34", [13, 13]),
    ],
)
def test_the_initial_value_counts_once(run, combine, window, expected):
    module = entry_module(
        f"""x = s32[2] parameter(0) init = s32[] parameter(1)
        ROOT r = reduce-window(x, init), window={{{window}}}, to_apply={combine}""",
        REDUCERS,
    )
    assert_same(run(module, X, TEN), np.int32(expected))
    after_passes(module, "algsimp", X, TEN)


@both_engines
@any_reducer
def test_windows_over_nothing_but_padding(run, combine):
    module = entry_module(
        f"""x = s32[0] parameter(0) init = s32[] parameter(1)
        ROOT r = reduce-window(x, init), window={{size=2 pad=2_1}}, to_apply={combine}""",
        REDUCERS,
    )
    assert_same(run(module, X[:0], TEN), np.int32([10, 10]))


@both_engines
@any_reducer
def test_a_window_skips_what_is_not_live(run, combine):
    module = entry_module(
        f"""x = s32[<=4] parameter(0) init = s32[] parameter(1)
        ROOT r = reduce-window(x, init), window={{size=3 pad=1_1}}, to_apply={combine}""",
        REDUCERS,
    )
    assert_same(run(module, X, TEN), np.int32([13, 13]))
    hlo.run_passes(module, "dynamic_padder")
    assert_same(run(module, X, TEN), np.int32([13, 13]))
