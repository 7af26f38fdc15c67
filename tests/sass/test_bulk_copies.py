"""Bulk copies, tensor copies and clusters on the software device, against numpy."""

import random
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import wholeprog as wp
from tests.support.rig import Rig
from wholeprog.encoding.tensor_map import TENSOR_MAP, ElementType, TensorMap
from wholeprog.regions import Program, find_hazards, read_sass, write_sass
from wholeprog.simulator.jit.tiering import HOT

SHARED = 32 * 1024
TARGETS = ["sm_121", pytest.param("sm_90", marks=pytest.mark.long)]
CHECKS = pytest.mark.parametrize("check", [False, pytest.param(True, marks=pytest.mark.long)])
RANKS = [2, *(pytest.param(rank, marks=pytest.mark.long) for rank in (1, 3, 4, 5))]
TYPES = {ElementType.U8: np.uint8, ElementType.F16: np.float16, ElementType.F32: np.float32}
TYPES |= {ElementType.F64: np.float64}


@cache
def kernels(target="sm_121", rank=2, operation=None):
    options = [f"-arch={target}a", f"-DRANK={rank}", *([f"-DOPERATION={operation}"] if operation else [])]
    return wp.load(Path(__file__).with_name("bulk.cu"), options=options)


def corner_of(*coordinates):
    return np.void(np.array([*coordinates, 0, 0, 0, 0][:5], np.int32).tobytes())


def run(name, *arguments, target="sm_121", check=False, grid=1, block=32, **options):
    launch = kernels(target)[name].launch(*arguments, grid=grid, block=block, shared=4096, **options)
    return wp.run(wp.Plan(launch).realize(target), check=check)


def given(data):
    return wp.Buffer("given", data.dtype, data.shape, init=data)


