"""printf and failed asserts, against the same calls compiled for the host."""

import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wholeprog as wp
from tests.driver.conftest import install  # noqa: F401
from tests.support.modules import run_tool
from tests.support.toolkit import nvcc
from wholeprog.regions import find_hazards, read_sass, write_sass
from wholeprog.regions.formatting import formatted
from wholeprog.regions.output import RING_CAPACITY

SOURCE = Path(__file__).with_name("printing.cu")
LONG = pytest.mark.long
BUILDS = [
    "sm_86",
    "sm_121",
    "lowered",
    pytest.param("sm_90", marks=LONG),
    pytest.param("sm_86 -G", marks=LONG),
    pytest.param("sm_121 -G", marks=LONG),
    pytest.param("lowered -G", marks=LONG),
    pytest.param("ptx", marks=LONG),
    pytest.param("listed", marks=LONG),
]
X = wp.Buffer("x", np.int32, 64, init=None)


@cache
def built(build):
    """A module, and the target that it runs on."""
    how, *options = build.split()
    if how == "lowered":
        return built(" ".join(["sm_86", *options]))[0].lower(), "sm_121"
    if how == "listed":
        module = built("sm_121")[0]
        return wp.load(read_sass(write_sass(module[name].image("sm_121") for name in module))), "sm_121"
    if how == "ptx":
        return wp.load(nvcc(SOURCE.read_text(), "sm_86", "-w", "-lineinfo", output="-ptx")), "sm_121"
    return wp.load(nvcc(SOURCE.read_text(), how, "-w", *(options or ["-lineinfo"]))), how


def run(build, kernel, *arguments, grid=1, block=1, inputs=None, check=False):
    module, target = built(build)
    plan = wp.Plan(module[kernel].launch(*arguments, grid=grid, block=block))
    return wp.run(plan.realize(target), inputs, check=check)


def text_buffer(text):
    return wp.Buffer("text", np.uint8, len(text) + 1, init=np.frombuffer(text + b"\0", np.uint8))


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    program = tmp_path_factory.mktemp("printing") / "host"
    subprocess.run(["g++", "-w", "-x", "c++", SOURCE, "-o", program], check=True)
    return subprocess.run([program], capture_output=True, encoding="utf-8", check=True).stdout.splitlines()


@pytest.mark.parametrize("build", BUILDS)
def test_threads_with_different_formats_print_what_the_host_prints(build, on_the_host, capsys):
    run(build, "formats", block=32, check=build == "sm_86")
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(on_the_host)


@pytest.mark.parametrize("build", [*BUILDS[:2], BUILDS[3]])
def test_the_routines_have_no_hazards_and_nvdisasm_reads_them_as_we_do(build):
    module, target = built(build)
    image = module["checks"].image(target)
    assert find_hazards(image) == []
    theirs, _ = run_tool("nvdisasm", "-b", f"SM{image.target.sm}", "in.bin", in_bin=image.code)
    opcodes = re.compile(r"/\*[0-9a-f]{4}\*/\s+(?:\[\S+\] )?((?:@\S+ )?[A-Z][\w.]+)")
    assert opcodes.findall(theirs) == opcodes.findall(write_sass(image)) != []
    assert ".ABS" not in theirs and "LEPC" not in theirs


@pytest.mark.parametrize("build", BUILDS)
def test_a_caller_keeps_its_values_and_launches_print_in_order(build, capsys):
    module, target = built(build)
    sums = wp.Buffer("sums", np.int32, 64)
    image = wp.Plan(
        wp.repeat(2, lambda i: module["counts"].launch(i, np.int32(2), sums, grid=2, block=32))
    ).realize(target)
    expected, lines = np.arange(64), []
    for step in range(2):
        prints = (np.arange(64) + step) % 3 != 0
        lines += [f"{i} {'.' * (step + i % 4)}" for i in np.flatnonzero(prints)]
        expected = (expected + 4 * prints).reshape(-1, 2).sum(axis=1).repeat(2)
    with wp.open_device("software") as device:
        _at_its_own_addresses, program = device.load(image), device.load(image)
        for _ in range(2):
            program.run()
            found = capsys.readouterr().out.splitlines()
            for launch, part in enumerate((found[: len(lines)], found[len(lines) :])):
                assert sorted(part) == sorted(f"{launch} {line}" for line in lines)
        assert program["sums"].get().tolist() == expected.tolist()


