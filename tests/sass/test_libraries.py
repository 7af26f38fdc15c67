"""Triton's and CUTLASS's kernels for GB10, on the software device against numpy."""

import importlib
import subprocess
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import wholeprog as wp
from tests.sass.test_narrow_matrices import FORMATS, random_codes
from tests.support.rig import Rig
from tests.support.toolkit import FIXTURES, nvcc, tool
from wholeprog.encoding.sass import decode_all
from wholeprog.encoding.tensor_map import SWIZZLE_BYTES, ElementType, TensorMap
from wholeprog.image.symbols import TableName
from wholeprog.regions import find_hazards
from wholeprog.triton import launch

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error::wholeprog.PlanWarning")]


@pytest.fixture
def programs():
    pytest.importorskip("triton")
    return importlib.import_module("tests.sass.triton_programs")


def buffers(**arrays):
    return [wp.Buffer(name, data.dtype, data.shape, init=data) for name, data in arrays.items()]


def opcodes_of(image):
    """Those of its first kernel, which must also be free of hazards."""
    kernel = image.description.kernels[0]
    code = bytes(image.table(TableName.PROGRAM)[kernel.offset :][: kernel.size])
    assert find_hazards(code, "sm_121") == []
    return {each.opcode + ".SF" * bool(each.modifiers.get("scaled")) for each in decode_all(code, "sm_121")}


def packed(codes):
    return codes[:, ::2] | codes[:, 1::2] << 4


@pytest.mark.parametrize("specialised", [False, True])
def test_tritons_descriptor_matmul(programs, specialised):
    rng, (m, n, k) = np.random.default_rng(0), (100, 72, 328)
    a, b = (rng.integers(-2, 3, (rows, k)).astype(np.float16) for rows in (m, n))
    arguments = *buffers(a=a, b=b, c=np.zeros((m, n), np.float16)), m, n, k, 64, specialised
    image = wp.Plan(launch(programs.descriptor_matmul, (2, 2), *arguments, num_stages=3)).realize("sm_121")
    assert opcodes_of(image) >= {"UTMALDG", "UTMASTG", *["USETMAXREG"] * specialised}
    for check in (False, True):
        np.testing.assert_array_equal(wp.run(image, check=check)["c"], np.float32(a) @ np.float32(b).T)


@pytest.mark.parametrize(
    ("element", "scale", "group", "opcode"),
    [("e4m3", "ue8m0", 32, "QMMA.SF"), ("e2m1", "ue8m0", 32, "OMMA.SF"), ("e2m1", "ue4m3", 16, "OMMA.SF")],
    ids=["mxfp8", "mxfp4", "nvfp4"],
)
def test_tritons_dot_scaled(programs, element, scale, group, opcode):
    rng, packing = np.random.default_rng(group), 1 + (element == "e2m1")
    arrays, factors = {}, []
    for name in "ab":
        (codes, values), scales = (
            random_codes(rng, element, (128, 128)),
            random_codes(rng, scale, (128, 128 // group)),
        )
        arrays[name] = packed(codes) if packing == 2 else codes.view(FORMATS[element])
        arrays[f"{name}_scales"] = scales[0].view(FORMATS[scale]) if scale == "ue4m3" else scales[0]
        factors.append(values * np.repeat(scales[1], group, 1))
    arguments = *buffers(**arrays, c=np.zeros((128, 128), np.float32)), element, packing, group
    image = wp.Plan(launch(programs.scaled_matmul, (1,), *arguments)).realize("sm_121")
    assert opcode in opcodes_of(image)
    for check in (False, True):
        np.testing.assert_array_equal(wp.run(image, check=check)["c"], factors[0] @ factors[1].T)


def cutlass_gemm(folder, m, n, k):
    """The kernel's cubin, and the lines in which its host code describes the launch."""
    if not (spec := find_spec("cutlass_library")):
        pytest.skip("needs nvidia-cutlass")
    root, source = Path(spec.origin).with_name("source"), FIXTURES / "sass" / "nvfp4_gemm.cu"

    options = [
        "-std=c++17",
        "-DNDEBUG",
        "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL",
        "--expt-relaxed-constexpr",
    ]
    options += [f"-I{root}/include", f"-I{root}/tools/util/include"]
    host = "-DHOST_PROGRAM", f"-L{tool('nvcc').parents[1]}/lib", "-Xcompiler=-O0"
    program = folder / "describe"
    program.write_bytes(nvcc(source.read_text(), "sm_121", *options, *host, output="-link"))
    program.chmod(0o700)
    lines = subprocess.check_output([program, *map(str, (m, n, k))], text=True).splitlines()
    return nvcc(source.read_text(), "sm_121a", *options), [line.split() for line in lines]


def in_scale_tiles(scales):
    """CUTLASS keeps scales in tiles of 128 rows by 4, with rows 32 apart side by side."""
    return scales.reshape(-1, 4, 32, scales.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


DRIVER_TYPES = {0: ElementType.U8, 1: ElementType.U16, 9: ElementType.BF16, 13: ElementType.B4X16}


def test_cutlasss_nvfp4_gemm(tmp_path):
    m, n, k = 256, 384, 640
    cubin, (*maps, (_, *shape), (_, parameters)) = cutlass_gemm(tmp_path, m, n, k)
    rng = np.random.default_rng(0)
    (a_codes, a), (b_codes, b) = (random_codes(rng, "e2m1", (rows, k)) for rows in (m, n))
    (sa_codes, sa), (sb_codes, sb) = (random_codes(rng, "ue4m3", (rows, k // 16)) for rows in (m, n))
    expected = ((a * np.repeat(sa, 16, 1)) @ (b * np.repeat(sb, 16, 1)).T).astype(ml_dtypes.bfloat16)
    arrays = (
        packed(a_codes),
        packed(b_codes),
        *map(in_scale_tiles, (sa_codes, sb_codes)),
        np.zeros_like(expected),
    )

    for check in (False, True):
        rig, given = Rig("sm_121", check=check), bytes.fromhex(parameters)
        placed = [rig.array(each) for each in arrays]
        for number, element, swizzle, *axes in ([int(each) for each in line[1:]] for line in maps):
            sizes, strides, box = (tuple(axes[start::3]) for start in range(3))
            described = TensorMap(
                placed[number - 1].address,
                DRIVER_TYPES[element],
                sizes,
                strides[1:],
                box,
                (1,) * len(box),
                SWIZZLE_BYTES[swizzle],
            )
            given = given.replace(bytes([0xA0 + number]) * 128, described.encode())
        *grid, block, shared = map(int, shape)
        kernel = wp.load(cubin)["multiply"]
        assert find_hazards(kernel.image("sm_121")) == []
        rig.run(kernel, np.void(given), grid=grid, block=block, shared=shared)
        np.testing.assert_array_equal(np.float32(placed[-1]), np.float32(expected))
