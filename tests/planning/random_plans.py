"""Random typed plans: nested schedules of every kind, with every iteration and scope."""

import dataclasses

from hypothesis import strategies as st

import wholeprog as wp
from tests.planning import oracle
from wholeprog import plan as typed
from wholeprog.encoding.targets import find_target
from wholeprog.regions import ImageRegion, KernelImage

BUFFERS = [typed.BufferDeclaration(name, "uint8", 4096) for name in ("a", "b")]
COUNTS = st.sampled_from([2, 3, 4] * 4 + [1, 0])
PROFILE_OFFSET = 1 << 20
# The width at which each of the first slots is adjusted. Slots 0 and 1 may hold pointers.
PART_SIZES = (8, 8, 4, 2, 1, 8)


def bits(size):
    return st.one_of(st.integers(-3, 3), st.integers(-(2 ** (8 * size - 1)), 2 ** (8 * size) - 1))


@st.composite
def templates(draw, target, placement):
    base = target.bank0.parameters
    patches = []
    for slot in draw(st.sets(st.integers(0, len(PART_SIZES) - 1))):
        buffer = draw(st.sampled_from([None, "a", "b"])) if slot < 2 else None
        patches.append(typed.Patch(base + 8 * slot, draw(bits(8)), buffer=buffer))
    return typed.LaunchTemplate(
        draw(st.sampled_from(["first", "second", "drittes ß"])),
        placement[draw(st.sampled_from(placement.regions)).identity],
        grid=draw(st.sampled_from([1, (7, 3), (2**31 - 1, 65535, 65535)])),
        block_y=draw(st.integers(1, 2)),
        block_z=draw(st.integers(1, 2)),
        bank_extent=base + draw(st.sampled_from([48, 50, 128, 160, 400, 700])),
        patches=patches,
    )


@st.composite
def repeats(draw, target, body):
    count, launches = draw(COUNTS), oracle.expand_launches(body)
    if not launches:
        return typed.Repeat(count, typed.Unchanged(), body)
    scopes = st.one_of(
        st.just(typed.EveryBlock()),
        st.builds(typed.BlockAt, st.integers(0, len(launches) - 1)),
        st.sampled_from([typed.CopiesOf(launch.template) for launch in launches]),
    )
    parts = [
        (target.bank0.parameters + 8 * slot + inner, size)
        for slot, size in enumerate(PART_SIZES)
        for inner in range(0, 8, size)[:2]
    ]

    def adjustments():
        chosen = draw(st.lists(st.sampled_from(parts), max_size=3))
        return [typed.Adjustment(draw(scopes), offset, draw(bits(size)), size) for offset, size in chosen]

    def column(scope, offset, size):
        values, passes = bits(size), None
        if count and draw(st.booleans()):
            passes = sorted(draw(st.sets(st.integers(0, count - 1), min_size=1)))
        length = count if passes is None else len(passes)
        if draw(st.booleans()) and count:
            covered = [
                launch
                for launch in launches
                if getattr(scope, "template", launch.template) is launch.template
            ]
            blocks = 1 if isinstance(scope, typed.BlockAt) else len(covered)
            first = draw(values) % 2 ** (8 * size)
            rows = [[(first + 3 * i + 5 * j) % 2 ** (8 * size) for j in range(blocks)] for i in range(length)]
        else:
            rows = draw(st.lists(values, min_size=length, max_size=length))
        return typed.Column(scope, offset, rows, size, passes)

    iterations = [
        typed.Unchanged(),
        typed.Affine(adjustments()),
        typed.QuotientRemainder(draw(st.integers(1, 5)), remainder=adjustments(), quotient=adjustments()),
        typed.Table(
            column(scope, *part)
            for part in draw(st.lists(st.sampled_from(parts), max_size=2, unique=True))
            for scope in draw(st.lists(scopes, min_size=1, max_size=2, unique_by=type))
        ),
    ]
    return typed.Repeat(count, draw(st.permutations(iterations)), body)