def test_output_of_a_program_that_is_dropped_before_the_wait_is_not_lost(capsys):
    launch = built("sm_86")[0]["alone"].launch(text_buffer(b"still here\n"), grid=1, block=1)
    with wp.open_device("software") as device:
        program = device.load(wp.Plan(launch).realize("sm_86"))
        first, _ = program.submit(), program.submit()
        first.wait()
        assert capsys.readouterr().out.startswith("still here\n")
        program.submit()
        del program, first, _
        device.synchronize()
        assert capsys.readouterr().out in ("still here\n", "still here\n" * 2)


@pytest.mark.parametrize(
    ("kernel", "text", "printed"),
    [
        ("from_buffer", b"%n%.1f %s%n", "2.5 text"),
        ("from_buffer", b"%y %1$d %5%|%", "%y %1$d %|%"),
        ("from_buffer", b"%n%9999999999f", "2.500000".rjust(4096)),
        ("alone", b"%s %d %n%f", "(null) 0 0.000000"),
    ],
    ids=["%n", "undefined", "too wide", "no arguments"],
)
def test_an_odd_format_is_only_text(kernel, text, printed, capsys):
    arguments = [wp.Buffer("returned", np.int32, 1)] * (kernel == "from_buffer")
    run("sm_86", kernel, text_buffer(text), *arguments)
    assert capsys.readouterr().out == printed


def test_a_null_format_prints_nothing_and_returns_minus_one(capsys):
    assert run("sm_121", "from_buffer", None, wp.Buffer("returned", np.int32, 1))["returned"][0] == -1
    assert capsys.readouterr() == ("", "")


@given(st.lists(st.sampled_from([*(bytes([each]) for each in b"%%%sndfca*.lL9$-\0\xff"), bytes(8)])))
def test_any_record_is_text_or_is_not_whole(pieces):
    assert isinstance(formatted(b"".join(pieces) + b"\xff" * 8), bytes | None)


def test_a_full_buffer_says_how_many_calls_it_dropped(capsys):
    """A record here is its size, 8 bytes of the format, the pointer, the string and the rest."""
    kept = RING_CAPACITY // (8 + 8 + 8 + 1000 + 8)
    run("sm_86", "floods", text_buffer(b"x" * 1000), grid=8, block=1024)
    out, err = capsys.readouterr()
    assert out.splitlines() == ["x" * 1000] * kept
    assert f"the output of {8 * 1024 - kept:,} calls was dropped" in err


@pytest.mark.parametrize("build", BUILDS)
def test_a_failed_assert_has_its_text_and_what_was_printed_before(build, capsys):
    line = 1 + SOURCE.read_text().splitlines().index('    assert(x[threadIdx.x] >= 0 && "is negative");')
    with pytest.raises(wp.DeviceFault) as caught:
        run(build, "checks", X, block=8, inputs={"x": -1 * (np.arange(64) == 5)})
    text = (
        f"kernel.cu:{line}: void checks(int *): block: [0,0,0], thread: [5,0,0] "
        'Assertion `x[threadIdx.x] >= 0 && "is negative"` failed.'
    )
    assert capsys.readouterr().out.splitlines() == ["block 0 started", text]
    assert text in str(caught.value) and caught.value.kind == "trap"
    assert caught.value.source.endswith(f"kernel.cu:{line}")


@pytest.mark.parametrize("kind_of_device", ["software", pytest.param("nvidia", marks=LONG)])
def test_output_comes_before_any_other_fault_and_the_device_goes_on(kind_of_device, install, capsys):  # noqa: F811
    """The NVIDIA shim runs over the tests' model of the kernel driver."""
    install()
    image = wp.Plan(built("sm_86")[0]["checks"].launch(X, grid=1, block=64)).realize("sm_86")
    with wp.open_device(kind_of_device) as device:
        for value, lines in ((-1, range(33, 35)), (1 << 28, [1])):
            with pytest.raises(wp.DeviceFault) as caught:
                wp.run(image, {"x": np.full(64, value)}, device)
            assert ("Assertion" in str(caught.value)) == (value < 0)
            assert len(capsys.readouterr().out.splitlines()) in lines


