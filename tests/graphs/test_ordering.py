"""What graph dispatch makes of plans whose right chains and waits are plain to see."""

import numpy as np
import pytest

import wholeprog as wp
from tests.graphs.kit import WORDS, graph, kernels, mix, rows, stages
from tests.support.toolkit import MAIN_TARGETS
from wholeprog import plan as typed
from wholeprog.realize import realize

X, Y, ONES = rows("x", 2048), rows("y", 8), rows("ones", 1)[0]
CUDA_GRAPHS_BYTES = 2216  # for a line of 2,000 launches: Yan, Karlin and Grant, arXiv 2604.26889


def plainly(row, other, key=1):
    return kernels()["mix"].launch(row, other, key, grid=2, block=4)


def lengths(image):
    return [[len(chain) for chain in stage] for stage in stages(image)]


LINES = {
    "written out": lambda: wp.sequence([plainly(Y[0], ONES, key) for key in range(2000)]),
    "a repeat": lambda: wp.repeat(2000, lambda i: mix(X[i + 1], X[i])),
    "ping-pong": lambda: wp.repeat(2000, lambda i: mix(Y[i % 2], Y[(i + 1) % 2])),
    "a body of 20": lambda: wp.repeat(100, lambda i: wp.sequence([mix(Y[0], X[i])] * 20)),
    "nested": lambda: wp.repeat(40, lambda i: wp.repeat(50, lambda j: mix(Y[0], X[i + j]))),
    "nested, with a long body": lambda: wp.repeat(2, lambda i: wp.repeat(1000, lambda j: mix(Y[0], X[j]))),
}


@pytest.mark.parametrize("line", LINES)
def test_a_line_of_2000_takes_fewer_bytes_than_a_cuda_graph(line):
    image = graph(LINES[line]())
    assert len(image.pushbuffer) <= CUDA_GRAPHS_BYTES and len(image.gpfifo) == 8
    found = stages(image)
    assert [ordinal for (chain,) in found for ordinal in chain] == list(range(2000))
    assert max(len(chain) for (chain,) in found) == 32


def test_chained_dispatch_cuts_its_chains_too():
    image = wp.Plan(wp.repeat(100, lambda i: mix(X[i], ONES))).realize("sm_86", dispatch="chained")
    assert lengths(image) == [[32], [32], [32], [4]]


EIGHT_CHAINS = {
    "one after another": lambda: wp.sequence([mix(Y[j], ONES) for j in range(8) for _ in range(10)]),
    "interleaved": lambda: wp.sequence([mix(Y[j], ONES) for _ in range(10) for j in range(8)]),
    "repeats": lambda: wp.repeat(8, lambda j: wp.repeat(10, lambda _: mix(Y[j], ONES))),
    "repeats, interleaved": lambda: wp.repeat(10, lambda _: wp.repeat(8, lambda j: mix(Y[j], ONES))),
    "branches": lambda: wp.concurrent([wp.repeat(10, lambda _, row=row: plainly(row, ONES)) for row in Y]),
    "branches on each pass": lambda: wp.repeat(10, lambda _: wp.concurrent([mix(row, ONES) for row in Y])),
    "whole buffers": lambda: wp.sequence(
        [plainly(rows(f"b{j}", 1), ONES) for _ in range(10) for j in range(8)]
    ),
}


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("written", EIGHT_CHAINS)
def test_independent_chains_have_no_wait(written, target):
    assert lengths(graph(EIGHT_CHAINS[written](), target=target)) == [[10] * 8]


def test_a_wait_comes_only_at_a_join():
    fork = mix(Y[0], ONES) + mix(Y[1], Y[0]) + mix(Y[2], Y[0])
    assert stages(graph(fork + mix(Y[1], Y[2]))) == [[[0, 1, 2, 3]]]
    join = mix(Y[0], ONES) + mix(Y[1], ONES) + mix(Y[0], Y[1])
    assert stages(graph(join + mix(Y[2], ONES))) == [[[0], [1], [3]], [[2]]]


