"""Under check=True: false promises, races that waits hide, and temporaries. Also what a submission uses."""

import numpy as np
import pytest

import wholeprog as wp
from wholeprog.findings import Checks

SOURCE = """
__global__ void move(const int* from, int* to) { to[threadIdx.x] = from[threadIdx.x] + 1; }
__global__ void cheat(const int* from) { const_cast<int*>(from)[threadIdx.x] = 1; }
__global__ void count(int* total) { atomicAdd(total, 1); }
__global__ void keep(int* p, int** slot) { *slot = p; }
__global__ void chase(int** slot) { **slot += 1; }
__global__ void tick(int* total, int* done) { *done = ++*total % 3 == 0; }
"""
A, B, C, D = (wp.Buffer(name, np.int32, (4, 8)) for name in "abcd")
SLOT = wp.Buffer("slot", np.uint64, 1)
ROW = wp.Scalar("row", np.int32)
EVERY_DISPATCH = pytest.mark.parametrize("dispatch", ["v1", "chained", "graph"])


def launch(name, *arguments, block=8, **options):
    return wp.compile(SOURCE)[name].launch(*arguments, grid=1, block=block, **options)


def run(schedule, dispatch="graph", check=True, **inputs):
    return wp.run(wp.Plan(schedule).realize("sm_86", dispatch=dispatch), inputs, check=check)


@pytest.fixture
def device():
    with wp.open_device("software", "sm_86", check=True) as opened:
        yield opened


@EVERY_DISPATCH
@pytest.mark.parametrize(
    ("arguments", "message", "buffer", "offset"),
    [
        (("move", wp.reads(A[0, :6]), B), "read 8 bytes .* only read bytes 0 to 24 of 'a'", "a", 24),
        (("move", A, wp.writes(B[ROW, :7])), "wrote 4 bytes .* only write bytes 64 to 92 of 'b'", "b", 92),
        (("move", wp.writes(A[1]), B), "read 32 bytes .* only write bytes 32 to 64", "a", 32),
        (("move", A, wp.reads(B[3])), "wrote 32 bytes .* only read", "b", 96),
        (("count", wp.writes(A[0, 0])), "atomically updated 4 bytes", "a", 0),
    ],
)
def test_a_false_promise_is_named(dispatch, arguments, message, buffer, offset):
    schedule = launch("move", C[ROW], D) + launch(*arguments)
    with pytest.raises(wp.DeviceFault, match=message) as caught:
        run(schedule, dispatch, row=2)
    fault = caught.value
    assert (fault.kind, fault.launch, fault.buffer, fault.offset) == ("false-promise", 1, buffer, offset)
    assert fault.kernel == arguments[0] and fault.pc is not None


def test_graph_dispatch_holds_a_launch_to_its_const_and_to_its_arguments():
    stored = launch("keep", A, SLOT, block=1)
    for schedule, message in (
        (launch("cheat", A), "const of its"),
        (stored + launch("chase", SLOT, block=1), "touches="),
    ):
        assert run(schedule, "v1")["a"][0, 0] == 1
        with pytest.raises(wp.DeviceFault, match=f"false-promise.*{message}"):
            run(schedule)
    assert run(stored + launch("chase", SLOT, block=1, touches=[A]))["a"][0, 0] == 1


def test_findings_can_be_collected_and_suppressed():
    schedule = launch("cheat", A) + launch("move", wp.reads(C[0, :1]), B)
    checks = Checks(keep_going=True, suppress="kind=false-promise,kernel=cheat")
    assert run(schedule, check=checks)["a"][0, 0] == 1
    assert ([each.kernel for each in checks.errors], checks.suppressed) == (["move"], 1)


def test_each_submission_is_judged_by_its_own_scalars_passes_and_bindings(device):
    body = wp.repeat(2, lambda i: launch("move", wp.reads(A[ROW + i]), wp.writes(B[ROW + i])))
    image = wp.Plan(body).realize("sm_86", dispatch="graph")
    program, other, plain = (
        device.load(image),
        device.load(image),
        device.load(wp.Plan(launch("cheat", A)).realize("sm_86")),
    )
    own = program["b"]
    for row, target in ((0, own), (2, other["b"]), (1, other["b"])):
        program["row"] = row
        program.bind({"b": target})
        program.submit()
        plain.submit()
    assert (own.get()[:, 0].tolist(), other["b"].get()[:, 0].tolist()) == ([1, 1, 0, 0], [0, 1, 1, 1])


