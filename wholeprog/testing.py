"""A pytest plug-in. A test that takes one of its fixtures runs once for each target, with the checks on.

Installing wholeprog registers it, so a test file needs no import.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest
from numpy.typing import NDArray

from wholeprog.compiler.builders import MAIN_TARGETS
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import TARGETS
from wholeprog.errors import DeviceFault
from wholeprog.runtime.device import DEVICE_KINDS, Device, open_device, run
from wholeprog.triton import enabled

__all__ = ["wp_device", "wp_run", "wp_target", "wp_triton"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("wholeprog")
    group.addoption(
        "--wp-target",
        action="append",
        choices=list(TARGETS),
        help="Run kernel tests for this target; may be repeated. By default, sm_86 and sm_121.",
    )
    group.addoption("--wp-device", choices=DEVICE_KINDS, default="software", help="Where kernel tests run.")
    group.addoption("--wp-no-check", action="store_true", help="Do not look for races, which is quicker.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "wholeprog(targets=None, check=True): the targets that a kernel test suits, and its checks"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "wp_target" not in metafunc.fixturenames:
        return
    suited = _settings(metafunc.definition).get("targets")
    suited = [suited] if isinstance(suited, str) else suited
    if unknown := set(suited or ()) - TARGETS.keys():
        pytest.fail(
            f"{metafunc.definition.name}: {sorted(unknown)} is not among {list(TARGETS)}", pytrace=False
        )
    asked = metafunc.config.getoption("wp_target") or _gpu_target(metafunc.config)
    unsuited = pytest.mark.skip(reason=f"it is for {' and '.join(suited or ())}")
    cases = [
        pytest.param(target, marks=() if not suited or target in suited else unsuited)
        for target in dict.fromkeys(asked or suited or map(str, MAIN_TARGETS))
    ]
    metafunc.parametrize("wp_target", cases, indirect=True)


def _settings(test: Any) -> dict[str, Any]:
    """The keywords of a test's markers. Its own outrank those of its class and its file."""
    settings: dict[str, Any] = {}
    for marker in reversed(list(test.iter_markers("wholeprog"))):
        if marker.args or marker.kwargs.keys() - {"targets", "check"}:
            pytest.fail(f"{test.name}: the wholeprog marker takes only targets= and check=", pytrace=False)
        settings |= marker.kwargs
    return settings


def _gpu_target(config: pytest.Config) -> list[str]:
    if config.getoption("wp_device") == "software":
        return []
    with open_device(config.getoption("wp_device")) as device:
        config.option.wp_target = [device.target.name]  # so that the GPU is asked only once
    return list(config.option.wp_target)


@pytest.fixture
def wp_target(request: pytest.FixtureRequest) -> str:
    """The name of the target that this run of the test is for."""
    return str(request.param)


@pytest.fixture
def wp_device(request: pytest.FixtureRequest, wp_target: str) -> Iterator[Device]:
    """An open device for the target. A software device looks for races and reads of unwritten memory."""
    kind = request.config.getoption("wp_device")
    may_check = kind == "software" and not request.config.getoption("wp_no_check")
    with open_device(
        kind, wp_target, check=may_check and _settings(request.node).get("check", True)
    ) as device:
        yield device


@pytest.fixture
def wp_run(wp_device: Device) -> Callable[..., dict[str, NDArray[Any]]]:
    """`wp_run(schedule_or_plan, inputs=None, timeout=None, **options)` runs it and returns every buffer.

    The options are those of `Plan.realize`, such as `dispatch`.
    """

    def wp_run(
        plan: Schedule | Plan,
        inputs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> dict[str, NDArray[Any]]:
        __tracebackhide__ = True
        image = (plan if isinstance(plan, Plan) else Plan(plan)).realize(wp_device.target, **options)
        try:
            return run(image, inputs, wp_device, timeout=timeout)
        except DeviceFault as fault:
            raise fault.with_traceback(None) from None  # The launcher's frames say nothing of the kernel.

    return wp_run


@pytest.fixture
def wp_triton(wp_device: Device) -> Iterator[Device]:
    """Triton kernels run on CPU tensors throughout the test."""
    with enabled(device=wp_device) as device:
        yield device
