import importlib

import pytest


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def triton(torch):
    return pytest.importorskip("triton")


@pytest.fixture
def programs(triton):
    return importlib.import_module("tests.triton.programs")
