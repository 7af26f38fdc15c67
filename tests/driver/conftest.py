import pytest

from tests.driver.model.facts import GA10X
from tests.driver.model.kernel import Kernel
from wholeprog.driver import system

LIBC = system.libc


@pytest.fixture
def install(monkeypatch):
    """Puts a new model of the kernel driver in libc's place, and returns it."""
    monkeypatch.delenv("WHOLEPROG_NVIDIA_BRANCH", raising=False)
    monkeypatch.delenv("WHOLEPROG_NVIDIA_SWITCHES", raising=False)

    def install(*chips, release="580.142", sandboxed=False):
        kernel = Kernel(LIBC, chips or [GA10X], release, sandboxed)
        monkeypatch.setattr(system, "libc", kernel)
        monkeypatch.setattr(system, "native_fence", lambda: kernel.fence)
        return kernel

    return install
