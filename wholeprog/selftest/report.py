"""Running the selftest's steps in order, and the report that is safe to paste."""

from __future__ import annotations

import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from wholeprog.device import RawDevice, Switch
from wholeprog.errors import DeviceError, DeviceFault, Error, PlanError
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest import ladder
from wholeprog.runtime.selftest.step import LadderStep, Measurements
from wholeprog.selftest.environment import device_facts, host_facts

Report = dict[str, Any]
Outcome = dict[str, Any]

REPORT_VERSION = 1
# No step starts after this, and none takes much over a minute, which keeps a whole run under eight.
LAST_START_SECONDS = 400.0
_OPENING_SWITCHES = (Switch.SHARED_COPY_GROUP, Switch.BAR0_DOORBELL, Switch.SAME_ADDRESSES)
_REJECTED_SET_UP = re.compile(r"Xid (13|69)\b")


class Skipped(Error):
    """A step cannot be run here, for the reason given."""


@dataclass
class Session:
    """One run of the selftest.

    Attributes:
        evidence: what the running step wants in the report beside its result, whether or not it passes.
        skipped: the names of the steps that the user wants left out.
        began: when the run started, on `time.monotonic`'s clock.
    """

    evidence: dict[str, Any] = field(default_factory=dict)
    skipped: Sequence[str] = ()
    began: float = field(default_factory=time.monotonic)

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() - self.began > LAST_START_SECONDS


def climb(
    open_raw: Callable[[], RawDevice],
    after_step: Callable[[Report, Outcome], None],
    session: Session | None = None,
    further: Sequence[LadderStep] = (),
) -> Report:
    """Run the ladder and any `further` steps, and return the report.

    The ladder alone stops at its first failure. With further steps, only a fault or the loss of the device
    stops it. `after_step` is given the report so far and the outcome of each step, as that ends.
    """
    session = session or Session()
    report: Report = {"selftest": REPORT_VERSION, "passed": False, "host": host_facts(), "device": None}
    with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        warnings.simplefilter("always", RuntimeWarning)  # which is how a failed teardown shows
        subject: Any = None  # the raw device, and later the launcher's

        def open_first(_: None) -> None:
            nonlocal subject
            subject = stack.enter_context(closing(open_raw()))
            report["device"] = device_facts(subject)

        def reopen(_: RawDevice) -> None:
            """The launcher needs an unused ring."""
            nonlocal subject
            stack.close()
            subject = stack.enter_context(Device(open_raw()))

        openings = LadderStep("open", open_first, switches=_OPENING_SWITCHES), LadderStep("reopen", reopen)
        steps = [openings[0], *ladder.RAW_STEPS, openings[1], *ladder.KERNEL_STEPS, *further]
        optional = [step.name for step in steps if step not in openings]
        if unknown := [name for name in session.skipped if name not in optional]:
            raise PlanError(f"there is no step {unknown[0]!r} to skip; the steps are: {', '.join(optional)}")
        report["steps"], report["warnings"] = [{"name": step.name, "result": "not run"} for step in steps], []
        for number, step in enumerate(steps):
            outcome, error = _attempt(step, subject, session)
            report["steps"][number] = outcome
            report["warnings"] = [_without_home(str(warning.message)) for warning in caught]
            after_step(report, outcome)
            if error and (not further or step in openings or isinstance(error, DeviceFault | DeviceError)):
                break
    report["warnings"] = [_without_home(str(warning.message)) for warning in caught]
    report["passed"] = all(outcome["result"] in ("passed", "skipped") for outcome in report["steps"])
    return report


def _attempt(step: LadderStep, subject: Any, session: Session) -> tuple[Outcome, Exception | None]:
    started, failure = time.perf_counter(), None
    session.evidence = {}
    outcome: Outcome
    try:
        if subject and not step.applies(subject.facts):
            raise Skipped(f"{subject.facts.name} has no such feature")
        if step.name in session.skipped:
            raise Skipped("as asked")
        if session.out_of_time:
            raise Skipped("the selftest's time is up")
        figures: Measurements = step.check(subject) or {}
        outcome = {"result": "passed"}
        if figures:
            outcome["figures"] = {label: round(value, 2) for label, value in figures.items()}
    except Skipped as reason:
        outcome = {"result": "skipped", "reason": _without_home(str(reason))}
    except Exception as error:  # a bug of ours belongs in the report too
        failure = error
        outcome = {"result": "failed", "error": _without_home(f"{type(error).__name__}: {error}")}
        outcome |= _advice(step, subject, error)
    seconds = round(time.perf_counter() - started, 3)
    return {"name": step.name, **outcome, **session.evidence, "seconds": seconds}, failure


def _advice(step: LadderStep, subject: Any, error: Exception) -> Outcome:
    """The switches that are still off and may help, and the step's own advice."""
    # A device that did not open has no facts. A switch can help only if the driver refused a request.
    on_gpu = subject.facts.kind == "nvidia" if subject else "failed with" in str(error)
    if not on_gpu:
        return {}
    suspects = (*step.switches, *(ladder.SET_UP_SWITCHES if _REJECTED_SET_UP.search(str(error)) else ()))
    untried = [
        each.value for each in dict.fromkeys(suspects) if not subject or each not in subject.facts.switches
    ]
    return {key: value for key, value in (("switches_to_try", untried), ("advice", step.advice)) if value}


def _without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text
