"""The cubin reader against ptxas -v and nvdisasm."""

import re
import struct
import sys
from bisect import bisect_right
from pathlib import Path

import pytest

from tests.support.modules import FEATURES, KERNELS, described, features, run_tool
from tests.support.toolkit import MAIN_TARGETS, nvcc
from wholeprog import PlanError
from wholeprog.encoding.targets import TARGETS
from wholeprog.regions.cubin import read_cubin
from wholeprog.regions.cubin.stack import DEFAULT_STACK_BYTES

each_target = pytest.mark.parametrize("target", MAIN_TARGETS)


def kernels_of(data, *arguments, **options):
    return {kernel.name: kernel for kernel in read_cubin(data, *arguments, **options).kernels}


def fixture(name):
    return (KERNELS / f"{name}.cubin").read_bytes()


def reported(pattern, text):
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_121"])
@pytest.mark.parametrize("source", [FEATURES, KERNELS / "basics.cu"], ids=lambda path: path.stem)
def test_resources_are_those_that_ptxas_reports(source, target):
    ptx = nvcc(source.read_text(), "sm_86", output="-ptx")
    log, data = run_tool("ptxas", "-v", f"-arch={target}", "in.ptx", "-o", "out", in_ptx=ptx)
    reports = dict(re.findall(r"(?s)Compiling entry function '(\w+)'.*?(Used [^\n]*)", log))
    cubin = read_cubin(data)
    assert cubin.target.name == cubin.architecture == target
    assert {kernel.symbol for kernel in cubin.kernels + cubin.refused} == set(reports)
    for kernel in cubin.kernels:
        report = reports[kernel.symbol]
        assert kernel.registers == reported(r"(\d+) registers", report)
        assert kernel.barriers == max(1, reported(r"(\d+) barriers", report))
        assert kernel.static_shared == reported(r"(\d+) bytes smem", report)
        if kernel.name != "recursive":
            assert kernel.stack == reported(r"(\d+) bytes cumulative stack", report)
        if "cmem[0]" in report:
            assert kernel.bank_extent == reported(r"(\d+) bytes cmem\[0\]", report)
            own_bank = sum(section.size for section in kernel.sections if section.bank == 2)
            assert own_bank == reported(r"(\d+) bytes cmem\[2\]", report)


@each_target
def test_code_is_what_nvdisasm_shows(target):
    data = fixture(f"basics.{target}")
    listing, _ = run_tool("nvdisasm", "-c", "-hex", "in.cubin", in_cubin=data)
    shown = dict(re.findall(r"(?s)\n\.text\.(\w+):(.*?)(?=//---|\Z)", listing))
    for kernel in read_cubin(data).kernels:
        words = [int(word, 16) for word in re.findall(r"/\* (0x[0-9a-f]{16}) \*/", shown.pop(kernel.symbol))]
        assert kernel.code == struct.pack(f"<{len(words)}Q", *words)
    assert not shown


@each_target
def test_parameters(target):
    kernels = kernels_of(features(target))
    base = TARGETS[target].bank0.parameters
    assert [(p.offset - base, p.size) for p in kernels["resources"].parameters] == [(0, 4), (8, 8)]
    assert described(kernels["resources"]) == [("int32", False), ("int32", True)]
    assert kernels["empty"].parameters == ()
    out, value = kernels["largest"].parameters
    assert (out.offset, value.offset - out.offset, value.size) == (
        {"sm_86": 0x1A80}.get(target, base),
        8,
        32_756,
    )


def test_an_unmangled_symbol_tells_no_types():
    assert described(kernels_of(fixture("basics.sm_86"))["fill"]) == [(None, None)] * 3
    assert described(kernels_of(fixture("basics.sm_121"))["fill"]) == [
        (None, None),
        (None, None),
        (None, True),
    ]


def test_block_limits():
    assert kernels_of(features("sm_86"))["resources"].max_threads == 96
    assert kernels_of(features("sm_86"))["empty"].max_threads is None
    source = (
        "__global__ void __block_size__((32, 2, 1)) exact() {} __global__ void __cluster_dims__(2) pair() {}"
    )
    cubin = read_cubin(nvcc(source, "sm_121"))
    shapes = {kernel.name: (kernel.required_block, kernel.cluster) for kernel in cubin.kernels}
    assert shapes["exact"][0] == (32, 2, 1) and shapes["pair"] == (None, (2, 1, 1))


@each_target
def test_recursion_gets_the_chosen_stack(target):
    data = features(target)
    kernels = kernels_of(data)
    assert DEFAULT_STACK_BYTES < kernels["recursive"].stack < DEFAULT_STACK_BYTES + 100
    assert (kernels["resources"].stack, kernels["empty"].stack) == (80, 0)
    chosen = kernels_of(data, stack=20_000)
    assert chosen["recursive"].stack - 20_000 == kernels["recursive"].stack - DEFAULT_STACK_BYTES
    assert chosen["resources"].stack == 20_080


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_121"])
def test_a_growing_stack_is_seen_where_the_cubin_does_not_mark_it(target):
    source = """
    __device__ __noinline__ int walk(int n, int* p) { return n ? walk(n - 1, p) * walk(n / 2, p) : *p; }
    __global__ void recursive(int* x) { x[0] = walk(x[1], x); }
    __global__ void dynamic(int* x) { volatile char* p = (char*)alloca(x[1]); p[x[2]] = 1; x[3] = p[x[4]]; }
    """
    as_from_cuda_13_0, count = re.subn(
        rb"(?s)(\x04\x12\x08\x00....)\xff{4}", rb"\1" + bytes(4), nvcc(source, target)
    )
    assert count >= 2
    assert [kernel.stack >= DEFAULT_STACK_BYTES for kernel in read_cubin(as_from_cuda_13_0).kernels] == [
        True,
        True,
    ]


