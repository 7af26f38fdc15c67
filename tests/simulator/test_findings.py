"""What orders accesses, the warnings, and how findings are collected, reported and suppressed."""

import json
import logging
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import wholeprog as wp
from tests.support.rig import Rig
from wholeprog.simulator import SoftwareDevice

SOURCE = """\
__device__ __forceinline__ void put(int* word, int value) {
    *word = value;
}
__global__ void two_races(int* out, int n) {
    __shared__ int tile[64];
    tile[threadIdx.x] = n;
    out[64 + threadIdx.x] = tile[63 - threadIdx.x];
    put(out + threadIdx.x % 32, threadIdx.x);
}
__global__ void overruns(int* out, int n) { out[threadIdx.x + n] = 0x1234 + n; }
__global__ void bytes(char* to, const char* from) { to[threadIdx.x] = from[threadIdx.x]; }
__global__ void shift(int* out, int limit, int distance) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned value = out[i + (blockIdx.x == limit) * distance];
    for (int round = 0; round < 40; round++) value = value * value + 1;
    out[i] = value;
    out[gridDim.x * blockDim.x] = 7;
}
"""


@cache
def ordering(option="-lineinfo"):
    return wp.load(Path(__file__).with_name("ordering.cu"), options=[option])


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("sources") / "races.cu"
    path.write_text(SOURCE)
    return wp.load(path, options=["-lineinfo"])


def run(kernel, check, target="sm_121", grid=1, n=1):
    launch = kernel.launch(wp.Buffer("out", np.int32, 512), n, grid=grid, block=64)
    return wp.run(wp.Plan(launch).realize(target), check=check, timeout=60)["out"]


@pytest.mark.parametrize("option", ["-lineinfo", pytest.param("-G", marks=pytest.mark.long)])
@pytest.mark.parametrize("target", ["sm_121", pytest.param("sm_86", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("one_lane_releases", "shared-race", "races with a write"),
        ("one_lane_publishes", "global-race", "races with a write"),
        ("reads_a_stored_fragment", "shared-race", "no __syncwarp"),
        ("atomics_of_a_block", "global-race", "only for its own block"),
        ("fence_of_a_block", "global-race", "races with a write"),
        ("fence_after_the_flag", "global-race", "races with a write"),
        ("unlocks_without_fence", "global-race", "races with a write"),
        ("locks_without_fence", "global-race", "took it with no fence"),
        ("reads_a_stale_line", "global-race", "may be stale"),
        ("polls_without_fence", "missing-fence", "no fence since the flag"),
        ("shuffles_from_outside", "absent-lane", "from lane 20"),
        ("half_a_warp_syncs", "divergent-barrier", "went past it"),
        ("syncs_in_a_ragged_loop", "divergent-barrier", "wait at the one at"),
        ("stores_copies_of_a_sum", "shared-race", "races with a write"),
        ("pairs_of_lanes_store_alike", "shared-race", "of its warp"),
        ("drops_what_it_loaded", "global-race", "races with a write"),
    ],
)
def test_a_bug_is_found_and_its_mended_twin_is_left_alone(option, target, name, kind, words):
    if (option, name) == ("-G", "drops_what_it_loaded"):
        pytest.skip("the allowance is for Triton's code, which is always optimised")
    broken, mended = wp.Checks(keep_going=True), wp.Checks(keep_going=True)
    run(ordering(option)[f"{name}_mended"], mended, target, grid=2)
    assert not mended.findings, mended.text()
    if option == "-lineinfo":  # a debug build hides fences and syncs in calls, and so some of the bugs
        run(ordering(option)[name], broken, target, grid=2)
        assert {finding.kind for finding in broken.findings} == {kind}, broken.text()
        assert words in broken.findings[0].message


def test_a_warning_stops_nothing_and_says_how_to_silence_it():
    with pytest.warns(wp.PlanWarning, match="kind=absent-lane,kernel=shuffles_from_outside"):
        assert run(ordering()["shuffles_from_outside"], True)[0] == sum(range(20))
    checks = wp.Checks(suppress="kind=absent-lane,kernel=shuffles_from_outside")
    run(ordering()["shuffles_from_outside"], checks)
    assert (checks.findings, checks.suppressed) == ([], 1)


def test_a_run_says_where_a_check_gave_way(caplog):
    kernel = wp.load(Path(__file__).with_name("planted.cu"), options=["-lineinfo"], stack=1024)
    launch = kernel["waits_for_last_warp"].launch(wp.Buffer("out", np.int32, 256), 1, grid=2, block=128)
    checks = wp.Checks()
    with caplog.at_level(logging.WARNING, "wholeprog.check"):
        wp.run(wp.Plan(launch).realize("sm_121"), check=checks)
    assert {(each.kind, each.severity) for each in checks.findings} == {("weakened-check", "note")}
    assert "waits on shared memory" in caplog.text


def test_a_run_goes_on_and_reports_each_distinct_finding_once(kernels):
    checks = wp.Checks(keep_going=True)
    for _ in range(2):
        assert run(kernels["two_races"], checks)[:32].tolist() == list(range(32, 64))
    assert [finding.kind for finding in checks.findings] == ["shared-race", "global-race"]
    assert checks.text().endswith("2 errors, 0 warnings, 0 notes")
    shared, in_global = json.loads(checks.json())["findings"]
    assert {Path(each["source"]).name for each in (shared, shared["other"])} == {"races.cu:6", "races.cu:7"}
    assert [Path(line).name for line in (in_global["source"], *in_global["inlined_at"])] == [
        "races.cu:2",
        "races.cu:8",
    ]
    assert (in_global["buffer"], in_global["offset"], in_global["thread"]) == ("out", 0, [32, 0, 0])
    assert {32, in_global["address"] % 2**32} <= set(in_global["operands"].values())


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        (["shared-race"], "global-race"),
        (["source=races.cu:6"], "global-race"),
        (["kind=global-race, kernel=two_*"], "shared-race"),
        (["kind=shared-race,kernel=other", "source=races.cu:8"], "shared-race"),
        (["source=aces.cu"], "shared-race"),
        (["kernel=two_races"], None),
        (["source=races.cu"], None),
        (["kind=*-race"], None),
    ],
)
def test_findings_are_suppressed_by_kind_kernel_or_line(kernels, rules, left):
    try:
        run(kernels["two_races"], wp.Checks(suppress=rules))
    except wp.DeviceFault as fault:
        assert fault.kind == left
    else:
        assert left is None


