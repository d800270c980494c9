"""Runs the lit suite, a file at a time so that pytest can share them out."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[1] / "filecheck"
TESTS = [p for p in SUITE.rglob("*") if p.suffix in (".hlo", ".mlir", ".test")]


@pytest.mark.parametrize(
    "lit_test", sorted(str(p.relative_to(SUITE)) for p in TESTS if "Inputs" not in p.parts)
)
def test_lit(lit_test):
    lit = Path(sys.executable).with_name("lit")
    command = [lit, "--verbose", "--skip-test-time-recording", SUITE / lit_test]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
