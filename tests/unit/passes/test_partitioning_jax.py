"""Our partition of what JAX emits gives what JAX computes, in Shardy's form and in GSPMD's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from partitions import checked_partition, traffic

import hlo_dialect as hlo

NAMES = [
    f"{name}.{style}"
    for name in (
        "partly_manual",
        "nested_manual",
        "loop_in_manual",
        "manual_without_operands",
        "open_dimension",
        "narrow_floats",
        "batched_library_call",
    )
    for style in ("shardy", "gspmd")
]


@pytest.fixture(scope="module")
def partition_of():
    """The number of devices is fixed when JAX starts, so it runs in a process of its own."""
    script = Path(__file__).parents[1] / "helpers/programs_on_a_mesh.py"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = json.loads(subprocess.check_output([sys.executable, script], env=environment))

    def partition(name):
        text, expected = printed["programs"][name]
        arguments = [np.array(printed["argument"], "f4")]
        return checked_partition(
            hlo.parse(text), arguments, np.array(expected, "f4"), tolerance=1e-6
        )

    return partition


@pytest.mark.parametrize("name", NAMES)
def test_the_result_is_that_of_jax(name, partition_of):
    assert traffic(partition_of(name))


def test_an_unreduced_sum_is_combined_once(partition_of):
    assert traffic(partition_of("unreduced.shardy"))["all-reduce"] == 2 * 4 * 8 * 4 * 3 // 4


def test_a_library_call_runs_on_tiles_of_its_batch(partition_of):
    text = hlo.to_hlo_text(partition_of("batched_library_call.shardy"), layouts=False)
    (call,) = (line for line in text.splitlines() if "potrf" in line)
    assert "[8,4,4]" not in call
