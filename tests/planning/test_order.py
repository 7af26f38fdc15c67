"""The order of launches, read back from an image's bytes: the verifier, reasons for waits, the drawing."""

import json
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wholeprog as wp
from tests.planning.goldens import cases
from tests.support.toolkit import FIXTURES
from wholeprog.encoding import methods
from wholeprog.image.batch_order import BatchOrder
from wholeprog.image.dependencies import Dependencies
from wholeprog.image.diff import differences
from wholeprog.image.dump import Dump
from wholeprog.image.stages import StageReader
from wholeprog.image.verify import verify_image
from wholeprog.qmd.versions import qmd_version
from wholeprog.realize import protocol

SAXPY = wp.load(FIXTURES / "kernels" / "basics.sm_86.cubin")["saxpy"]
A, B, C = (wp.Buffer(name, np.float32, (2048, 4)) for name in "abc")
FLAG, N = wp.Buffer("flag", np.int32, 1), wp.Scalar("n", np.int32, least=0, most=7)


def add(source, destination, grid=1, name=None):
    """It promises to touch only these views, unless the source is a raw address."""
    read = wp.reads(source) if isinstance(source, wp.View) else source
    return SAXPY.launch(4, 1.0, read, wp.updates(destination), grid=grid, block=4, name=name)


def graph(schedule, submissions=None):
    return wp.Plan(schedule, submissions).realize("sm_86", dispatch="graph")


def order_of(image, number=0, **bound):
    return BatchOrder(StageReader(Dump(image)), Dependencies(image.description), number, **bound)


def problems(image):
    return "\n".join(map(str, verify_image(image)))


def replaced(image, old, new, occurrence=0):
    """The image with one run of its pushbuffer's bytes changed."""
    at = [found.start() for found in re.finditer(re.escape(old), image.pushbuffer)][occurrence]
    data = bytes(image.pushbuffer)
    return image.with_tables(pushbuffer=data[:at] + new.ljust(len(old), b"\0") + data[at + len(old) :])


def with_qmd(image, ordinal, **quantities):
    version, table = qmd_version(image.target), bytearray(image.qmd)
    record = slice(ordinal * version.slot, ordinal * version.slot + version.size)
    word = int.from_bytes(table[record], "little")
    for name, value in quantities.items():
        word = (word & ~version[name].mask) | version[name].encode(value)
    table[record] = word.to_bytes(version.size, "little")
    return image.with_tables(qmd=table)


JOIN = add(A[0], B[0]) + add(A[0], C[0]) + add(B[0], C[0])


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (JOIN, r"a join: launch 2 \(saxpy\) follows launch 0 \(saxpy\) on buffer 'b' and launch 1 .* 'c'"),
        (wp.sequence([add(A[0], B[0])] * 33), r"a chain is full at 32 launches: launch 32 .* launch 31"),
        (add(A[0], B[0]) + add(B[0], C[0], grid=N), "the grid of launch 1 may be zero"),
        (add(A[0], B[0]) + wp.concurrent([add(B[0], C[0]), add(B[0], C[1])]), "concurrent branches fork"),
        (add(A[0], B[0]) + add(A[0], C[0]) + add(np.uint64(1 << 36), A[1]), "holds a raw address"),
        (wp.repeat(1000, lambda i: add(A[i], B[0]) + add(B[0], C[0]) + add(C[0], B[0])), "a chain is full"),
        (wp.when(FLAG, add(A[0], B[0])), "decided which launches run"),
        (add(A[0], B[0], grid=wp.indirect(FLAG, most=2)), "decided the next launch's grid"),
        (add(A[0], B[0]) + wp.repeat(N, lambda i: add(B[i], C[0]), most=7), "a repeat begins"),
    ],
)
def test_a_wait_has_its_reason(schedule, reason):
    assert re.search(reason, order_of(graph(schedule)).reason_for_wait(0))


def test_the_start_of_a_long_batch_can_be_read_alone():
    image = graph(wp.repeat(2000, lambda i: JOIN))
    start, whole = order_of(image, most=100), order_of(image)
    assert not start.whole and start.launches_what_is_listed() and 50 < len(start.written) <= 100
    assert [start.reason_for_wait(at) for at in range(2)] == [whole.reason_for_wait(at) for at in range(2)]