@each_target
@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimized", "debug"])
def test_variables_and_relocations(target, options):
    kernels = kernels_of(features(target, *options))
    sections = {section.name: section for section in kernels["variables"].sections if section.bank != 2}
    assert all(section in kernels["empty"].sections for section in sections.values())
    places = {symbol.name: (section, symbol) for section in sections.values() for symbol in section.symbols}
    assert set(places) == {
        "tables::weights",
        "tables::offsets",
        "total",
        "last_offset",
        "total_address",
        "functions",
    }

    def contents(name):
        section, symbol = places[name]
        return section.contents[symbol.offset : symbol.offset + symbol.size]

    def pointee(name):
        section, symbol = places[name]
        (relocation,) = (each for each in section.relocations if each.offset == symbol.offset)
        return relocation.target, relocation.addend

    assert (contents("tables::weights"), places["tables::weights"][0].bank) == (
        struct.pack("<4f", 1, 2, 3, 4),
        3,
    )
    assert contents("tables::offsets") == struct.pack("<3i", 10, 20, 30)
    assert (contents("total"), places["total"][1].size) == (b"", 4)
    assert pointee("last_offset") == (".nv.global.init", places["tables::offsets"][1].offset + 8)
    assert pointee("total_address") == (".nv.global", places["total"][1].offset)
    addressed = {(each.target, each.addend) for each in sections[".nv.constant4"].relocations}
    assert (".nv.global.init", places["tables::offsets"][1].offset) in addressed


@each_target
@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimized", "debug"])
def test_only_the_kernels_that_need_an_undefined_symbol_are_refused(target, options):
    reasons = {kernel.name: kernel.reason for kernel in read_cubin(features(target, *options)).refused}
    assert set(reasons) == {"allocates"}
    assert "malloc" in reasons["allocates"]


@pytest.mark.parametrize("name", ["basics", "harmonics"])
def test_cuda_12_cubins_read_like_cuda_13s(name):
    old, new = fixture(f"{name}.cuda12.sm_86"), fixture(f"{name}.sm_86")
    assert (old[8], new[8]) == (7, 8), "the ELF ABI versions"

    def facts(data):
        return [
            (k.name, k.target, k.barriers, k.static_shared, k.parameters) for k in read_cubin(data).kernels
        ]

    assert facts(old) == facts(new)


def test_cuda_12_keeps_barriers_in_section_flags():
    # .text.KERNEL has the flags ALLOC | EXEC, and the count from bit 20.
    one, four = struct.pack("<IQ", 1, 0x10_0006), struct.pack("<IQ", 1, 0x40_0006)
    assert kernels_of(fixture("basics.cuda12.sm_86").replace(one, four))["sgemm"].barriers == 4


@pytest.mark.parametrize(
    ("built", "runs_on"),
    [
        ("sm_80", {"sm_86", "sm_89"}),
        ("sm_90a", {"sm_90"}),
        ("sm_120", {"sm_120", "sm_121"}),
        ("sm_120f", {"sm_120", "sm_121"}),
        ("sm_120a", {"sm_120"}),
        ("sm_121a", {"sm_121"}),
        ("sm_100", set()),
    ],
)
def test_where_a_cubin_runs(built, runs_on):
    ptx = b".version 8.8\n.target sm_80\n.address_size 64\n.entry k() { ret; }\n"
    _, data = run_tool("ptxas", f"-arch={built}", "in.ptx", "-o", "out", in_ptx=ptx)
    for target in TARGETS.values():
        if target.name in runs_on:
            assert read_cubin(data, target).kernels[0].target is target
        else:
            with pytest.raises(PlanError, match=f"{built.rstrip('f')}, which {target} does not run"):
                read_cubin(data, target)


@each_target
@pytest.mark.parametrize(
    "source",
    [FEATURES, pytest.param(KERNELS / "basics.cu", marks=pytest.mark.long)],
    ids=lambda path: path.stem,
)
def test_lines_are_the_innermost_that_nvdisasm_shows_in_the_users_file(source, target):
    data = nvcc(source.read_text(), target, "-lineinfo")
    listing, _ = run_tool("nvdisasm", "-c", "-gi", "in.cubin", in_cubin=data)
    shown = dict(re.findall(r"(?s)\n\.text\.(\w+):(.*?)(?=//---|\Z)", listing))
    compared = 0
    for kernel in read_cubin(data).kernels:
        offsets = [line.offset for line in kernel.lines]
        for frames, offset in re.findall(
            r"((?:\t//## File.*\n)+)(?:\S.*\n)*\s+/\*(\w+)\*/", shown[kernel.symbol]
        ):
            file, number = re.search(r'"([^"]*kernel\.cu)", line (\d+)', frames).groups()
            line = kernel.lines[bisect_right(offsets, int(offset, 16)) - 1]
            assert (line.file, line.line) == (file, int(number)), f"{kernel.name} at {offset}"
            compared += 1
    assert compared > 30


def test_foreign_files_are_named():
    for data, complaint in [
        (b"", "truncated"),
        (b"PK\x03\x04" + bytes(100), "not a cubin"),
        (Path(sys.executable).resolve().read_bytes(), "not EM_CUDA"),
        (nvcc("__global__ void k() {}", "sm_86", "-rdc=true"), "relocatable device code"),
        (fixture("basics.sm_86")[:-1], "truncated"),
    ]:
        with pytest.raises(PlanError, match=complaint):
            read_cubin(data)
