import re
from functools import cache
from pathlib import Path

import pytest

from tests.conftest import Finished
from wholeprog.cli import main

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs `wholeprog exec` in an empty folder. A .cu file's bare name stands for one of PROGRAMS."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.raise_signal", lambda _: None)  # a program that crashes must not end pytest

    def run(*words):
        words = [PROGRAMS / word if (PROGRAMS / word).is_file() else word for word in map(str, words)]
        with pytest.raises(SystemExit) as stopped:
            main(["exec", *map(str, words)])
        return Finished(stopped.value.code, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def line():
    """Gives "runtime.cu:12" for the line of that program whose comment has "@" and the mark."""

    @cache
    def line(mark, program="runtime.cu"):
        lines = (PROGRAMS / program).read_text().splitlines()
        (number,) = (n for n, text in enumerate(lines, 1) if re.search(rf"// @{mark}$", text))
        return f"{program}:{number}"

    return line
