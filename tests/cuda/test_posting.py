"""Launches that are posted behave as those that are calls do. The expectations are in programs/posted.cu."""

import pytest

from tests.driver.conftest import install  # noqa: F401
from wholeprog.cuda.dispatch import Dispatcher

SCENES = "in_order+many_shapes+two_streams+errors+then_captured+polled+threaded"


@pytest.fixture
def posted(monkeypatch):
    """How many launches were in each run that reached the device together."""
    lengths, add_posted = [], Dispatcher.add_posted

    def counting(self, issued, launches):
        lengths.append(len(launches))
        add_posted(self, issued, launches)

    monkeypatch.setattr(Dispatcher, "add_posted", counting)
    return lengths


@pytest.mark.parametrize("target", [pytest.param("sm_86", marks=pytest.mark.long), "sm_121"])
def test_posted_launches_keep_their_order_and_arguments(run, posted, target):
    done = run("--target", target, "posted.cu", SCENES)
    assert (done.status, done.err, done.out.count("played")) == (0, "", 7)
    assert sum(posted) > 14_000 and max(posted) == 4096


def test_a_fault_names_the_line_of_the_posted_launch(run, posted, line):
    done = run("--target", "sm_121", "posted.cu", "faulty+two_streams")
    assert (done.status, done.out) == (1, "played faulty\nplayed two_streams\n") and posted[0] > 1400
    assert f"{line('mix', 'posted.cu')}, launched at {line('faulty', 'posted.cu')} " in done.err


def test_a_forked_child_has_a_ring_of_its_own(run, posted):
    assert run("--target", "sm_121", "posted.cu", "forking") == (0, "played forking\n", "")
    assert posted == [49, 49]


@pytest.mark.parametrize("options", [["--check"], ["--record", "out.wplan"]])
def test_checks_and_recordings_see_each_launch(run, posted, options):
    assert run("--target", "sm_121", *options, "posted.cu", "then_captured").status == 0
    assert not posted


@pytest.mark.long
def test_the_driver_shim_takes_posted_launches(run, posted, install):  # noqa: F811
    driver = install()
    assert run("--device", "nvidia", "posted.cu", "in_order") == (0, "played in_order\n", "")
    assert posted
    driver.assert_clean()
