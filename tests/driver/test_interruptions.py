"""Ctrl-C at each line of the launcher in turn. The device must stay usable, and give right results."""

import sys

import numpy as np
import pytest

import wholeprog as wp
from tests.driver.model.facts import GB10
from wholeprog.runtime.selftest.ladder import kernels

WIDE = wp.Scalar("wide", np.int64)


def interrupted(action, folders, seen):
    """Run `action`, and interrupt it at the first line that has not been tried. Returns that line, if any."""
    places = []

    def trace(frame, event, _):
        place = (frame.f_code.co_filename, frame.f_lineno)
        if not any(folder in place[0] for folder in folders):
            return None
        if event == "line" and place not in seen:
            seen.add(place)
            places.append(place)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return places[0] if places else None


def submit_and_poll(device, program, spare):
    program.submit()
    program["wide"] = 2
    submission = program.submit()
    while not submission.done:
        pass


ACTIONS = {
    "run": lambda device, program, spare: program.run(),
    "submit": submit_and_poll,
    "load": lambda device, program, spare: device.load(program.image).close(),
    "bind": lambda device, program, spare: (program.bind({"out": spare["out"]}), program.run()),
    "close": lambda device, program, spare: (program.submit(), device.close()),
}


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        *(
            pytest.param("software", name, marks=() if name == "run" else pytest.mark.long)
            for name in ACTIONS
        ),
        *(pytest.param("nvidia", name, marks=pytest.mark.long) for name in ("run", "close")),
    ],
)
def test_ctrl_c_at_any_line_leaves_the_device_ready(install, kind, action):
    out = wp.Buffer("out", np.int64, 2)
    schedule = wp.repeat(2, lambda i: kernels()["scalars"].launch(out[i], 0, i, WIDE, grid=1, block=1))
    image, seen, kernel = wp.Plan(schedule).realize("sm_121"), set(), install(GB10)
    device = None
    while True:
        device = device or wp.open_device(kind)
        program, spare = device.load(image), device.load(image)
        program["wide"] = 1
        place = interrupted(lambda: ACTIONS[action](device, program, spare), ["/wholeprog/runtime/"], seen)  # noqa: B023
        if action == "close":
            device = device.close()
            kernel.assert_clean()
        else:
            program.run(timeout=10)
            assert program["out"].get().tolist() == [program["wide"], program["wide"] + 1000], place
            assert wp.run(image, {"wide": 3}, device, timeout=10)["out"].tolist() == [3, 1003], place
        if place is None:
            break
    assert len(seen) > 40
    if device:
        device.close()
    kernel.assert_clean()
