"""On random nested plans, realization against the plain expander, and against itself by other routes."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import wholeprog as wp
from tests.planning import oracle
from tests.planning.random_plans import plans
from tests.support.images import assert_same_tables, tables_of
from wholeprog import plan as typed
from wholeprog.encoding.targets import SM86
from wholeprog.image.diff import differences
from wholeprog.image.recipe import expand
from wholeprog.image.sites import Sites, folded
from wholeprog.image.symbols import TableName
from wholeprog.plan import TypedPlan
from wholeprog.realize import expand_recipe, predict_sizes, realize
from wholeprog.regions import ImageRegion, KernelImage
from wholeprog.runtime.loading import relocate


def realized(plan, dispatch):
    """The image, unless the plan needs two successors for a QMD. Then it must be refused."""
    successors = oracle.successors_of(oracle.batches_of(plan))
    if dispatch == "chained" and any(len(each) > 1 for each in successors.values()):
        with pytest.raises(wp.PlanError, match="one successor"):
            realize(plan, dispatch)
        assume(False)
    return realize(plan, dispatch)


def check_against_the_plain_expander(case):
    plan, dispatch = case
    image = realized(plan, dispatch)
    expected = oracle.tables(plan, image.layout, dispatch)
    assert predict_sizes(plan, dispatch).tables == tuple(map(len, expected))
    assert_same_tables(image, *expected)

    for name, table in zip(TableName, expected, strict=True):
        recipe = image.description.recipes[name]
        assert recipe.expanded().tobytes() == table
        for start in range(0, len(table), 1000):  # the launcher may expand a table in pieces
            piece = np.empty(min(1000, len(table) - start), np.uint8)
            expand(recipe, piece, start)
            assert piece[8:-8].tobytes() == table[start + 8 : start + len(piece) - 8] or len(piece) < 16

    launches = oracle.expand_launches(plan.launches)
    regions = [plan.placement.region_at(launch.template.region).identity for launch in launches]
    assert image.manifest.splitlines() == [
        f"{ordinal}\t{launch.template.source}\t{regions[ordinal]}" for ordinal, launch in enumerate(launches)
    ]
    for offset in (plan.target.bank0.parameters + slot for slot in (16, 44, 160)):
        assert image.parameter_words(offset).tolist() == [
            int.from_bytes(launch.block[offset : offset + 8], "little") for launch in launches
        ]


@settings(max_examples=100)
@given(plans())
def test_tables_sizes_and_recipes_equal_the_plain_expanders(case):
    check_against_the_plain_expander(case)


@pytest.mark.parametrize(
    "references", [[range(70)], [range(1), range(2, 3)], [range(40, 70), range(35)]], ids=str
)
def test_chains_end_with_a_range_or_after_32_launches(references):
    region = ImageRegion("r", KernelImage("k", SM86, bytes(16), registers=16, barriers=1), block_x=32)
    template = typed.LaunchTemplate("only", typed.place([region], wp.Layout())["r"], grid=1, bank_extent=400)
    launches = typed.Repeat(70, typed.Unchanged(), typed.One(template))
    batch = typed.OneBatch(typed.Batch("x", 0, references))
    plan = TypedPlan(SM86, [region], launches, batch, allow_unsubmitted=True)
    check_against_the_plain_expander((plan, "chained"))


@pytest.mark.long
@settings(max_examples=1500)
@given(plans())
def test_many_more_plans_equal_the_plain_expanders(case):
    check_against_the_plain_expander(case)


def check_save_and_load(case, folder):
    image = realized(*case)
    image.save(folder / "first.wplan")
    loaded = wp.Image.load(folder / "first.wplan")
    assert tables_of(loaded) == tables_of(image)
    assert (loaded.layout, loaded.manifest) == (image.layout, image.manifest)
    assert list(differences(image, loaded)) == []
    loaded.save(folder / "second.wplan")
    assert (folder / "second.wplan").read_bytes() == (folder / "first.wplan").read_bytes()
    for name in ("program", "qmd", "pushbuffer", "gpfifo"):
        assert expand_recipe(image.recipe(name)) == getattr(image, name)


@settings(max_examples=30)
@given(st.one_of(plans(), plans(spilling=True)))
def test_save_and_load_is_the_identity(tmp_path_factory, case):
    check_save_and_load(case, tmp_path_factory.mktemp("saved"))


@pytest.mark.long
@settings(max_examples=500)
@given(plans(spilling=True))
def test_many_more_spilled_plans_save_and_load(tmp_path_factory, case):
    check_save_and_load(case, tmp_path_factory.mktemp("saved"))


@settings(max_examples=40)
@given(plans())
def test_relocation_equals_planning_again_at_the_new_addresses(case):
    plan, dispatch = case
    image = realized(plan, dispatch)
    layout = dataclasses.replace(
        plan.layout,
        qmd_base=0xC1_0000_0100,
        pushbuffer_base=0x20_0000_0004,
        semaphore_base=0x5_0000_0010,
        buffers={"a": 0x1_0000, "b": 0x90_FFFF_FF00},
    )
    moved = TypedPlan(
        dataclasses.replace(plan.target, sm_count=28),
        plan.placement.regions,
        plan.launches,
        plan.submissions,
        layout=layout,
        buffers=plan.buffers,
        allow_unsubmitted=True,
    )
    # Launches name regions by canonical address, so only the realized program table moves.
    vars(moved)["layout"] = dataclasses.replace(layout, program_base=0x33_0000_0200)
    again = realize(moved, dispatch)
    tables = [image.table(name).copy() for name in TableName]
    relocate(image.description, tables, again.description.anchor_values)
    assert_same_tables(again, *tables)


@given(
    starts=st.sets(st.integers(0, 19), min_size=1),
    counts=st.lists(st.integers(1, 4), max_size=3),
    window=st.tuples(st.integers(-5, 900), st.integers(-5, 900)),
)
def test_sites_within_a_window_are_exactly_those_in_it(starts, counts, window):
    sites = Sites(
        np.array(sorted(starts)), tuple((count, 21 * 4**depth) for depth, count in enumerate(counts))[::-1]
    )
    found = [offset for part in sites.within(*window) for offset in part.offsets().flat]
    assert sorted(found) == sorted(each for each in sites.offsets().flat if window[0] <= each < window[1])


@settings(max_examples=20)
@given(pattern=st.sets(st.integers(0, 30), min_size=1), extra=st.sets(st.integers(0, 99), max_size=3))
def test_folding_keeps_every_offset_and_does_not_grow_with_repetition(pattern, extra):
    sizes = []
    for count in (500, 1000):
        offsets = np.array(sorted({*extra, *(100 + 32 * i + each for i in range(count) for each in pattern)}))
        parts = list(folded(offsets))
        assert np.array_equal(
            np.sort(np.concatenate([part.offsets().reshape(-1) for part in parts])), offsets
        )
        sizes.append(sum(len(part.starts) for part in parts))
    assert sizes[0] == sizes[1] < 200
