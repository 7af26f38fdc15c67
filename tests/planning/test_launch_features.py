"""Clusters, cooperative grids and tensor maps, as the planner encodes and refuses them."""

import struct

import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import nvcc
from wholeprog.encoding.tensor_map import TensorMap
from wholeprog.image.loadable import check_loadable
from wholeprog.image.symbols import Anchor
from wholeprog.image.verify import verify_image
from wholeprog.qmd.codec import decode_qmd
from wholeprog.regions import read_sass, write_sass
from wholeprog.regions.cubin import read_cubin
from wholeprog.regions.listing.cubin_writer import write_cubin
from wholeprog.regions.services import GRID_WORKSPACE, services_of

SOURCE = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
extern "C" __global__ void rotate(int* x, int* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
    x[i] += i;
    cg::this_grid().sync();
    y[i] = x[(i + blockDim.x) % n];
}
extern "C" __global__ void plain(int* x) { x[threadIdx.x] = 1; }
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void where(int4* out) {
    auto cluster = cg::this_cluster();
    dim3 index = cg::this_grid().cluster_index(), count = cg::this_grid().dim_clusters();
    out[blockIdx.y * gridDim.x + blockIdx.x] =
        make_int4(cluster.block_rank(), cluster.num_blocks(), index.y * count.x + index.x, count.y);
}
extern "C" __global__ void __cluster_dims__(2, 2) fixed(int* x) { x[threadIdx.x] = 1; }

