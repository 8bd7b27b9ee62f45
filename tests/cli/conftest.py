import io
import sys

import pytest

from rooftop.cli import main


@pytest.fixture
def rooftop(monkeypatch, capsys):
    """Runs the command in this process, and returns its status, stdout and stderr."""

    def run(*arguments, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rooftop", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run
