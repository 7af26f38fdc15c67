"""A driver for Triton, which stands where its CUDA driver would.

Triton itself binds, specialises, autotunes and compiles a call. It then hands the driver a cubin and the
arguments, which is where wholeprog takes over.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

from wholeprog.dsl.module import Kernel, load
from wholeprog.encoding import targets
from wholeprog.encoding.targets import WARP_SIZE, Target
from wholeprog.errors import PlanError
from wholeprog.triton.calls import TritonCall

VERSIONS = ("3.9",)
"""The releases of Triton that are known to work. Its driver interface changes from each to the next."""

_ACTIVE_DRIVER = threading.RLock()  # Triton has one for the whole process.


def imported_triton() -> Any:
    try:
        triton, _ = import_module("triton"), import_module("torch")
    except ImportError as error:
        raise PlanError(f"wholeprog.triton needs {error.name}: pip install 'wholeprog[triton]'") from error
    if ".".join(triton.__version__.split(".")[:2]) not in VERSIONS:
        raise PlanError(
            f"Triton {triton.__version__} is installed, and wholeprog works with {', '.join(VERSIONS)}"
        )
    if triton.knobs.runtime.interpret:
        raise PlanError("TRITON_INTERPRET is set, so Triton would compile nothing for wholeprog to run")
    return triton


@lru_cache(maxsize=1024)
def _kernel(cubin: bytes, name: str) -> Kernel:
    return load(cubin)[name]


class Driver(ABC):
    """The methods are those that Triton calls on `triton.runtime.driver.active` and on its `utils`."""

    def __init__(self, target: Target, sm_count: int) -> None:
        self.target = target
        self.sm_count = sm_count
        self.utils = self
        self._triton = imported_triton()

    @abstractmethod
    def take(self, call: TritonCall) -> None:
        """Do what a launch means under this driver."""

    @abstractmethod
    def milliseconds(self, launching: Callable[[], object]) -> float:
        """The time of the launches that a function makes. Autotuning compares these."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        # Reading `active` would look for a GPU, and fail where there is none.
        drivers, testing = self._triton.runtime.driver, self._triton.testing
        with _ACTIVE_DRIVER:
            before, original = drivers._active, testing.do_bench
            drivers.set_active(self)
            testing.do_bench = (
                _benchmark  # The original launches until 100 ms of the device's time have passed.
            )
            try:
                yield
            finally:
                drivers.set_active(before)
                testing.do_bench = original

    def get_current_target(self) -> Any:
        return self._triton.backends.compiler.GPUTarget("cuda", self.target.sm, WARP_SIZE)

    def get_current_device(self) -> int:
        """Triton keeps compiled kernels by this number, so each target has its own, and no GPU has it."""
        return -self.target.sm

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return import_module("torch").device("cpu")

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self.target.sm, 10)

    def get_benchmarker(self) -> Callable[..., Any]:
        return _benchmark

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        return {
            "max_shared_mem": self.target.max_shared_bytes,
            "max_num_regs": targets.REGISTERS_PER_SM,
            "multiprocessor_count": self.sm_count,
            "warpSize": WARP_SIZE,
        }

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """A module, a function, its registers, its spilled words and its largest block.

        With no module, Triton has nothing to unload once this driver is gone.
        """
        kernel = _kernel(cubin, name)
        image = kernel.image(self.target)
        blocks = range(targets.MAX_BLOCK_THREADS, 0, -WARP_SIZE)
        fitting = (n for n in blocks if targets.resident_blocks(self.target, n, image.registers, 0, 1))
        return None, kernel, image.registers, image.stack // 4, next(fitting)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return partial(_launch, source.signature, metadata)


def _active() -> Any:
    """Triton keeps launchers and benchmarkers for good, so they have to ask which driver is in charge now."""
    return import_module("triton").runtime.driver.active


def _launch(signature: dict[str, Any], metadata: Any, *given: Any) -> None:
    x, y, z, _stream, kernel, _packed, description, enter_hook, exit_hook, *arguments = given
    if enter_hook:
        enter_hook(description)
    _active().take(
        TritonCall(kernel, metadata, (x, y, z), list(signature), list(signature.values()), arguments)
    )
    if exit_hook:
        exit_hook(description)


def _benchmark(
    fn: Callable[[], object],
    warmup: float = 0,
    rep: float = 0,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """As `triton.testing.do_bench`, from one run."""
    driver = _active()
    if not isinstance(driver, Driver):
        return driver.get_benchmarker()(fn, warmup, rep or 100, grad_to_none, quantiles, return_mode)
    for tensor in grad_to_none or ():
        tensor.grad = None
    taken = driver.milliseconds(fn)
    if quantiles is not None and len(quantiles) > 1:
        return [taken] * len(quantiles)
    return [taken] if quantiles is None and return_mode == "all" else taken
