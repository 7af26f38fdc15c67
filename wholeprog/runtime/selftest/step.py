"""What a step of the selftest is, and the two helpers that nearly every step uses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wholeprog.device import DeviceFacts, Switch
from wholeprog.dsl.plan import Plan
from wholeprog.errors import Error
from wholeprog.runtime.device import Device, run

Measurements = dict[str, float]

KERNEL_SECONDS = 30.0  # on a GPU they take milliseconds; the software device compiles them first


@dataclass(frozen=True)
class LadderStep:
    """One check of a device.

    Attributes:
        check: takes the open device, raises if something is wrong, and may return what it measured.
        applies: whether a device has the feature at all. If not, the step is reported as skipped.
        switches: the ones to try if it fails on a GPU, the likeliest first.
        advice: anything else that is worth suspecting then.
    """

    name: str
    check: Callable[[Any], Measurements | None]
    applies: Callable[[DeviceFacts], bool] = lambda _: True
    switches: tuple[Switch, ...] = ()
    advice: str = ""


def expect(what: str, found: ArrayLike, wanted: ArrayLike) -> None:
    """Raise an error that shows the first wrong value, unless all are right."""
    found, wanted = (each.ravel() for each in np.broadcast_arrays(found, wanted))
    wrong = np.flatnonzero(found != wanted)
    if len(wrong):
        first = wrong[0]
        is_, should = (
            hex(each) if isinstance(each, int) else each for each in (found.item(first), wanted.item(first))
        )
        raise Error(
            f"{len(wrong):,} of {len(found):,} values of {what} are wrong; "
            f"the first, number {first}, is {is_} and should be {should}"
        )


def results(
    device: Device, plan: Plan, dispatch: str = "v1", inputs: Mapping[str, Any] | None = None
) -> dict[str, NDArray[Any]]:
    """Run a plan, and return its buffers."""
    return run(plan.realize(device.target, dispatch=dispatch), inputs, device, timeout=KERNEL_SECONDS)
