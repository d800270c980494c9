"""The native engine against the reference, on random fusions and loops with odd sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_modules import ODD_SIZES, random_module
from support import assert_same, native

import hlo_dialect as hlo

seeds = st.integers(0, 2**32)
LARGE = {"sizes": (*ODD_SIZES, 130, 257, 1000), "most_elements": 400_000, "steps": 8}


@pytest.mark.parametrize(
    "options", [{}, {"sizes": ODD_SIZES}, LARGE], ids=["small", "odd", "large"]
)
@given(seeds)
def test_engines_agree(options, seed):
    module, arguments = random_module(seed, **options)
    assert_same(native(module, *arguments), hlo.evaluate(module, *arguments))