@pytest.mark.parametrize("rule", ["shared_race", "line=3", "kind=", "out-of-bounds", "kind=a,kind=b", "", 3])
def test_a_rule_that_can_match_nothing_is_refused(rule):
    with pytest.raises(wp.PlanError, match="rule"):
        wp.Checks(suppress=[rule])


def test_an_unwritten_read_waits_for_the_race_that_explains_it():
    source = """__global__ void early(int* out, int n) {
        __shared__ int tile[65];
        tile[threadIdx.x] = n;
        out[threadIdx.x] = tile[63 - threadIdx.x] + tile[63 + n];
        out[64] = threadIdx.x;
    }"""
    checks = wp.Checks(keep_going=True)
    run(wp.compile(source)["early"], checks)
    assert [each.kind for each in checks.findings] == ["global-race", "shared-race", "uninitialised-read"]
    assert "shared memory at 0x500" in checks.findings[-1].message  # tile[64], above the reserved KiB


def test_a_fault_stops_a_run_that_goes_on_and_shows_its_operands(kernels):
    with pytest.raises(wp.DeviceFault, match="out-of-bounds") as caught:
        run(kernels["overruns"], wp.Checks(keep_going=True), n=500)
    assert {0x1234 + 500, caught.value.address % 2**32} <= set(caught.value.operands.values())


@pytest.mark.parametrize(
    ("start", "stop", "warns"), [(0, 0, False), (32, 64, False), (31, 64, True), (3, 4, True)]
)
def test_a_read_of_temporary_memory_that_nothing_wrote(kernels, start, stop, warns):
    checks = wp.Checks(keep_going=True)
    rig = Rig("sm_121", check=checks)
    temporary, other = (rig.array(np.zeros(64, np.uint8)) for _ in range(2))
    rig.device.mark_unwritten(temporary.address, 64)
    rig.run(kernels["bytes"], temporary, other, block=64)
    rig.device.mark_unwritten(temporary.address + start, stop - start)
    rig.run(kernels["bytes"], other, temporary, block=32)
    assert [finding.kind for finding in checks.findings] == ["unwritten-temporary"] * warns


@pytest.mark.parametrize("cores", [pytest.param(1, marks=pytest.mark.long), 3])
@pytest.mark.parametrize("distance", [0, -256 * 200])
def test_compiled_code_and_several_cores_find_the_same(compile_after, kernels, cores, distance):
    """One block, late in the grid, reads what another wrote. All store one value, which is no race."""
    programs, checks = compile_after(50), wp.Checks(keep_going=True)
    launch = kernels["shift"].launch(
        wp.Buffer("out", np.int32, 256 * 2000 + 1), 1900, distance, grid=2000, block=256
    )
    with wp.Device(SoftwareDevice("sm_121", check=checks, cores=cores)) as device:
        wp.run(wp.Plan(launch).realize("sm_121"), device=device)
    assert any(program.tiering._chunks for program in programs)
    assert [{each.block[0], each.other.block[0]} for each in checks.findings] == [{1700, 1900}] * bool(
        distance
    )