def test_a_temporary_that_takes_over_memory_is_named():
    first, second = (wp.temporary(np.float32, 4 << 20, hint) for hint in ("first", "second"))
    order = order_of(graph(wp.sequence(wp.fill(each, 1) + add(each[:4], A[0]) for each in (first, second))))
    subjects = {order.subject(each) for each in order.dependencies()}
    assert "the memory that temporary 'second#1' takes over from 'first#1'" in subjects


def test_a_missing_wait_and_a_reversed_order_are_found():
    image = graph(JOIN)
    assert problems(image) == ""
    assert re.search(
        r"launch 2 .* must follow launch 0 .* 'b'", problems(replaced(image, protocol.WAIT, protocol.NO_WAIT))
    )
    first, last = (methods.SEND_PCAS_A.send((image.layout.qmd_base + 256 * at) >> 8) for at in (0, 2))
    assert "must follow" in problems(replaced(replaced(image, last, first), first, last))


def test_concurrent_branches_may_conflict_only_within_one_pass():
    both = wp.repeat(2, lambda i: wp.concurrent([add(A[i], B[0]), add(C[i], B[0])]))
    image = wp.Plan(both).realize("sm_86")
    assert problems(image) == problems(graph(both)) == ""
    assert "launch 2 (saxpy) must follow launch 1" in problems(
        replaced(image, protocol.WAIT, protocol.NO_WAIT)
    )


def test_a_conflict_through_a_scalar_is_found():
    image = graph(add(A[0], B[N]) + add(A[0], C[0]) + add(B[N], C[0]))
    assert "on buffer 'b'" in problems(replaced(image, protocol.WAIT, protocol.NO_WAIT))


def test_a_chain_that_is_too_long_or_runs_in_a_circle_is_found():
    image = graph(wp.sequence([add(A[0], B[0])] * 33))
    last = image.layout.qmd_base + 32 * 256
    linked = with_qmd(image, 31, dependent0_enable=1, dependent0_address=last)
    assert "does not launch the ordinals" in problems(linked)
    unsent = replaced(linked, protocol.launch(last)[: protocol.WAIT_OFFSET], protocol.NO_WAIT * 2)
    assert "has 33 launches; the limit is 32" in problems(unsent)
    assert "does not launch the ordinals" in problems(
        with_qmd(image, 32, dependent0_enable=1, dependent0_address=last)
    )


@pytest.mark.parametrize(
    ("words", "occurrence", "message"),
    [
        (
            methods.INVALIDATE_SKED_CACHES.send(0),
            0,
            r"guard that launch 0 \(until flag\) writes may be fetched",
        ),
        (methods.SET_REFERENCE.send(0), 1, r"guard that launch 2 \(when flag\) writes"),
        (methods.SET_REFERENCE.send(0), 2, "launch 8 .* before the GPU is sure to see its new grid"),
        (protocol.WAIT, 0, "guard that launch 0"),
        (protocol.WAIT, 1, "launch 1 .* may still be running when the next pass sends it"),
    ],
)
def test_a_gate_needs_all_that_follows_it(words, occurrence, message):
    plan, options = cases("sm_86")["decided"]
    assert re.search(
        message, problems(replaced(plan.realize("sm_86", **options), words, protocol.NO_WAIT, occurrence))
    )


def test_a_guards_entry_must_wait_and_point_at_its_guard():
    image = graph(wp.when(FLAG, add(A[0], B[0]), add(A[0], C[0])))
    for change, message in ((1 << 63, "may be fetched before it is written"), (0x30, "not at its guard")):
        entries = np.frombuffer(image.gpfifo, np.uint64).copy()
        entries[1] ^= np.uint64(change)
        assert message in problems(image.with_tables(gpfifo=entries))


def test_differences_in_what_is_decided_at_run_time_are_named():
    def found(one, other):
        return "\n".join(map(str, differences(graph(one), graph(other))))

    assert re.search(
        r"words computed .*n % 3.* -> .*n % 4", found(*(add(A[0], B[0], 1 + N % k) for k in (3, 4)))
    )
    loops = (wp.repeat(count, lambda _: add(A[0], B[0]), until=FLAG) for count in (5, 6))
    assert re.search("repeat 5 times.* -> repeat 6 times", found(*loops))
    assert "effects: reads 16 bytes from 0 of a" in found(add(A[0], B[0]), add(A[:2], B[0]))


