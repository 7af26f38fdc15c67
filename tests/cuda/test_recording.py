"""`wholeprog exec --record`, held against numpy on input that the recorded run never saw."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wholeprog as wp
from wholeprog.cuda.recording.loops import RecordedLoop, RecordedStep, rolled

CELLS = 64
RECORDED = np.arange(CELLS, dtype=np.float32)
NEW = np.random.default_rng(0).integers(-99, 99, CELLS).astype(np.float32)


@pytest.fixture
def record(run):
    def record(*words, options=()):
        return run(*options, "--record", "out.wplan", "recorded.cu", *words)

    return record


def replayed(**inputs):
    results = wp.run(wp.Image.load("out.wplan"), {k: v.view(np.uint8) for k, v in inputs.items()}, check=True)
    return {name: array.view(np.float32) for name, array in results.items()}


def diffused(u, steps):
    for step in range(steps):
        source = np.float32(0.125) * (np.arange(CELLS) == step % CELLS)
        u = u + np.float32(0.25) * (np.roll(u, -1) - 2 * u + np.roll(u, 1)) + source
    return u


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
def test_a_solver_of_10000_steps_is_small_and_takes_new_input_in_another_process(record, target):
    done = record("solver", 10_000, options=["--target", target])
    assert (done.status, done.err) == (0, "")
    assert float.fromhex(done.out.split()[0]) == diffused(RECORDED, 10_000)[0]
    assert Path("out.wplan").stat().st_size < 4096
    np.save("new.npy", NEW.view(np.uint8))
    command = ["run", "out.wplan", "alloc0=new.npy", "-o", "alloc0=result.npy"]
    subprocess.run([sys.executable, "-m", "wholeprog", *command], check=True, capture_output=True)
    np.testing.assert_array_equal(np.load("result.npy").view(np.float32), diffused(NEW, 10_000))


def test_a_loop_with_pointers_in_a_struct_becomes_a_repeat(record):
    sizes = []
    for steps in (20, 400):
        assert record("solver", steps).status == 0
        sizes.append(Path("out.wplan").stat().st_size)
    assert sizes[1] < sizes[0] + 256
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], diffused(NEW, 400))


def test_nested_loops_with_copies_fills_and_uploads(record):
    assert record("everything") == (0, "played everything\n", "")
    x, history = NEW.copy(), np.zeros((6, CELLS), np.float32)
    for outer in range(6):
        for inner in range(20):
            x[inner:] += inner * inner - outer
        x[outer] = outer * outer
        history[outer, ::2] = x[: CELLS // 2]
    results = replayed(alloc0=NEW)
    assert list(results) == ["alloc0", "alloc1", "alloc2"]  # the six temporaries are one buffer
    np.testing.assert_array_equal(results["alloc1"], history.reshape(-1))


def test_grids_vary_within_a_repeat(record):
    assert record("shrinking") == (0, "played shrinking\n", "")
    added = sum(np.arange(CELLS) < blocks for blocks in [*range(1, CELLS + 1), *2 ** np.arange(7)])
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], NEW + added)


def test_the_profiler_marks_what_is_recorded(record):
    assert record("window").status == 0
    assert list(replayed()) == ["alloc1"]
    np.testing.assert_array_equal(replayed()["alloc1"], RECORDED + 1001)
    np.testing.assert_array_equal(replayed(alloc1=NEW)["alloc1"], NEW + 1)


def test_variables_start_as_the_program_set_them(record):
    assert record("variables") == (0, "played variables\n", "")
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], NEW * 2 + 1)


def test_variables_that_change_between_launches(record):
    assert record("variables", "second", "third") == (0, "played variables\n", "")
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], ((NEW * 2 + 1) * 3 - 3) * 4 - 7)
    assert replayed()["alloc1"].view(np.int32) == [3]


def test_reading_back_before_a_launch_is_warned_of_once(record, line):
    done = record("converging")
    assert done.status == 0 and done.err.count("\n") == 1
    assert f"warning: results were read back by cudaMemcpy at {line('reading', 'recorded.cu')}" in done.err
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], NEW + 3)


def test_managed_memory(record):
    assert record("managed") == (0, "played managed\n", "")
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], NEW + 3)
    done = record("managed", "meddling")
    assert done.status == 0 and "the host wrote to alloc0 between launches" in done.err
    expected = np.where(np.arange(CELLS) == 5, np.float32(1.1) + 2, NEW + 3)
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], expected)


def test_a_pointer_that_a_kernel_stores_moves_with_its_buffer(record):
    assert record("pointer_from_kernel").status == 0
    np.testing.assert_array_equal(replayed(alloc0=NEW)["alloc0"], NEW * 2 + 1)


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        ("pointer_from_host", "stored a pointer to alloc0 at offset 0 of alloc1"),
        ("pointer_in_disguise", "a pointer was missed"),
        ("address_as_result", "bytes of alloc0 differ from the live run's"),
        ("faulting", "the run went wrong"),
        ("idle", "no launch, copy or fill"),
    ],
)
def test_what_cannot_be_replayed_is_an_error_and_spares_the_old_file(record, scene, cause):
    Path("out.wplan").write_text("older")
    done = record(scene)
    assert done.status == 1 and "out.wplan was not written" in done.err and cause in done.err
    assert Path("out.wplan").read_text() == "older"


def test_a_difference_in_memory_that_was_freed_unread_is_a_warning(record):
    done = record("address_in_temporary")
    assert done.status == 0 and "warning: in the replay" in done.err and Path("out.wplan").exists()


def unrolled(parts, at=()):
    for part in parts:
        if isinstance(part, RecordedLoop):
            for index in range(part.count):
                yield from unrolled(part.body, (*at, index))
        else:
            yield part.form, int(part.numbers[at][0])


def steps_of(forms):
    return [RecordedStep(form, np.array([position])) for position, form in enumerate(forms)]


def size_of(parts):
    return sum(size_of(part.body) if isinstance(part, RecordedLoop) else 1 for part in parts)


@settings(max_examples=40)
@given(
    st.recursive(
        st.sampled_from("abc"),
        lambda inner: st.builds(
            lambda parts, count: "".join(parts) * count, st.lists(inner, max_size=3), st.integers(1, 4)
        ),
        max_leaves=6,
    )
)
def test_rolling_loses_nothing(forms):
    assert list(unrolled(rolled(steps_of(forms)))) == [(form, at) for at, form in enumerate(forms)]


@pytest.mark.parametrize(
    ("forms", "size"),
    [
        ("ab" * 5000, 2),
        ("s" + ("a" * 100 + "b") * 100 + "e", 4),
        (("abac" * 30 + "d" * 40) * 9, 5),
        ("aab" * 999, 2),
    ],
)
def test_rolling_finds_nested_loops(forms, size):
    assert size_of(rolled(steps_of(forms))) == size