def random_copy(rng, rig, rank, element=None):
    """A tensor with padded rows in device memory, a map of it, and a corner that is often near an edge."""
    element = rng.choice(list(TYPES)) if element is None else element
    dtype = np.dtype(REDUCED.get(element) or TYPES[element])
    step, swizzle = 16 // dtype.itemsize, rng.choice((0, 32, 64, 128))
    sizes = (rng.randint(1, 12 * step), *(rng.randint(1, 6) for _ in range(rank - 1)))
    padded = (*sizes[:0:-1], -(-sizes[0] // step) * step + step)
    tensor = rig.array(np.random.default_rng(rng.getrandbits(32)).integers(1, 100, padded).astype(dtype))
    width = (swizzle or 16 * rng.randint(1, 5)) // dtype.itemsize
    described = TensorMap(
        tensor.address,
        element,
        sizes,
        strides=tensor.strides[-2::-1] if rank > 1 else (),
        box=(width, *(rng.randint(1, 9 if rank < 4 else 3) for _ in range(rank - 1))),
        element_strides=(1, *(rng.choice((1, 1, 2, 3)) for _ in range(rank - 1))),
        swizzle=swizzle,
        nan_fill=element.is_float and rng.random() < 0.3,
    )
    corner = [step * rng.randint(-2, sizes[0] // step), *(rng.randint(-1, size - 1) for size in sizes[1:])]
    return tensor, described, corner


def box_indices(described, corner):
    """The tensor's index for each element of the dense tile, in numpy's order, and which lie inside it."""
    axes = zip(corner, described.box, described.element_strides, strict=True)
    grids = np.meshgrid(*[np.arange(at, at + size, step) for at, size, step in axes][::-1], indexing="ij")
    inside = [(grid >= 0) & (grid < size) for grid, size in zip(grids, described.sizes[::-1], strict=True)]
    return [grid.ravel() for grid in grids], np.all(inside, axis=0).ravel()


def swizzled(tile, span):
    """As the CUDA guide draws it: in each 128-byte line, piece i trades places with piece i ^ line."""
    pieces = tile.view(np.uint8).reshape(-1, 16)
    numbers = np.arange(len(pieces))
    return pieces[numbers ^ (numbers // 8 % max(span // 16, 1))].ravel().view(tile.dtype)


def load(rig, rank, described, corner, bytes_, kept=None, waits=1, misplaced=0):
    """The fault, and what shared memory holds."""
    raw = described.encode() if isinstance(described, TensorMap) else described
    placed, kept = rig.array(bytes(misplaced) + raw), kept or bytes_
    placed.address += misplaced
    out, kernel = rig.array(np.zeros(kept, np.uint8)), kernels(rig.target.name, rank)["load_tile"]
    return rig.launch(
        kernel, placed, corner_of(*corner), bytes_, out, kept, waits, block=64, shared=SHARED
    ), out


@CHECKS
@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("target", TARGETS)
def test_random_tiles_load(target, rank, check):
    rng, rig = random.Random(rank), Rig(target, check=check)
    for _ in range(40):
        tensor, described, corner = random_copy(rng, rig, rank)
        indices, inside = box_indices(described, corner)
        expected = np.full(inside.size, np.nan if described.nan_fill else 0, tensor.dtype)
        expected[inside] = tensor[tuple(each[inside] for each in indices)]
        fault, out = load(rig, rank, described, corner, expected.nbytes)
        assert fault is None, (described, fault)
        np.testing.assert_array_equal(
            np.asarray(out).view(tensor.dtype), swizzled(expected, described.swizzle)
        )


REDUCED = {
    ElementType.U32: np.uint32,
    ElementType.S32: np.int32,
    ElementType.U64: np.uint64,
    ElementType.BF16: ml_dtypes.bfloat16,
}
REDUCTIONS = {
    None: (lambda old, new: new, [None]),
    "add": (np.add, [*REDUCED, ElementType.F16, ElementType.F32, ElementType.F64]),
    "min": (np.minimum, [*REDUCED, ElementType.F16]),
    "xor": (np.bitwise_xor, [ElementType.U32, ElementType.U64]),
    "inc": (lambda old, new: np.where(old >= new, 0, old + 1), [ElementType.U32]),
}


@CHECKS
@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(
    "operation", [None, *(pytest.param(name, marks=pytest.mark.long) for name in REDUCTIONS if name)]
)
def test_random_tiles_are_stored_and_reduced(operation, rank, check):
    rng, rig = random.Random(rank), Rig("sm_121", check=check)
    combine, elements = REDUCTIONS[operation]
    for _ in range(30):
        tensor, described, corner = random_copy(rng, rig, rank, rng.choice(elements))
        indices, inside = box_indices(described, corner)
        tile = (np.arange(inside.size) % 120).astype(tensor.dtype)
        expected, where = np.array(tensor), tuple(each[inside] for each in indices)
        expected[where] = combine(expected[where], tile[inside])
        arguments = (
            rig.array(described.encode()),
            corner_of(*corner),
            rig.array(swizzled(tile, described.swizzle)),
        )
        rig.run(kernels(rank=rank, operation=operation)["store_tile"], *arguments, tile.nbytes, shared=SHARED)
        np.testing.assert_array_equal(np.asarray(tensor), expected)


@pytest.fixture
def matrix():
    rig = Rig("sm_121", check=True)
    tensor = rig.array(np.arange(1024, dtype=np.uint8).reshape(8, 128))
    return rig, tensor, TensorMap(tensor.address, ElementType.U8, (128, 8), (128,), (32, 4), (1, 1))


@pytest.mark.long
def test_rows_narrower_than_the_swizzle_are_its_span_apart(matrix):
    _, tensor, described = matrix
    rig = Rig("sm_121")
    described = replace(described, address=rig.array(tensor).address, swizzle=64)
    fault, out = load(rig, 2, described, (0, 0), 128, kept=256)
    assert fault is None
    np.testing.assert_array_equal(swizzled(np.asarray(out), 64).reshape(4, 64)[:, :32], tensor[:4, :32])


@pytest.mark.parametrize(("element", "kept"), [(ElementType.B4X16_P64, 8), (ElementType.B6X16_P32, 12)])
@pytest.mark.long
def test_narrow_elements_are_padded_to_sixteen_bytes(matrix, element, kept):
    rig, tensor, described = matrix
    fault, out = load(rig, 2, replace(described, element=element, box=(128, 2)), (0, 0), 16 * kept, kept=256)
    assert fault is None
    np.testing.assert_array_equal(out.reshape(2, 8, 16)[..., :kept].reshape(2, -1), tensor[:2, : 8 * kept])


@pytest.mark.long
def test_loads_can_round_to_tf32(matrix):
    rig = matrix[0]
    tensor = rig.array(np.float32([1 + 2**-10, 1 + 2**-12, 1 + 3 * 2**-12, -3]))
    described = TensorMap(tensor.address, ElementType.F32, (4, 1), (16,), (4, 1), (1, 1), tf32=True)
    assert load(rig, 2, described, (0, 0), 16)[1].view(np.float32).tolist() == [1 + 2**-10, 1, 1 + 2**-10, -3]


def test_a_tile_read_before_its_barrier_is_a_fault(matrix):
    rig, tensor, described = matrix
    fault, _ = load(rig, 2, described, (0, 0), 128, waits=0)
    assert fault.kind == "shared-race" and "UTMALDG" in fault.instruction and "LDS" in fault.other.instruction
    unchecked = Rig("sm_121")
    described = replace(described, address=unchecked.array(tensor).address)
    assert set(load(unchecked, 2, described, (0, 0), 128, waits=0)[1].tolist()) == {0xFF}


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (64, "expects 64 bytes, and its copies bring 128"),
        (256, "expects 256 bytes, and its copies bring 128"),
    ],
)
def test_a_wrong_byte_count_is_a_fault(expected, message):
    rig = Rig("sm_121")
    described = TensorMap(rig.array(bytes(1024)).address, ElementType.U8, (128, 8), (128,), (32, 4), (1, 1))
    fault, _ = load(rig, 2, described, (0, 0), expected)
    assert fault.kind == "byte-count" and message in fault.detail


@pytest.mark.long
def test_misaligned_maps_and_corners_are_faults(matrix):
    rig, _, described = matrix
    fault, _ = load(rig, 2, described, (0, 0), 128, misplaced=16)
    assert fault.kind == "bad-tensor-map" and "misaligned" in fault.detail and "UTMALDG" in fault.instruction
    fault, _ = load(rig, 2, described, (-4, 0), 128)
    assert fault.kind == "misaligned" and "element -4" in fault.detail
    fault, _ = load(rig, 2, replace(described, sizes=(128, 9)), (0, 6), 128)
    assert fault.kind == "out-of-bounds" and "UTMALDG" in fault.instruction
    assert load(rig, 2, bytes(128), (0, 0), 128)[0].kind == "bad-tensor-map"


@pytest.mark.long
def test_the_device_refuses_the_maps_that_the_host_refuses(matrix):
    rig, _, described = matrix
    word, refused = int.from_bytes(described.encode(), "little"), 0
    changes = {"type": range(16), "swizzle": range(4), "nan_fill": (0, 1), "box_0": (14, 31, 127)}
    for values in [*product(*changes.values())][::5]:
        changed = word
        for name, value in zip(changes, values, strict=True):
            changed = changed & ~TENSOR_MAP[name].mask | TENSOR_MAP[name].encode(value)
        raw = changed.to_bytes(128, "little")
        try:
            decoded = TensorMap.decode(raw)
        except wp.PlanError:
            refused += 1
            assert load(rig, 2, raw, (0, 0), 16)[0].kind == "bad-tensor-map", values
        else:
            assert load(rig, 2, raw, (0, 0), prod(decoded.box) * decoded.element.bits // 8, 1)[0] is None
    assert 10 < refused < 70


@pytest.mark.long
def test_a_store_reads_its_source_when_it_is_waited_for():
    data = np.arange(64, dtype=np.uint8)
    for early in (0, 1):
        out = run("reuse_source", given(data), wp.Buffer("out", np.uint8, 64), early, block=1)["out"]
        assert out.tolist() == [255 * early, *range(1, 64)]


@CHECKS
@pytest.mark.long
def test_more_copies_than_a_block_keeps(check):
    data = np.random.default_rng(0).integers(0, 256, (200, 16), np.uint8)
    out = run("many_copies", given(data), wp.Buffer("out", np.uint8, data.shape), block=200, check=check)[
        "out"
    ]
    np.testing.assert_array_equal(out, data[::-1])


@CHECKS
@pytest.mark.long
def test_a_load_may_round_up_only_the_piece_in_which_its_buffer_ends(check):
    data, out = np.arange(1, 21, dtype=np.uint8), wp.Buffer("out", np.uint8, 48)
    found = run("many_copies", given(data), out, block=2, check=check)["out"]
    assert found[:32].tolist() == [*data[16:], *[0] * 12, *data[:16]]
    with pytest.raises(wp.DeviceFault, match="UBLKCP") as caught:
        run("many_copies", given(data), out, block=3, check=check)
    assert caught.value.kind == "out-of-bounds"


@pytest.mark.parametrize("passes", [8, pytest.param(8 * HOT, marks=pytest.mark.long)], ids=["cold", "hot"])
@pytest.mark.long
def test_a_barrier_serves_phase_after_phase_in_both_tiers(passes):
    data = np.arange(128, dtype=np.uint32).reshape(4, 32)
    out = run("add_in_a_loop", given(data.view(np.uint8)), wp.Buffer("out", np.uint8, 128), passes)["out"]
    np.testing.assert_array_equal(out.view(np.uint32), data.sum(0) * (passes // 4))


@CHECKS
@pytest.mark.long
def test_blocks_add_rows_together(check):
    data = np.arange(50 * 16, dtype=np.float32).reshape(50, 16)
    rows = given(data.view(np.uint8))
    sums = run("add_rows", rows, wp.Buffer("sums", np.float32, 16), grid=50, check=check)["sums"]
    np.testing.assert_array_equal(sums, data.sum(0))


@pytest.mark.long
def test_rows_are_gathered():
    data = np.arange(9 * 16, dtype=np.uint32).reshape(9, 16)
    arguments = wp.tensor_map(given(data), (1, 8)), corner_of(8, 7, 0, 9, 3).tobytes()
    out = run("gather", *arguments, wp.Buffer("out", np.uint8, (4, 32)), check=True)["out"]
    np.testing.assert_array_equal(out.view(np.uint32), [data[7, 8:], data[0, 8:], [0] * 8, data[3, 8:]])


@pytest.mark.long
def test_bytes_are_cleared_and_masked():
    data = np.arange(1, 65, dtype=np.uint8)
    out = run("clear_and_mask", given(data), wp.Buffer("out", np.uint8, 64, init=99), block=1)["out"]
    data[16:32] = 0
    np.testing.assert_array_equal(out, np.where(0xF3 >> np.arange(64) % 16 & 1, data, 99))


@CHECKS
@pytest.mark.parametrize("cluster", [(1, 1, 1), (3, 1, 1), (2, 2, 2), (1, 4, 2)])
@pytest.mark.parametrize("target", TARGETS)
def test_blocks_know_their_cluster_and_read_their_neighbour(target, cluster, check):
    grid, out = (6, 4, 4), wp.Buffer("out", np.uint32, (4, 4, 6, 5))
    found = run("number_blocks", out, target=target, check=check, grid=grid, block=1, cluster=cluster)["out"]
    for z, y, x in np.ndindex(*grid[::-1]):
        which, within = np.divmod((x, y, z), cluster)
        rank = np.ravel_multi_index(within, cluster, order="F")
        following = which * cluster + np.unravel_index((rank + 1) % prod(cluster), cluster, order="F")
        assert found[z, y, x].tolist() == [*which, rank, np.ravel_multi_index(following, grid, order="F")]


@CHECKS
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.long
def test_blocks_send_to_their_partners(target, check):
    data = np.arange(6 * 16, dtype=np.uint32).reshape(6, 16)
    arguments = given(data.view(np.uint8)), wp.Buffer("out", np.uint8, (6, 196))
    out = run("send_to_partner", *arguments, target=target, check=check, grid=6, cluster=2)["out"]
    for block, words in enumerate(out.view(np.uint32).tolist()):
        partner = block ^ 1
        assert words == [*data[partner], *(100 * partner + np.arange(32)), 32 * (partner + 1)]


@CHECKS
@pytest.mark.long
def test_a_tile_is_multicast(check):
    data = np.arange(1, 65, dtype=np.uint8).reshape(4, 16)
    arguments = wp.tensor_map(given(data), (2, 16)), wp.Buffer("out", np.uint8, (2, 4, 32))
    out = run("multicast", *arguments, target="sm_90", check=check, grid=8, cluster=4)["out"]
    np.testing.assert_array_equal(out, data.reshape(2, 1, 32) * np.uint8([1, 1, 0, 1])[:, None])


@pytest.mark.parametrize(
    ("reader", "other", "kind", "message"),
    [
        (0, 1, "exited-block", "block 1 of the cluster, which has exited"),
        (1, 0, "exited-block", "block 0 of the cluster, which has exited"),
        (0, 2, "shared-out-of-bounds", "block 2 of a cluster that has 2"),
    ],
)
def test_a_block_that_is_not_there_is_a_fault(reader, other, kind, message):
    with pytest.raises(wp.DeviceFault, match=message) as caught:
        run("read_late", wp.Buffer("out", np.uint32, 1), reader, other, grid=2, block=1, cluster=2)
    assert caught.value.kind == kind


def test_a_warp_that_never_arrives_is_a_deadlock():
    with pytest.raises(wp.DeviceFault, match="32 for the cluster's barrier") as caught:
        run("miss_the_barrier", grid=2, block=64, cluster=2)
    assert caught.value.kind == "deadlock"


@CHECKS
@pytest.mark.long
def test_a_cancelled_block_is_done_once_by_another(check):
    done_by = run("take_over", wp.Buffer("by", np.uint32, 15), grid=(5, 3), block=1, check=check)["by"]
    assert all(1000 <= each < 1015 for each in done_by) and len(set(done_by)) < 15


@pytest.mark.parametrize("target", TARGETS)
def test_the_compilers_schedule_has_no_hazards(target):
    module = kernels(target)
    assert [hazard for name in module for hazard in find_hazards(module[name].image(target))] == []


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.long
def test_the_kernels_go_through_text_and_are_scheduled_afresh(target):
    for name in kernels(target):
        image = kernels(target)[name].image(target)
        [program] = read_sass(write_sass([Program.from_image(image)]))
        assert program.encoded().code == image.code
        afresh = program.unscheduled().scheduled()
        assert afresh.hazards() == []
        assert all(each.control.read == 0 for each in afresh.instructions if each.opcode == "UTMACMDFLUSH")
