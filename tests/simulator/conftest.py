import pytest

from wholeprog.simulator.engine import program
from wholeprog.simulator.jit import tiering


@pytest.fixture
def compile_after(monkeypatch):
    """Sets the entries after which a chunk is compiled, for kernels that are decoded from then on."""

    def choose(entries):
        monkeypatch.setattr(tiering, "HOT", entries)
        monkeypatch.setattr(tiering._allowance, "available", lambda: True)
        monkeypatch.setattr(program, "_programs", [])
        return program._programs

    return choose