def test_branches_that_follow_one_launch_are_left_to_overlap():
    branches = wp.concurrent([mix(Y[1], Y[0]), mix(Y[2], Y[0])])
    assert stages(graph(mix(Y[0], ONES) + branches)) == [[[0]], [[1], [2]]]


def test_independent_passes_have_no_wait_however_many():
    image = graph(wp.repeat(1024, lambda i: mix(X[2 * i], ONES) + mix(X[2 * i + 1], X[2 * i])))
    assert lengths(image) == [[2] * 1024]


def test_the_file_does_not_grow_with_a_repeat(tmp_path):
    sizes = []
    for count in (32 * 300, 32 * 30_000):
        graph(wp.repeat(count, lambda i: mix(Y[i % 8], ONES, i))).save(tmp_path / "plan.wplan")
        sizes.append((tmp_path / "plan.wplan").stat().st_size)
    assert sizes[1] < sizes[0] + 64 < 4096


def test_a_batch_too_long_for_one_entry_gets_several():
    wide = rows("wide", 600_000)
    image = graph(wp.repeat(600_000, lambda i: mix(wide[i], ONES)))
    assert image.description.batch_count == 1 < image.description.entry_count
    assert len(image.pushbuffer) == 628 + 16 * 600_000


@pytest.mark.parametrize(
    ("second", "depends"),
    [
        (lambda: plainly(Y[1], ONES), True),  # a pointer touches its whole buffer
        (lambda: plainly(X[1], ONES), False),  # both only read `ones`, through a pointer to const
        (lambda: plainly(X[1], Y[1]), True),
        (lambda: plainly(X[1], wp.reads(Y[1])), False),
        (lambda: plainly(wp.updates(ONES), X[1]), True),
        (lambda: plainly(np.uint64(0x10_0000_0000), ONES), True),  # a raw address may be anywhere
        (lambda: plainly(wp.Scalar("address", np.uint64), ONES), True),
        (lambda: plainly(None, ONES), False),
        (lambda: mix(X[1], ONES, touches=[Y]), True),
        (lambda: mix(X[1], ONES, touches=[wp.reads(ONES), Y[1]]), False),
        (lambda: mix(Y[wp.Scalar("row", np.int32)], ONES), True),
        (lambda: mix(Y[wp.Scalar("row", np.int32, least=1, most=7)], ONES), False),
        (lambda: wp.copy(Y[0], X[0]), True),
        (lambda: wp.fill(Y[1], 0), False),
    ],
)
def test_effects(second, depends):
    assert len(stages(graph(mix(Y[0], ONES) + second()))[0]) == (1 if depends else 2)


def test_a_modules_variables_count_only_for_kernels_that_reach_them():
    module = kernels(with_variable=True)
    tallies = [module["tally"].launch(wp.updates(Y[j]), grid=1, block=1) for j in (0, 1)]
    others = [module["put"].launch(wp.writes(Y[j]), ONES, 0, grid=2, block=4) for j in (2, 3)]
    assert stages(graph(wp.sequence(tallies + others))) == [[[0, 1], [2], [3]]]


def test_a_grid_that_may_be_zero_stands_alone():
    n = wp.Scalar("n", np.int32)
    for grid, expected in ((n, [[[0]], [[1]], [[2]]]), (wp.maximum(n, 1), [[[0, 1, 2]]])):
        assert stages(graph(mix(Y[0], ONES) + mix(Y[0], ONES, grid=grid) + mix(Y[0], ONES))) == expected