@pytest.mark.parametrize("build", BUILDS)
def test_a_class_with_a_virtual_destructor_runs_and_only_null_can_be_freed(build):
    x = wp.Buffer("x", np.int32, 4)
    assert run(build, "shapes", x, None, block=4)["x"].tolist() == [0, 4, 0, 4]
    with pytest.raises(wp.DeviceFault, match="there is no device heap"):
        run(build, "shapes", x, x)


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_121"])
def test_the_compilers_own_callees_change_what_the_routines_change(target):
    """So a caller keeps nothing in R0, R3, R8 to R15 or a predicate. R4 to R7 hold the arguments."""
    flags = "".join(f"bool p{n} = x[{n} + threadIdx.x] > n;" for n in range(24))
    stores = "".join(f"if (p{n}) x[i + {n}] = {n + 3};" for n in range(24))
    loop = f"\n#pragma unroll 1\nfor (int i = 0; i < n; i++) {{ {stores} }}"
    source = f"__device__ void callee(volatile int* x, int n) {{ {flags} {loop} }}"
    text, _ = run_tool("nvdisasm", "-c", "in.cubin", in_cubin=nvcc(source, target, "-rdc=true"))
    written = set(re.findall(r"\*/\s+(?:@\S+ )?[A-Z][\w.]+ ([RP]\d+),", text))
    saved = set(re.findall(r"STL\S* \[.*\], (R\d+)", text))
    assert {"R0", "R3", *(f"R{n}" for n in range(8, 16)), *(f"P{n}" for n in range(7))} <= written - saved
    assert not re.search(r"P2R", text.partition("ISETP")[0])


@pytest.mark.long
@pytest.mark.parametrize("form", ["cubin", "ptx"])
def test_tritons_print_and_assert(form, target, capsys):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    language = triton.language

    @triton.jit
    def noisy(x):
        values = language.load(x + language.arange(0, 32))
        language.device_print("value", values)
        language.device_assert(values != 30, "thirty is too many")

    source, gpu = triton.compiler.ASTSource(noisy, {"x": "*i32"}), GPUTarget("cuda", int(target[3:]), 32)
    compiled = triton.compile(source, target=gpu, options={"num_warps": 1, "debug": True})
    kernel = (wp.load if form == "cubin" else wp.compile)(compiled.asm[form])["noisy"]
    image = wp.Plan(kernel.launch(X, None, None, grid=1, block=32)).realize(target)
    with pytest.raises(wp.DeviceFault, match=r"thread: \[10,0,0\] Assertion `thirty is too many` failed"):
        wp.run(image, {"x": 3 * np.arange(64)})
    printed = capsys.readouterr().out.splitlines()[:-1]
    assert sorted(printed) == sorted(f"pid (0, 0, 0) idx ({i:2}) value: {3 * i}" for i in range(32))


@pytest.mark.long
def test_a_bulk_copy_that_names_the_drivers_routine_runs_until_it_needs_it():
    source = r"""
    extern "C" __global__ void __cluster_dims__(2) fetch(const int* from, int* to, int step) {
        __shared__ alignas(16) int tile[4];
        __shared__ alignas(8) unsigned long long barrier;
        unsigned landed = __cvta_generic_to_shared(&barrier), own = __cvta_generic_to_shared(tile), place;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(place) : "r"(own), "r"(blockIdx.x ^ step));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;"
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 16;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], 16, [%0];"
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra again; }"
            :: "r"(landed), "r"(place), "l"(from) : "memory");
        to[blockIdx.x] = tile[3];
    }"""
    fetch, to = wp.load(nvcc(source, "sm_121a"))["fetch"], wp.Buffer("to", np.int32, 2)

    def results(step):
        plan = wp.Plan(fetch.launch(X, to, np.int32(step), grid=2, block=1))
        return wp.run(plan.realize("sm_121"), {"x": np.arange(64)})

    assert results(0)["to"].tolist() == [3, 3]
    with pytest.raises(
        wp.DeviceFault, match="another block's shared memory needs a routine of the CUDA driver"
    ):
        results(1)
