import pytest

from hlo_dialect.tools.commands import diff, opt, run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a fresh folder, and gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def go(program, *flags):
        try:
            status = {"diff": diff, "opt": opt, "run": run}[program].main(list(map(str, flags)))
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return go
