"""What the three commands do with wrong flags, outputs and argument files."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from hlo_dialect.tools.commands import opt, reduce, run

MODULE = """
twice { x = f32[2] parameter(0) ROOT r = f32[2] add(x, x) }
ENTRY main {
  x = f32[2] parameter(0)
  y = f32[2] parameter(1)
  unused = f32[2] call(x), to_apply=twice
  ROOT r = f32[2] subtract(x, y)
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line on m.hlo in a fresh folder, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    Path("m.hlo").write_text(MODULE)

    def go(line):
        program, *flags = line.split()
        try:
            status = {"opt": opt, "run": run, "reduce": reduce}[program].main(["m.hlo", *flags])
        except SystemExit as ending:
            status = ending.code
        return status, "".join(capsys.readouterr())

    return go


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("opt --depth=2", "--depth needs --instruction"),
        ("opt --save-inputs=a.npz", "--save-inputs needs --check-passes"),
        ("opt --check-passes", "--check-passes needs --passes"),
        ("opt --stage=cost-json --split-input-file", "cannot --split-input-file"),
        ("opt --output=", "the value is empty"),
        ("opt other.hlo", "only one FILE is read"),
        ("run --inputs=", "the value is empty"),
        ("run --compare-with=native", "with itself"),
        ("run --abs_error_bound=-1", "0 or more"),
        ("run --rel-error-bound=nan", "0 or more"),
        ("run --engine=xla --profile", "--profile works with"),
        ("run -o result.npy", "saved as an .npz"),
        ("reduce --script=", "the value is empty"),
        ("reduce --compare-with=native", "with itself"),
        ("reduce --script=false --timeout=0", "above 0"),
        ("reduce --script=false --timeout=inf", "above 0"),
    ],
)
def test_wrong_usage(command, line, message):
    status, said = command(line)
    assert status == 2 and message in said


def test_version(command):
    assert command("run --version") == (0, f"hlo-run (hlo-dialect) {version('hlo-dialect')}\n")


def test_repeated_lists_add_up(command):
    status, said = command("opt -p dce -p cse --time-passes")
    assert status == 0 and "unused" not in said and "cse (no change)" in said
    np.save("x.npy", np.float32([5, 7]))
    np.save("y.npy", np.float32([1, 2]))
    line = "run --engine=reference --inputs=x.npy --inputs=y.npy,"
    assert command(line) == (0, "result: f32[2] {4, 5}\n")


def test_an_instruction_of_a_given_computation(command):
    status, said = command("opt --instruction=twice/r")
    assert status == 0 and "add(" in said and "subtract(" not in said


@pytest.mark.parametrize("line", ["opt", "run", "reduce --script=>ran;false"])
def test_an_output_is_refused_before_the_work(command, line):
    for path, cause in [("no/out", "No such file"), ("folder/", "Is a directory")]:
        status, said = command(f"{line} --output={path}")
        assert status == 1 and f"cannot write {path}: {cause}" in said
    assert os.listdir() == ["m.hlo"]


def test_a_read_only_output_is_kept(command, monkeypatch):
    # Modes do not bind the superuser.
    monkeypatch.setattr(os, "access", lambda path, mode: str(path) != "m.hlo")
    assert command("opt -o m.hlo") == (1, "hlo-opt: error: cannot write m.hlo: Permission denied\n")
    assert Path("m.hlo").read_text() == MODULE


def test_an_output_named_for_another_stage(command):
    assert "try --stage=svg" in command("opt -o m.svg")[1]
    assert command("opt -o copy.hlo") == command("opt --stage=hlo --o=m.svg") == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output(command):
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", opt.__name__, "m.hlo"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    expected = "hlo-opt: error: cannot write the output: No space left on device\n"
    assert (done.returncode, done.stderr) == (1, expected)


def test_names_in_an_npz_that_contradict_their_order(command):
    np.savez("slip.npz", y=np.float32([1, 2]), X=np.float32([5, 7]))
    status, said = command("run --engine=reference --inputs=slip.npz")
    assert (
        status == 1 and "in slip.npz: the arrays are called y, X, but the parameters x, y" in said
    )
    np.savez("other.npz", b=np.float32([5, 7]), a=np.float32([1, 2]))
    assert command("run --engine=reference --inputs=other.npz") == (0, "result: f32[2] {4, 5}\n")


def test_a_damaged_npy_header(command):
    np.save("x.npy", np.float32([5, 7]))
    Path("x.npy").write_bytes(Path("x.npy").read_bytes().replace(b"(2,)", b"(2,("))
    status, said = command("run --inputs=x.npy,x.npy")
    assert status == 1 and "cannot read x.npy" in said


def test_the_verifier_explains_a_breakdown_under_no_verify(command):
    Path("m.hlo").write_text("x = f32[2] parameter(0)\nr = f32[2] transpose(x), dimensions={3}")
    status, said = command("run --no-verify --engine=reference")
    assert status == 1 and said.startswith("m.hlo:2:1: error: %r (transpose)")


def test_sigterm_keeps_the_best_so_far(command):
    before = signal.getsignal(signal.SIGTERM)
    Path("test.sh").write_text(f"[ -e ran ] && kill {os.getpid()} && sleep 60; touch ran; false")
    Path("test.sh").chmod(0o755)
    status, said = command("reduce --script=./test.sh")
    assert status == 130 and "subtract(" in said
    assert signal.getsignal(signal.SIGTERM) is before
