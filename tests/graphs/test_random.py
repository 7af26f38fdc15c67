"""Random plans with every kind of step, against a plain interpreter; and their waits, against the checker."""

import itertools
import random
from contextlib import nullcontext

import numpy as np
import pytest

import wholeprog as wp
from tests.graphs.kit import graph, mix, rows, stages
from tests.graphs.programs import RandomProgram
from wholeprog.image.verify import verify_image
from wholeprog.realize import chains, ordering, protocol, segments, temporaries

TARGETS = ("sm_86", "sm_121")


def check_program(seed, target, dispatch, tmp_path, monkeypatch):
    chance = random.Random(seed)
    # Small limits bring out what only large plans would: blocks of passes, full segments and shared memory.
    monkeypatch.setattr(ordering, "WINDOW", chance.choice([2, 8, 40, 1024]))
    monkeypatch.setattr(segments, "_ROOM", chance.choice([700, 1000, segments._ROOM]))
    monkeypatch.setattr(temporaries, "LEAST_ALLOWANCE", chance.choice([0, 1 << 20]))
    source = RandomProgram(chance)
    plan, interpret = source.plan()
    image = plan.realize(target, dispatch=dispatch)
    if chance.random() < 0.3:
        code = max(kernel.offset + kernel.size for kernel in image.description.kernels)
        layout = wp.Layout(program_capacity=chance.randint(code, len(image.program)))
        image = plan.realize(target, layout, dispatch)
    image.save(tmp_path / "plan.wplan")
    assert verify_image(image) == []

    expected = source.memory(np.random.default_rng(seed))
    with wp.open_device("software", check=True) as device:
        squatter = device.load(image)
        program = device.load(wp.Image.load(tmp_path / "plan.wplan"))
        assert program["b0"].address != squatter["b0"].address
        program.update(expected.buffers)
        for _ in range(2):  # the second is submitted, with other scalars, before the first has run
            expected.n, expected.m = chance.randrange(9), chance.randint(1, 5)
            program.update({name: getattr(expected, name) for name in "nm" if name in program})
            submission = program.submit()
            interpret(expected)
        submission.wait()
        for name, contents in expected.buffers.items():
            np.testing.assert_array_equal(program[name].get(), contents, err_msg=name)


@pytest.mark.parametrize("seed", range(24))
def test_plans_give_the_results_of_running_in_order(seed, tmp_path, monkeypatch):
    check_program(seed, TARGETS[seed % 2], "v1" if seed % 6 == 5 else "graph", tmp_path, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24, 400))
def test_many_more_plans(seed, tmp_path, monkeypatch):
    target = (*TARGETS, "sm_90")[seed % 3]
    check_program(seed, target, "v1" if seed % 5 == 0 else "graph", tmp_path, monkeypatch)


def random_line(seed):
    """A plan of launches on single rows, and whether two of them conflict."""
    chance, table = random.Random(seed), rows("table", 7)
    pairs = [(chance.randrange(7), chance.randrange(7)) for _ in range(chance.choice([10, 25]))]

    def conflict(some, others):
        return any(
            pairs[a][0] in pairs[b] or pairs[b][0] in pairs[a] for a, b in itertools.product(some, others)
        )

    return wp.sequence([mix(table[row], table[other]) for row, other in pairs]), conflict


def caught_if(racy):
    return pytest.raises(wp.DeviceFault, match="launch-race") if racy else nullcontext()


@pytest.mark.parametrize("seed", range(5))
def test_every_wait_is_needed_and_dropping_one_is_caught(seed):
    schedule, conflict = random_line(seed)
    image = graph(schedule, target=TARGETS[seed % 2])
    pieces = bytes(image.pushbuffer).split(protocol.WAIT)
    members = [[ordinal for chain in stage for ordinal in chain] for stage in stages(image)]
    assert len(pieces) == len(members) > 1
    for dropped in range(1, len(pieces)):
        assert conflict(members[dropped - 1], members[dropped])
        words = protocol.WAIT.join(pieces[:dropped]) + protocol.NO_WAIT + protocol.WAIT.join(pieces[dropped:])
        with caught_if(True):
            wp.run(image.with_tables(pushbuffer=words), check=True)


@pytest.mark.parametrize("seed", range(4))
def test_dropping_a_link_between_conflicting_launches_is_caught(seed, monkeypatch):
    schedule, conflict = random_line(seed)
    whole = [chain for stage in stages(graph(schedule)) for chain in stage]
    links = [(chain[:at], chain[at:]) for chain in whole for at in range(1, len(chain))]
    assert any(conflict(*halves) for halves in links)
    for before, after in links:

        def broken(*arguments, parent=before[-1], child=after[0]):
            made = chains.Chains(*arguments)
            made.parents.remove(parent)
            made.children.remove(child)
            made.tails.append(parent)
            made.heads.append(child)
            made.stages.append(made.marks[child] >> chains.STAGE_SHIFT)
            return made

        monkeypatch.setattr(ordering, "Chains", broken)
        with caught_if(conflict(before, after)):
            wp.run(graph(schedule, target=TARGETS[seed % 2]), check=True)