def test_inspect_explains_and_draws_with_names_as_text(cli, tmp_path):
    name = 'a "b" \\N &lt; <c>'
    graph(add(A[0], B[0], name=name) + add(B[0], B[1]) + add(A[0], C[0]) + add(B[1], C[0])).save(
        tmp_path / "p"
    )
    text = cli("inspect", tmp_path / "p").out
    assert "0 > 1 | 2\n      wait: a join: launch 3" in text and "updates 16 bytes from 16 of b" in text
    (batch,) = json.loads(cli("inspect", tmp_path / "p", "--json").out)["decoded_batches"]
    assert [stage["chains"] for stage in batch["stages"]] == [[[0, 1], [2]], [[3]]]

    assert cli("inspect", tmp_path / "p", "--graph", tmp_path / "p.dot").status == 0
    dot = (tmp_path / "p.dot").read_text()
    assert r'n0 [label="launch 0 (a \"b\" \\N &amp;lt; <c>)"];' in dot
    arrows = re.findall(r"n(\d) -> n(\d) \[style=(\w+)", dot)
    assert sorted(arrows) == [("0", "1", "solid"), ("1", "3", "dashed"), ("2", "3", "dashed")]


@st.composite
def schedules(draw, depth):
    """A function from the indices of the repeats round it to a schedule."""
    kind = draw(
        st.sampled_from(["then", "then", "repeat", "fork", "when", "until", "counted"] if depth else ["one"])
    )
    if kind == "one":
        buffers, steps = (
            draw(st.tuples(*[st.sampled_from([A, B, C])] * 2)),
            draw(st.tuples(*[st.integers(0, 2)] * 4)),
        )
        grid, by_scalar = draw(st.sampled_from([1, 1, 1, N, wp.indirect(FLAG, most=2)])), draw(st.booleans())
        return lambda at: add(
            buffers[0][steps[0] + steps[1] * sum(at[-1:])],
            buffers[1][steps[2] + steps[3] * sum(at) + N * by_scalar],
            grid,
        )
    one, other = (draw(schedules(draw(st.integers(0, depth - 1)))) for _ in range(2))
    count = draw(st.sampled_from([1, 2, 3, 40]))
    return {
        "then": lambda at: one(at) + other(at),
        "fork": lambda at: wp.concurrent([one(at), other(at)]),
        "repeat": lambda at: wp.repeat(count, lambda i: one((*at, i)) + other((*at, i))),
        "when": lambda at: wp.when(FLAG, one(at), other(at)),
        "until": lambda at: wp.repeat(count, lambda _: one(at), until=FLAG),
        "counted": lambda at: wp.repeat(N % 3, lambda i: one((*at, i)), most=2),
    }[kind]


def check_sound(schedule, dispatch, capacity, twice):
    made = schedule(())
    submissions = wp.batch("all", range(made.launch_count)).repeat(2) if twice else None
    image = wp.Plan(made, submissions).realize("sm_86", wp.Layout(program_capacity=capacity), dispatch)
    loaded = pickle.loads(pickle.dumps(image))
    assert problems(loaded) == "" and list(differences(image, loaded)) == []
    order = order_of(loaded, image.description.batch_count - 1)
    assert all(order.reason_for_wait(number) for number in range(min(len(order.stages), 50)))


SOUND = (
    schedules(3),
    st.sampled_from(["graph", "graph", "v1"]),
    st.sampled_from([None, 4096]),
    st.booleans(),
)


@settings(max_examples=15)
@given(*SOUND)
def test_random_plans_save_load_and_verify(schedule, dispatch, capacity, twice):
    check_sound(schedule, dispatch, capacity, twice)


@pytest.mark.long
@settings(max_examples=300)
@given(*SOUND)
def test_many_more_plans_save_load_and_verify(schedule, dispatch, capacity, twice):
    check_sound(schedule, dispatch, capacity, twice)
