"""Follows CONTRIBUTING.md's recipe on a copy of the source, with and without its later steps."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest
from folders import ROOT

RECIPE = {
    path: textwrap.dedent(code)
    for path, code in re.findall(
        r"```python\n +# (\S+\.py)\n(.*?) *```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL
    )
}
DEFINITION, SEMANTICS, INDEX_MAP = RECIPE
CUBE = {
    "hlo_dialect/ops/elementwise.py": '@hlo_op\nclass CubeOp(UnaryOp):\n    name = "hlo.cube"\n',
    "interpreters/reference/families/elementwise.py": (
        "semantics(ops.CubeOp)(lambda _, op, x: x * x * x)\n"
    ),
}
# Prints, for a static module and for one with either dimension dynamic, how it ran natively.
PROGRAM = """
import warnings
import numpy as np
import hlo_dialect as hlo
from argparse import Namespace
from hlo_dialect.tools.engines.native_stages import write_steps

for dims, live in ("3,4", (3, 4)), ("<=3,4", (2, 4)), ("3,<=4", (3, 3)):
    module = hlo.parse(f"y = cube(f32[{dims}] x) ROOT z = roll(y), dimensions={{1}}")
    module = hlo.parse(hlo.to_mlir(module))
    x = np.arange(np.prod(live), dtype="f4").reshape(live)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for result in hlo.evaluate(module, x), hlo.compile(module)(x):
            assert np.array_equal(result, np.roll(x**3, 1, 1)), (dims, result)
    if warned:
        assert "(roll)" in str(warned[0].message)
        print("refused")
    else:
        print(write_steps(module, Namespace(cpu=None)).count("in Python"), "in Python")
"""


def with_no_rule(definition):
    return definition.partition("    def dimension_rule")[0]


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (RECIPE, ["1 in Python", "1 in Python", "refused"]),
        (RECIPE | {INDEX_MAP: ""}, ["2 in Python", "2 in Python", "refused"]),
        (
            RECIPE | {INDEX_MAP: "", DEFINITION: with_no_rule(RECIPE[DEFINITION])},
            ["2 in Python", "refused", "refused"],
        ),
    ],
    ids=["whole", "no index map", "no dimension rule"],
)
def test_a_missing_step_is_slow_or_refused_but_never_wrong(edits, expected, tmp_path):
    package = tmp_path / "hlo_dialect"
    shutil.copytree(ROOT / "hlo_dialect", package)
    for path, code in (edits | CUBE).items():
        with (package / path.removeprefix("hlo_dialect/")).open("a") as file:
            file.write(f"\n\n{code}")
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == expected, done.stderr
