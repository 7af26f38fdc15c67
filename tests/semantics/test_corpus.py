"""Kernels that nobody here wrote give the right answers on the software device, with no check complaining."""

from itertools import cycle
from unittest import mock

import numpy as np
import pytest

from tests import corpus
from tests.corpus.model import CUDA_12, Expected
from tests.support.toolkit import MAIN_TARGETS
from wholeprog.simulator.jit import tiering


def by_name(*parts):
    units = {unit.name: unit for part in parts for unit in corpus.units(part)}
    return pytest.mark.parametrize("unit", units.values(), ids=units)


def assert_passes(unit, target, *, options=(), every=1, **how):
    if unit.family == "triton" or CUDA_12 in options:
        pytest.importorskip("triton")
    results = corpus.outcomes(unit.cases[::every], unit.cubin(target, options=options), target, **how)
    assert {name: problem for name, _, problem in results if problem} == {}


@by_name("quick")
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_the_quick_part_gives_right_answers(unit, target):
    assert_passes(unit, target, check=True, every=3 if len(unit.cases) > 50 else 1)


@pytest.mark.long
@by_name("full", "triton", "set-aside")
@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("check", [False, True])
def test_every_kernel_gives_right_answers(unit, target, check):
    assert_passes(unit, target, check=check)


@pytest.mark.long
@by_name("quick", "triton")
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_the_second_tier_gives_right_answers(unit, target):
    with mock.patch.object(tiering, "write_chunk", wraps=tiering.write_chunk) as write_chunk:
        assert_passes(unit, target, hot=True, every=2 if len(unit.cases) > 50 else 1)
    assert write_chunk.called


# Each unit takes one row, in turn. `python -m tests.corpus --nvcc=...` tries a build on all of them.
OTHER_BUILDS = (
    (("sm_86", "-G"), ("sm_121", CUDA_12), ("sm_89", "-O3")),
    (("sm_86", CUDA_12), ("sm_121", "-maxrregcount=32"), ("sm_90", "-O3")),
    (("sm_86", "-maxrregcount=32"), ("sm_121", "-G"), ("sm_120", "-O3")),
)


@pytest.mark.long
@pytest.mark.parametrize(
    ("unit", "target", "option"),
    [(unit, *build) for unit, row in zip(corpus.units("quick"), cycle(OTHER_BUILDS)) for build in row],
    ids=lambda value: getattr(value, "name", value),
)
def test_other_builds_give_right_answers(unit, target, option):
    # Unoptimised, CUB really does copy empty objects and values that it never wrote.
    assert_passes(unit, target, options=(option,), check=(unit.family, option) != ("cub", "-G"))


@pytest.mark.long
@pytest.mark.parametrize(
    "unit", [corpus.ptx_warps.SINCE_SM89, *corpus.small_floats.UNITS], ids=lambda unit: unit.name
)
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_121", "sm_121a"])
def test_small_floats_give_right_answers_where_there_are_instructions_for_them(unit, target):
    assert_passes(unit, target)


@pytest.mark.parametrize(
    ("expected", "near", "far"),
    [
        (Expected(np.float32([1])), 1, np.nextafter(np.float32(1), 2)),
        (Expected(np.float32([1]), ulps=2), 1 + 2 * 2.0**-23, 1 + 3 * 2.0**-23),
        (Expected(np.float32([100]), relative=0.01), 100.5, 102),
        (Expected(np.float32([np.inf]), absolute=1), np.inf, -np.inf),
        (Expected(np.float32([np.nan]), ulps=9), np.nan, np.inf),
        (Expected(np.float32([np.inf]), ulps=2**23), np.inf, np.nan),
        (Expected(np.uint64([2**63])), 2**63, 2**63 + 1),
    ],
)
def test_a_wrong_answer_is_noticed(expected, near, far):
    assert expected.complaint(np.array([near], expected.values.dtype)) is None
    assert "1 of 1 differ" in expected.complaint(np.array([far], expected.values.dtype))


@pytest.mark.long
@pytest.mark.parametrize("source", [corpus.ptx, corpus.ptx_warps], ids=["scalars", "matrices"])
def test_blackwells_own_instructions_give_right_answers(source):
    assert_passes(source.ONLY_SM121A, "sm_121a")