@st.composite
def launch_schedules(draw, target, pool, depth):
    kind = draw(
        st.sampled_from(["repeat", "append", "concurrent"] * 4 + ["one", "empty"] if depth else ["one"])
    )
    inner = launch_schedules(target, pool, depth - 1)
    if kind == "repeat":
        return draw(repeats(target, draw(inner)))
    if kind in ("append", "concurrent"):
        parts = draw(st.lists(inner, min_size=2, max_size=3))
        return typed.Append(*parts) if kind == "append" else typed.Concurrent(parts)
    return typed.One(draw(st.sampled_from(pool))) if kind == "one" else typed.Empty()


@st.composite
def submission_schedules(draw, low, high, depth, profiles):
    """Every ordinal that it refers to lies from `low` up to `high`."""
    kinds = ["repeat", "append", "one"] * 3 + ["profiled"] * 2 * profiles + ["none"]
    kind = draw(st.sampled_from(kinds if depth else ["one"]))
    if kind == "one":
        ends = st.tuples(st.integers(low, high), st.integers(low, high)).map(
            lambda pair: range(*sorted(pair))
        )
        references = draw(st.lists(st.one_of(st.just(range(low, high)), ends, ends), min_size=1, max_size=3))
        return typed.OneBatch(
            typed.Batch(draw(st.sampled_from("xy")), 16 * draw(st.integers(0, 9)), references)
        )
    if kind == "repeat":
        count = draw(COUNTS)
        stride = draw(st.integers(-1, 1)) * draw(st.integers(0, (high - low) // max(count, 1)))
        reach = stride * max(count - 1, 0)
        body = draw(submission_schedules(low - min(reach, 0), high - max(reach, 0), depth - 1, profiles))
        return typed.RepeatBatches(count, stride, 16 * draw(st.integers(0, 3)), body)
    inner = submission_schedules(low, high, depth - 1, profiles)
    if kind == "append":
        return draw(inner) + draw(inner)
    return typed.Profiled(PROFILE_OFFSET, draw(inner)) if kind == "profiled" else typed.NoBatches()


@st.composite
def plans(draw, spilling=False):
    """A plan and a dispatch. With `spilling`, the program capacity ends among the parameter blocks."""
    target = find_target(draw(st.sampled_from(["sm_86", "sm_121"])))
    kernels = [
        KernelImage(
            f"k{number}", target, bytes([number + 1]) * size, registers=16 + number, barriers=1 + number
        )
        for number, size in enumerate((16, 256, 272, 1040))
    ]
    regions = [
        ImageRegion(f"r{number}", kernel, block_x=32 * (number + 1), shared=100 * number)
        for number, kernel in enumerate(draw(st.lists(st.sampled_from(kernels), min_size=1, max_size=4)))
    ]
    fixed = draw(st.booleans())
    layout = wp.Layout(
        program_base=0x7F_FFFF_FF00 if fixed else None,
        qmd_base=0x100 if fixed else None,
        pushbuffer_base=0x3_FFFF_FFFC if fixed else None,
        semaphore_base=0xEE_FFFF_FFF0 if fixed else None,
        buffers={"b": 0x7000_0000_0000} if fixed else {},
        region_alignment=draw(st.sampled_from([None, 512])),
        program_capacity=draw(st.one_of(st.none(), st.integers(3072, 12_000))),
    )
    pool = draw(st.lists(templates(target, typed.place(regions, layout)), min_size=1, max_size=3))
    launches = draw(launch_schedules(target, pool, depth=draw(st.integers(2, 3))))
    if spilling:
        blocks = draw(st.integers(0, 2 * launches.launch_count))
        layout = dataclasses.replace(layout, program_capacity=3072 + 256 * blocks)
    dispatch = draw(st.sampled_from(["v1", "v1", "chained"]))
    submissions = draw(
        st.one_of(submission_schedules(0, launches.launch_count, 3, dispatch == "v1"), st.none())
    )
    plan = typed.TypedPlan(
        target, regions, launches, submissions, layout=layout, buffers=BUFFERS, allow_unsubmitted=True
    )
    return plan, dispatch
