"""`wholeprog selftest`: climbs the ladder, stops at the first failure, and writes a report to paste."""

from __future__ import annotations

import json as json_text
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from wholeprog.cli.environment import device_facts, host_facts
from wholeprog.cli.output import DeviceOption, JsonOption, TargetOption, print_json, visible
from wholeprog.device import RawDevice
from wholeprog.driver import open_nvidia
from wholeprog.encoding.targets import SM86, find_target
from wholeprog.errors import DeviceError, Error
from wholeprog.files import replacing
from wholeprog.runtime.device import DEVICE_KINDS, Device
from wholeprog.runtime.selftest import ladder

REPORT_VERSION = 1
STEP_NAMES = ("open", *ladder.RAW_STEPS, "reopen", *ladder.KERNEL_STEPS)

Step = Callable[[], ladder.Figures | None]


def steps(open_raw: Callable[[], RawDevice], report: dict[str, Any], stack: ExitStack) -> Iterator[Step]:
    """One for each of STEP_NAMES. The launcher needs an unused ring, hence the second opening."""
    opened: list[Any] = []

    def open_first() -> None:
        opened.append(stack.enter_context(closing(open_raw())))
        report["device"] = device_facts(opened[-1])

    def reopen() -> None:
        stack.close()
        opened.append(stack.enter_context(Device(open_raw())))

    yield open_first
    yield from (partial(step, opened[-1]) for step in ladder.RAW_STEPS.values())
    yield reopen
    yield from (partial(step, opened[-1]) for step in ladder.KERNEL_STEPS.values())


def attempt(name: str, step: Step) -> dict[str, Any]:
    started = time.perf_counter()
    try:
        figures = {label: round(value, 2) for label, value in (step() or {}).items()}
        outcome: dict[str, Any] = {"result": "passed"} | ({"figures": figures} if figures else {})
    except Exception as error:  # a bug of ours belongs in the report too
        outcome = {"result": "failed", "error": without_home(f"{type(error).__name__}: {error}")}
    return {"name": name, **outcome, "seconds": round(time.perf_counter() - started, 3)}


def without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text


def climb(open_raw: Callable[[], RawDevice], show: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """The report. `show` is given each step's outcome as it ends."""
    report: dict[str, Any] = {
        "selftest": REPORT_VERSION,
        "passed": False,
        "host": host_facts(),
        "device": None,
    }
    outcomes = []
    with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        warnings.simplefilter("always", RuntimeWarning)  # which is how a failed teardown shows
        for name, step in zip(STEP_NAMES, steps(open_raw, report, stack), strict=True):
            outcomes.append(attempt(name, step))
            show(outcomes[-1])
            if outcomes[-1]["result"] == "failed":
                break
        else:
            report["passed"] = True
    report["steps"] = outcomes + [{"name": name, "result": "not run"} for name in STEP_NAMES[len(outcomes) :]]
    report["warnings"] = [without_home(str(warning.message)) for warning in caught]
    return report


def print_outcome(outcome: dict[str, Any]) -> None:
    print(f"  {outcome['result']}  {outcome['name']}", flush=True)
    for label, value in outcome.get("figures", {}).items():
        print(f"            {value:,.2f} {label}")


def opener(device: str, target: str, index: int) -> Callable[[], RawDevice]:
    wanted = find_target(target) if target else None
    if device not in DEVICE_KINDS:
        raise DeviceError(f"unknown device {device!r}; it is {' or '.join(map(repr, DEVICE_KINDS))}")
    if device == "nvidia":
        return partial(open_nvidia, wanted, index)
    if index:
        raise DeviceError(f"there is one software device, and its index is 0, not {index}")
    from wholeprog.simulator import SoftwareDevice

    return partial(SoftwareDevice, wanted or SM86)


def command(
    device: DeviceOption = "software",
    target: TargetOption = "",
    index: Annotated[int, typer.Option(min=0, help="Which GPU.")] = 0,
    report: Annotated[Path, typer.Option(dir_okay=False, help="Where the JSON report goes.")] = Path(
        "wholeprog-selftest.json"
    ),
    json: JsonOption = False,
) -> None:
    """Test a device one feature at a time, and write a report that is safe to paste."""
    found = climb(opener(device, target, index), (lambda _: None) if json else print_outcome)
    if json:
        print_json(found)
    try:
        with replacing(report) as file:
            file.write(json_text.dumps(found, indent=2).encode() + b"\n")
        saved = f"the report is in {visible(report)}"
    except OSError as error:
        saved = f"the report cannot be written to {visible(report)}: {error.strerror}; use --report or --json"
        if found["passed"] and not json:
            raise Error(f"every step passed, but {saved}") from None
    if not found["passed"]:
        failed = next(step for step in found["steps"] if step["result"] == "failed")
        raise Error(f"selftest failed at {failed['name']!r}: {failed['error']}\n{saved}")
    if not json:
        print(f"Every step passed on {visible(found['device']['name'])}; {saved}")
