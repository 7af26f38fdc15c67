"""The runtime API, as a program built by nvcc meets it. The expectations are in programs/runtime.cu."""

import json
import re
from pathlib import Path

import pytest
from cuda.bindings import runtime

from tests.driver.conftest import install  # noqa: F401
from wholeprog.cuda.abi import Status

CORRECT = (
    "device", "launches", "copies", "host_memory", "symbols", "library", "asynchrony", "threads",
    "edited_graph", "nested_graph", "no_peers", "captured_graph", "built_graph", "ordered",
)  # fmt: skip


@pytest.mark.parametrize(
    ("options", "device"),
    [
        pytest.param([], "sm_86 with 82 SMs", marks=pytest.mark.long),
        (["--check"], "sm_86 with 82 SMs"),
        pytest.param(["--check", "--target", "sm_121"], "sm_121 with 48 SMs", marks=pytest.mark.long),
        pytest.param(["--nvcc=--default-stream=per-thread"], "sm_86 with 82 SMs", marks=pytest.mark.long),
    ],
)
def test_correct_programs_are_right_and_silent(run, options, device):
    scenes = CORRECT[:-3] if "per-thread" in str(options) else CORRECT  # those rely on the legacy stream
    done = run(*options, "runtime.cu", "+".join(scenes))
    assert (done.status, done.err) == (0, "")
    assert done.out.splitlines() == [device, *(f"played {scene}" for scene in scenes)]


@pytest.mark.long
def test_the_driver_shim_serves_the_same_programs(run, install):  # noqa: F811
    """Over the tests' model of the kernel driver, which runs kernels on the software device."""
    driver = install()
    done = run("--device", "nvidia", "runtime.cu", "+".join([*CORRECT, "speaking"]))
    assert done.out.count("played") == len(CORRECT) + 1 and "kernel says 4" in done.out, done.err
    assert done.status == 1 and "Assertion `value < 5` failed" in done.err
    assert run("--device", "nvidia", "--record", "out.wplan", "recorded.cu", "everything").status == 0
    driver.assert_clean()


def test_a_graph_is_drawn(run):
    assert run("runtime.cu", "edited_graph").status == 0
    drawing = Path("graph.dot").read_text()
    labels = re.findall(r'label="(.*)"', drawing)
    assert labels == ["Memset", "Memcpy", "Memcpy", "Host", "EventRecord", "rotate<<<(4, 1, 1), (1, 1, 1)>>>"]
    assert drawing.startswith("digraph") and drawing.count("->") == 5


def test_error_codes_are_nvidias():
    for status in Status:
        assert runtime.cudaError_t(status).name in (f"cudaError{status.name}", f"cuda{status.name}")


def test_a_refused_launch_is_explained_under_check(run, line):
    assert run("runtime.cu", "refused_launches") == (0, "played refused_launches\n", "")
    done = run("--check", "runtime.cu", "refused_launches")
    assert done.status == 0
    assert f"kernel set at {line('too_wide')} was not launched: the block is (2048, 1, 1)" in done.err


def test_a_fault_is_sticky_until_the_device_is_reset_and_fails_the_run(run, line):
    done = run("runtime.cu", "sticky+launches")
    assert (done.status, done.out) == (1, "played sticky\nplayed launches\n")
    assert done.err.startswith("wholeprog: out-of-bounds: 4-byte store")
    assert "at offset 124 of alloc0, which has 124 bytes" in done.err
    assert line("set") in done.err and "thread (31, 0, 0)" in done.err


def test_a_call_that_is_not_implemented_fails_by_name(run, line):
    done = run("runtime.cu", "not_implemented")
    assert done.out == "played not_implemented\n"
    assert f"cudaMallocArray is not implemented; it was called at {line('array')}" in done.err
    assert "cuMemAlloc is not implemented" in done.err