@EVERY_DISPATCH
def test_a_race_between_branches_is_found_whatever_the_waits(dispatch):
    def branches(last):
        return wp.concurrent([launch("move", A, B) + launch("move", B, C), launch("move", A, D) + last])

    run(wp.repeat(3, lambda _: branches(launch("move", D[0], D[1]))), dispatch)
    for racing in (launch("move", B, D[1]), launch("move", D, A), launch("count", B)):
        with pytest.raises(wp.DeviceFault) as caught:
            run(launch("count", C) + branches(racing), dispatch)
        assert caught.value.kind == "launch-race" and caught.value.other.launch != caught.value.launch


@EVERY_DISPATCH
def test_branches_may_share_reads_atomics_and_what_other_passes_wrote(dispatch):
    def swap(i):
        return wp.concurrent(
            [
                launch("count", C) + launch("move", A[i], B[i + 1]),
                launch("move", B[i], A[i + 1]) + launch("count", C),
            ]
        )

    found = run(wp.repeat(3, swap), dispatch)
    assert found["a"][:, 0].tolist() == [0, 1, 2, 3] and found["c"][0, 0] == 48


@pytest.mark.parametrize("dispatch", ["v1", "graph"])
def test_a_loop_that_is_stored_once_starts_its_branches_afresh(dispatch):
    done, row = wp.Buffer("done", np.int32, 1), wp.Buffer("rows", np.int32, 1)
    fork = wp.concurrent(
        [launch("move", A, B) + launch("count", C), launch("count", C) + launch("move", A, D)]
    )
    loop = wp.repeat(
        9, lambda _: fork + launch("move", B, A) + launch("tick", row, done, block=1), until=done
    )
    assert run(loop, dispatch)["a"][0, 0] == 6


@EVERY_DISPATCH
def test_temporaries_that_share_memory_are_no_race_and_start_unwritten(dispatch):
    def through(source, target, written=8):
        held = wp.temporary(np.int32, 8, "held")
        return launch("move", source, held, block=written) + launch("move", held, target)

    assert run(wp.concurrent([through(A, B), through(A, C)]) + through(C, D), dispatch)["d"][0, 7] == 4
    for half in (
        through(A, B) + through(B, C, 4),
        wp.repeat(2, lambda i: through(A, B) + through(A, C[i], 4)),
    ):
        with pytest.warns(wp.PlanWarning, match=r"unwritten-temporary(?s:.*)offset 16 of buffer '[^']*held"):
            run(half, dispatch)


@pytest.mark.parametrize("dispatch", ["v1", "graph"])
def test_a_buffer_waits_only_for_the_batches_that_touch_it(device, dispatch):
    batches = wp.batch("ab", range(1)) + wp.batch("cd", range(1, 2))
    plan = wp.Plan(launch("move", A, B) + launch("move", C, D), batches)
    program = device.load(plan.realize("sm_86", dispatch=dispatch))
    program.submit("ab")
    program["c"][...] = 5
    assert program["d"].get().sum() == 0 == device.raw.launches_ended()
    program["a"][...] = 7
    assert device.raw.launches_ended() == 1 and program["b"].get()[0, 0] == 1


def test_under_v1_a_stored_pointer_still_makes_the_host_wait(device):
    batches = wp.batch("keep", range(1)) + wp.batch("chase", range(1, 2))
    schedule = launch("keep", A, SLOT, block=1) + launch("chase", SLOT, block=1)
    program = device.load(wp.Plan(schedule, batches).realize("sm_86"))
    program.run("keep")
    program.submit("chase")
    assert program["a"].get()[0, 0] == 1


def test_under_graph_dispatch_two_names_may_share_only_what_is_read(device):
    plan = wp.Plan(launch("move", A, B) + launch("move", C, D))
    program = device.load(plan.realize("sm_86", dispatch="graph"))
    program.bind({"c": program["a"]})
    program.run()
    program.bind({"c": program["b"]})
    with pytest.raises(wp.PlanError, match="buffers 'b' and 'c' are bound to the same memory"):
        program.run()
    device.load(plan.realize("sm_86"), bind={"b": program["b"], "c": program["b"]}).run()
