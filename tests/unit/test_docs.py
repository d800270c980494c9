"""Keeps the manual true: its examples run, its links lead somewhere, and its tables are current."""

import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import hlo_dialect as hlo

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_on_the_examples(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith("hlo-") and "examples/" in line]


def pages_with(find):
    return pytest.mark.parametrize("page", [*filter(find, PAGES)], ids=lambda page: page.name)


@pytest.fixture
def shell(tmp_path):
    """Runs a command beside a copy of the examples, with standard error among its output."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return partial(subprocess.run, shell=True, cwd=tmp_path, env=environment, **streams)


@pages_with(commands_on_the_examples)
def test_commands_succeed(page, shell):
    for command in commands_on_the_examples(page):
        done = shell(command)
        assert done.returncode == 0, f"{command}\n{done.stdout}"


def shown_on_the_examples(page):
    return [block for block in blocks(page, "console") if "examples/" in block]


@pages_with(shown_on_the_examples)
def test_commands_print_what_is_shown(page, shell):
    """In a `console` block, `...` stands for any text."""
    checker = doctest.OutputChecker()
    for example in re.split(r"^\$ ", "".join(shown_on_the_examples(page)), flags=re.MULTILINE)[1:]:
        command, _, shown = example.partition("\n")
        printed = shell(command).stdout
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert checker.check_output(shown, printed, flags), f"{command}\n{printed}"


@pages_with(lambda page: blocks(page, "pycon"))
def test_python_sessions_print_what_is_shown(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(blocks(page, "pycon"))
    session = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    outcome = doctest.DocTestRunner().run(session)
    assert outcome.attempted
    assert not outcome.failed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pages_with(None)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if page.name not in readme] == []


def test_every_public_name_is_documented():
    text = (ROOT / "docs/python-api.md").read_text()
    assert [name for name in hlo.__all__ if not re.search(rf"`{name}[`(]", text)] == []


def test_generated_tables_are_current():
    pages = runpy.run_path(str(ROOT / "docs/write_reference.py"))["pages"]()
    assert [path.name for path, text in pages if path.read_text() != text] == [], "run `make docs`"