def test_printf_joins_the_programs_output_and_a_failed_assert_is_an_error(run, line):
    done = run("runtime.cu", "speaking")
    assert done.out == "before\nmeanwhile\nkernel says 4\nkernel says 5\nplayed speaking\n"
    assert done.status == 1
    assert (
        f"{line('assert')}: void say(int): block: [0,0,0], thread: [0,0,0] Assertion `value < 5`" in done.err
    )


def test_more_launches_than_the_queue_holds(run):
    assert run("runtime.cu", "many_launches", 2500) == (0, "played many_launches\n", "")


@pytest.mark.long
def test_work_that_is_never_waited_for_is_still_judged_and_cannot_stop_the_exit(run):
    assert "out-of-bounds" in run("runtime.cu", "hasty").err
    assert run("runtime.cu", "hasty", "in bounds") == (0, "", "")


def test_a_forked_child_can_launch(run):
    assert run("runtime.cu", "forked") == (0, "played forked\n", "")


def test_a_race_between_streams_is_told_once_with_its_lines(run, line):
    assert run("runtime.cu", "race_of_kernels").status == 0
    done = run("--check", "runtime.cu", "race_of_kernels")
    assert (done.status, done.out) == (1, "played race_of_kernels\n")
    assert re.sub(r"/\S*/", "", done.err).splitlines() == [
        "wholeprog: launch-race: no stream, event or synchronisation orders two uses of the same memory",
        f"  at offset 32 of alloc1, which has 256 bytes (from cudaMalloc at {line('racing_allocation')})",
        f"  written by kernel set, {line('set')}, launched at {line('first_launch')} in stream 1",
        f"  read by kernel add, {line('add')}, launched at {line('second_launch')} in stream 2",
    ]


@pytest.mark.parametrize(
    ("words", "kind", "text", "mark"),
    [
        (["race_with_copy"], "launch-race", "read by cudaMemcpy at {}, in the default stream", "racing_copy"),
        (["race_with_free"], "launch-race", "freed by cudaFreeAsync at {}, in stream 1", "racing_free"),
        (["built_graph", "apart"], "launch-race", "cudaGraphAddMemsetNode at {}, in a graph", "fill_node"),
        (["race_with_host", "kernel"], "launch-race", "launched at {}", "unawaited_kernel"),
        (["race_with_host", "download"], "launch-race", "written by cudaMemcpyAsync at {}", "download"),
        (["race_with_host", "upload"], "launch-race", "read by cudaMemcpyAsync at {}", "upload"),
        (["host_pointer"], "out-of-bounds", "own memory, which the device cannot reach", "host_pointer"),
        (["race_in_kernel"], "global-race", "{}, launched at", "racy"),
        (["use_after_free"], "use-after-free", "freed by cudaFree at {})", "free"),
        (["copy_after_free"], "use-after-free", "cudaMemset at {}\n", "stale_fill"),
    ],
)
def test_findings(run, line, words, kind, text, mark):
    done = run("--check", "runtime.cu", *words)
    assert done.status == 1
    assert done.err.startswith(f"wholeprog: {kind}:")
    assert text.format(line(mark)) in done.err


@pytest.mark.long
def test_findings_can_be_collected_and_suppressed(run, line):
    scenes = "race_in_kernel+race_with_copy+race_of_kernels"
    rule = f"kind=launch-race,source={line('racing_copy')}"
    done = run("--keep-going", "--suppress", rule, "--findings", "found.json", "runtime.cu", scenes)
    found = json.loads(Path("found.json").read_text())
    assert done.status == 1 and "2 errors" in done.err and found["suppressed"] == 1
    named = [(each["kind"], each["kernel"], each["other"]["kernel"]) for each in found["findings"]]
    assert named == [("global-race", "racy", "racy"), ("launch-race", "add", "set")]
    assert run("--suppress", "kernel=set", "runtime.cu", "race_of_kernels") == (
        0,
        "played race_of_kernels\n",
        "",
    )