@pytest.mark.parametrize("target", [*MAIN_TARGETS, "sm_90"])
def test_barriers_inside_a_chain_are_narrow(target):
    image = graph(wp.repeat(3, lambda _: mix(Y[0], ONES)), target=target)
    gpu_wide, system_wide = 3, 1
    assert image.qmd_column("CWD_MEMBAR_TYPE").tolist() == [gpu_wide, gpu_wide, system_wide]
    for cache in ("TEXTURE_HEADER", "TEXTURE_SAMPLER", "SHADER_CONSTANT"):
        assert image.qmd_column(f"INVALIDATE_{cache}_CACHE").tolist() == [1, 0, 0]
    for cache in ("TEXTURE_DATA", "SHADER_DATA"):
        assert image.qmd_column(f"INVALIDATE_{cache}_CACHE").tolist() == [1, 1, 1]


def test_batches_that_overlap_are_cut_at_each_others_ends():
    line = wp.repeat(6, lambda _: mix(Y[0], ONES))
    image = graph(line, wp.batch("all", range(6)) + wp.batch("middle", range(2, 4)))
    assert stages(image) == [[[0, 1]], [[2, 3]], [[4, 5]], [[2, 3]]]


def test_a_batch_that_moves_along_a_repeat_is_ordered_once(tmp_path):
    line = wp.repeat(500_000, lambda i: mix(Y[0], X[i % 2048]))
    image = graph(line, wp.batch("step", range(50)).repeat(10_000, reference_stride=50))
    image.save(tmp_path / "plan.wplan")
    assert (tmp_path / "plan.wplan").stat().st_size < 4096


def test_the_typed_layer_has_every_step():
    region = wp.Plan(mix(Y[0], ONES)).bind("sm_86").placement.regions[0]
    slots = [typed.argument_offset("sm_86", slot) for slot in range(3)]
    n, size = wp.Scalar("n", np.int32), 4 * WORDS
    i = typed.PassIndex(n, most=6)
    row, flag = typed.Span("table", i * size, size), typed.Span("flag", 0, 4)
    template = typed.LaunchTemplate(
        "row",
        typed.place([region])[region.identity],
        grid=(wp.minimum(i + 1, 2),),
        bank_extent=slots[2] + 4,
        patches=[
            typed.computed_patch(slots[0], i * size, buffer="table"),
            typed.pointer_patch(slots[1], "table", 7 * size),
            typed.computed_patch(slots[2], n * i, 4),
        ],
        effects=[typed.Effect(row, typed.Use.UPDATES, slots[0])],
    )
    last = typed.Span("table", 7 * size, size)
    launches = (
        typed.Fill(last, (100).to_bytes(4, "little"))
        + typed.Repeat(i, [], typed.One(template))
        + typed.Replay(9, typed.Fill(flag, bytes(4), n), until=flag)
        + typed.When(flag, typed.Copy(last, typed.Span("table", 6 * size, size)))
    )
    buffers = [
        typed.BufferDeclaration("table", np.uint32, (8, WORDS)),
        typed.BufferDeclaration("flag", "i4", 1),
    ]
    plan = typed.TypedPlan("sm_86", [region], launches, buffers=buffers, scalars=[n.declaration])
    expected = np.zeros((8, WORDS))
    expected[0, :4], expected[1], expected[2], expected[6:] = 101, 105, 108, 100
    np.testing.assert_array_equal(wp.run(realize(plan, "graph"), {"n": 3}, check=True)["table"], expected)


def test_a_node_of_no_known_kind_is_refused():
    class Strange(wp.Schedule):
        launch_count = nesting = 0

    class Stranger(typed.LaunchSchedule):
        pass

    class Strangest(typed.SubmissionSchedule):
        pass

    attempts = (
        lambda: graph(mix(Y[0], ONES) + Strange()),
        lambda: graph(wp.repeat(0, lambda _: Strange())),
        lambda: realize(typed.TypedPlan("sm_86", [], Stranger())),
        lambda: realize(typed.TypedPlan("sm_86", [], typed.Empty(), Strangest())),
    )
    for attempt in attempts:
        with pytest.raises(wp.PlanError, match=r"Strange.*no kind of step"):
            attempt()