struct alignas(64) Map { unsigned long long words[16]; };
struct Job { int row; Map map; };
extern "C" __global__ void copy_map(const __grid_constant__ Map map, Map* out) { *out = map; }
extern "C" __global__ void copy_job(const __grid_constant__ Job job, Map* out) { *out = job.map; }
#endif
"""
X, Y = wp.Buffer("x", np.int32, 128), wp.Buffer("y", np.int32, 128)


def module(target):
    return wp.load(nvcc(SOURCE, target))


def test_the_qmd_counts_clusters_and_bank_0_counts_both():
    image = wp.Plan(module("sm_121")["fixed"].launch(X, grid=(6, 4), block=32)).realize("sm_121")
    descriptor = decode_qmd(image.qmd, image.target)
    assert (descriptor.cluster, descriptor.grid) == ((2, 2, 1), (3, 2, 1))
    bank = image.program[int(image.parameter_addresses[0]) - image.layout.program_base :]
    assert struct.unpack_from("<4I", bank, 0x36C) == (1, 6, 4, 1)
    for mirror in (0, 0xA0):
        assert struct.unpack_from("<3I4x3f4x4I", bank, 0x2A0 - mirror) == (2, 2, 1, 0.5, 0.5, 1, 3, 2, 1, 4)
    assert verify_image(image) == []


@pytest.mark.parametrize(
    ("target", "kernel", "shape", "message"),
    [
        (
            "sm_121",
            "fixed",
            {"grid": (4, 4), "cluster": 4},
            r"is \(4, 1, 1\), and fixed requires \(2, 2, 1\)",
        ),
        ("sm_121", "fixed", {"grid": (4, 3)}, r"grid \(4, 3, 1\) counts blocks.* clusters of \(2, 2, 1\)"),
        ("sm_121", "plain", {"grid": 16, "cluster": 16}, "has 16 blocks, and sm_121 allows 8"),
        ("sm_86", "plain", {"grid": 2, "cluster": 2}, "sm_86 has no clusters"),
        ("sm_86", "plain", {"grid": 2, "cluster": 0}, "x of the cluster of plain is 0"),
        ("sm_86", "plain", {"grid": 2, "cooperative": 1}, "True, False or None"),
    ],
)
def test_a_wrong_cluster_is_refused(target, kernel, shape, message):
    with pytest.raises(wp.PlanError, match=message):
        wp.Plan(module(target)[kernel].launch(X, block=32, **shape)).realize(target)


def test_a_compiled_cluster_shape_survives_a_listing_and_a_cubin():
    image = module("sm_121")["fixed"].image("sm_121")
    assert ".cluster 2, 2, 1" in write_sass(image)
    assert read_sass(write_sass(image))[0].image("sm_121").resources == image.resources
    assert wp.load(write_cubin([image]))["fixed"].image("sm_121").resources == image.resources


@pytest.mark.parametrize(("target", "lowered"), [("sm_86", False), ("sm_121", False), ("sm_121", True)])
def test_a_grid_sync_needs_no_flag_and_replays_at_any_address(target, lowered, tmp_path):
    kernels = module("sm_86").lower() if lowered else module(target)
    wp.Plan(kernels["rotate"].launch(X, Y, grid=4, block=32)).realize(target).save(tmp_path / "plan")
    with wp.open_device("software") as device:
        programs = [device.load(wp.Image.load(tmp_path / "plan")) for _ in range(2)]
        programs[0].close()
        for _ in range(3):
            programs[1].run()
        assert programs[1]["y"].get().tolist() == (3 * np.roll(np.arange(128), -32)).tolist()


def test_a_fault_leaves_no_block_counted_at_the_barrier():
    with wp.open_device("software") as device:
        program = device.load(
            wp.Plan(module("sm_86")["rotate"].launch(X, Y, grid=4, block=32)).realize("sm_86")
        )
        names = [each.name for each in program.image.description.storages]
        counted = program._loaded.allocations[Anchor.FIRST_STORAGE + names.index("grid workspace")].memory
        counted.write(
            0, memoryview(struct.pack("<II", 0, 2))
        )  # as two blocks that had arrived would leave it
        program.run()
        counted.read(0, memoryview(after := bytearray(8)))
        assert struct.unpack("<II", after) == (0, 1 << 31)


@pytest.mark.long
@pytest.mark.parametrize("options", [(), ("-G",)])
def test_only_code_that_waits_for_the_grid_asks_for_any_service(target, options):
    registers = [f"envreg{n}" for n in range(32) if n not in (1, 2)]
    registers += ["nsmid", "dynamic_smem_size", "total_smem_size", "reserved_smem_offset_begin", "nwarpid"]
    reads = "".join(
        f'asm volatile("mov.b32 %0, %%{name};" : "=r"(x[{n}]));' for n, name in enumerate(registers)
    )
    source = f"""{SOURCE}
        extern "C" __global__ void special(int* x) {{ {reads} }}
        extern "C" __global__ void ranks(int* x) {{ atomicAdd(x, cg::this_grid().thread_rank()); }}"""
    asking = {
        k.name: services_of(k) for k in read_cubin(nvcc(source, target, *options)).kernels if services_of(k)
    }
    assert asking == {"rotate": (GRID_WORKSPACE,)}


def test_a_cooperative_launch_overlaps_nothing():
    kernels = module("sm_86")
    plain, rotate = (
        kernels["plain"].launch(X, grid=1, block=32),
        kernels["rotate"].launch(X, Y, grid=4, block=32),
    )

    def pushbuffer(schedule):
        return bytes(wp.Plan(wp.repeat(2, lambda _: schedule)).realize("sm_86").pushbuffer)

    assert pushbuffer(wp.concurrent([plain, rotate, plain])) == pushbuffer(plain + rotate + plain)
    assert pushbuffer(wp.concurrent([plain, plain, rotate])) == pushbuffer(
        wp.concurrent([plain, plain]) + rotate
    )
    assert pushbuffer(wp.concurrent([plain, plain])) != pushbuffer(plain + plain)


def test_a_grid_that_cannot_be_resident_is_refused_with_both_numbers(tmp_path):
    def realized(kernel, *arguments, **options):
        return wp.Plan(module("sm_86")[kernel].launch(*arguments, block=512, **options)).realize("sm_86")

    for kernel, arguments, flag in (("rotate", (X, Y), None), ("plain", (X,), True)):
        with pytest.raises(wp.PlanError, match=r"its 247 blocks .* only 246 can be: 3 on each of 82 SMs"):
            realized(kernel, *arguments, grid=247, cooperative=flag)
    assert realized("rotate", X, Y, grid=247, cooperative=False).description.residency is None

    realized("rotate", X, Y, grid=246).save(tmp_path / "plan")
    description = wp.Image.load(tmp_path / "plan").description
    anchors = list(description.anchor_values)
    anchors[Anchor.SM_COUNT] = 28
    with pytest.raises(wp.PlanError, match=r"its 246 blocks .* only 84 can be"):
        check_loadable(description, anchors)


def built_on_the_device(element, sizes, strides, box, swizzle, fill):
    """A kernel in which NVIDIA's compiler puts each field where it belongs."""
    fields = [
        ("rank", "b32", len(sizes) - 1),
        ("elemtype", "b32", element),
        ("swizzle_mode", "b32", swizzle),
        ("fill_mode", "b32", fill),
        *(("global_dim", "b32", f"{axis}, {size}") for axis, size in enumerate(sizes)),
        *(("box_dim", "b32", f"{axis}, {size}") for axis, size in enumerate(box)),
        *(("global_stride", "b64", f"{axis}, {stride}") for axis, stride in enumerate(strides)),
        *(("element_stride", "b32", f"{axis}, 1") for axis in range(len(sizes))),
        ("global_address", "b64", "%1"),
    ]
    text = "".join(
        f"tensormap.replace.tile.{name}.global.b1024.{bits} [%0], {value};" for name, bits, value in fields
    )
    source = (
        f'__global__ void build(void* map, void* base) {{ asm volatile("{text}" :: "l"(map), "l"(base)); }}'
    )
    return wp.load(nvcc(source, "sm_121a"))["build"]


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "theirs"),
    [
        ("float32", (13, 28), {"box": (8, 16)}, (7, (28, 13), (112,), (16, 8), 0, 0)),
        pytest.param(
            "bfloat16",
            (2, 3, 4, 5, 72),
            {"box": (1, 2, 3, 4, 64), "swizzle": 128, "fill": "nan"},
            (10, (72, 5, 4, 3, 2), (144, 720, 2880, 8640), (64, 4, 3, 2, 1), 3, 1),
            marks=pytest.mark.long,
        ),
        pytest.param(
            "float8_e4m3fn",
            (512,),
            {"box": (1, 256, 32), "swizzle": 32, "shape": (1, 3, 100), "strides": (0xAB_CDEF_0120, 160, 1)},
            (0, (100, 3, 1), (160, 0xAB_CDEF_0120), (32, 256, 1), 1, 0),
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_tensor_map_equals_one_that_compiled_code_builds_and_follows_its_view(
    dtype, shape, options, theirs
):
    x, build = wp.Buffer("x", dtype, (3, *shape)), built_on_the_device(*theirs)
    maps = wp.Buffer("maps", np.uint8, (3, 3, 128))
    job = np.dtype(
        {"names": ["row", "map"], "formats": ["i4", ("u1", 128)], "offsets": [0, 64], "itemsize": 192}
    )

    def each_way(i):
        ours, kernels = wp.tensor_map(x[i], **options), module("sm_121")
        return (
            build.launch(maps[0, i], x[i], grid=1, block=1)
            + kernels["copy_map"].launch(ours, maps[1, i], grid=1, block=1)
            + kernels["copy_job"].launch(wp.struct(job, row=i, map=ours), maps[2, i], grid=1, block=1)
        )

    image = wp.Plan(wp.repeat(3, each_way)).realize("sm_121")
    with wp.open_device("software") as device:
        _at_its_own_addresses, program = device.load(image), device.load(image)
        program.run()
        found = program["maps"].get()
        assert found[0].tobytes() == found[1].tobytes() == found[2].tobytes()
        decoded = TensorMap.decode(found[0, 2].tobytes())
        assert (decoded.sizes, decoded.strides, decoded.box) == theirs[1:4]
        assert decoded.address == program["x"].address + 2 * x[0].nbytes


TILES = wp.Buffer("tiles", np.float32, (8, 64))


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        (TILES, {"box": 8}, "2 dimensions, and its box has 1"),
        (TILES, {"box": (257, 4)}, "box size 257, and the range is 1 to 256"),
        (TILES, {"box": (8, 3)}, "rows have 12 bytes, which is not a multiple of 16"),
        (TILES, {"box": (8, 32), "swizzle": 64}, "128 bytes, more than its swizzle of 64"),
        (TILES, {"box": (8, 4), "swizzle": 16}, "swizzle 16"),
        (TILES.reshape(256, 2), {"box": (8, 4)}, "stride of 8 bytes"),
        (TILES[0, 1:], {"box": 4}, "aligned to 4 bytes"),
        (TILES[:0], {"box": (1, 4)}, "has the size 0"),
        (TILES.reshape(2, 2, 2, 2, 2, 16), {"box": (1, 1, 1, 1, 1, 4)}, "6 dimensions"),
        (TILES, {"box": (1, 4), "strides": (68, 1)}, "spans 540 elements, and the view has 512"),
        (TILES, {"box": (1, 4), "strides": (1, 8)}, "the last must be 1"),
        (TILES.view("int32"), {"box": (1, 4), "fill": "nan"}, "cannot fill with NaN"),
        (np.zeros(4), {"box": 4}, "takes a buffer or a view"),
    ],
)
def test_a_malformed_tensor_map_is_refused(view, options, message):
    with pytest.raises(wp.PlanError, match=message):
        wp.tensor_map(view, **options)


def test_a_launch_may_choose_its_clusters():
    out = wp.Buffer("out", np.int32, (4, 6, 4))
    launch = module("sm_121")["where"].launch(out, grid=(6, 4), block=1, cluster=(3, 2))
    y, x = np.indices((4, 6))
    expected = np.stack(np.broadcast_arrays(y % 2 * 3 + x % 3, 6, y // 2 * 2 + x // 3, 2), axis=-1)
    assert wp.run(wp.Plan(launch).realize("sm_121"))["out"].tolist() == expected.tolist()
