"""The shim's layouts and numbers against gcc's measurements of NVIDIA's headers, and against tinygrad's."""

import ctypes
import platform
import subprocess
import sys

import pytest

from tests.driver.model.facts import RELEASES, sizes_of
from tests.layouts.digests import DRIVER_ENUMS, TINYGRAD_BRANCHES, extents, structs, tinygrad
from tests.support.reference import reference_rows
from wholeprog.driver import abi, channel, copier, faults, memory, uvm
from wholeprog.driver.fence import FENCE_CODE, native_fence
from wholeprog.driver.rm import HOST_PAGES, choose_layouts

# tinygrad has these, and the measured table has not.
NOT_IN_TABLE = {
    "NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS",
    "NV2080_CTRL_FB_GET_INFO_V2_PARAMS",
    "NV2080_CTRL_GR_GET_TPC_MASK_PARAMS",
    "NV2080_CTRL_PERF_BOOST_PARAMS",
    "NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_PARAMS",
    "NV83DE_CTRL_DEBUG_SET_EXCEPTION_MASK_PARAMS",
    "NV2080_CTRL_CE_GET_CAPS_V2_PARAMS",
    "NV906F_CTRL_GET_MMU_FAULT_INFO_PARAMS",
}


def test_layouts_equal_the_measured_table():
    table = {}
    for row in reference_rows("driver-abi.tsv"):
        fields = table.setdefault(row["driver"], {}).setdefault(row["struct"], {})
        fields[row["field"]] = (int(row["offset"]), int(row["size"]))
    assert len(table) == 8
    for release, measured in table.items():
        ours = structs(release)
        assert ours.keys() - measured.keys() <= NOT_IN_TABLE | {"NvNotification"}
        for name in ours.keys() & measured.keys():
            assert extents(ours[name]) == measured[name], (release, name)


@pytest.mark.parametrize("branch", TINYGRAD_BRANCHES)
def test_layouts_equal_tinygrads(branch):
    ours = structs(f"{branch}.99")
    del ours["NvNotification"], ours[abi.CHANNEL_FAULT.name]  # tinygrad reads neither
    for name, struct in ours.items():
        theirs = getattr(tinygrad(branch), name)
        expected = {field: (offset, ctypes.sizeof(kind)) for field, kind, offset in theirs._real_fields_}
        assert extents(struct) == expected | {"(total)": (0, theirs.SIZE)}, name


@pytest.mark.parametrize("release", RELEASES)
def test_sizes_equal_the_models(release):
    ours, sizes = choose_layouts(release, None), sizes_of(release)
    for name in ("name", "memory_info", "address_space", "memory", "schedule", "uvm_map", "uvm_free"):
        assert getattr(ours, name).size == getattr(sizes, name), name
    assert ours.channel.size >= sizes.channel  # the driver reads only as much as it knows of


def test_every_known_branch_is_modelled():
    assert {int(release[:3]) for release in RELEASES} == set(abi.BRANCHES)


def test_numbers_equal_the_table_or_tinygrads():
    table = {row["name"]: row["value"] for row in reference_rows("driver-constants.tsv")}
    table["NV906F_CTRL_CMD_GET_MMU_FAULT_INFO"] = "0x906f0106"  # in neither; from ctrl906f.h
    for member in (member for enum in DRIVER_ENUMS for member in enum):
        expected = int(table[member.name], 0) if member.name in table else getattr(tinygrad(610), member.name)
        assert member == expected, member.name
    assert int(table["USERD_GPPut_offset"], 0) == channel.USERD_PUT
    assert int(table["NVC361_NOTIFY_CHANNEL_PENDING"], 0) == channel.USERMODE_DOORBELL
    xids = {int(value, 0) for name, value in table.items() if name.startswith("ROBUST_CHANNEL")}
    assert xids <= faults.XIDS.keys()


def packed(prefix, **choices):
    """A word of named field values, from tinygrad's tables."""
    names = vars(tinygrad(610))
    return sum(
        names[f"{prefix}_{field}_{value}"] << min(names[f"{prefix}_{field}"])
        for field, value in choices.items()
    )


def test_memory_attributes_equal_tinygrads():
    system = {"LOCATION": "PCI", "PHYSICALITY": "NONCONTIGUOUS", "PAGE_SIZE": "4KB"}
    assert memory.SYSTEM_CONTROL.attr == packed("NVOS32_ATTR", **system) == 0x0A80_0000
    assert memory.SYSTEM.attr == packed("NVOS32_ATTR", COHERENCY="CACHED", **system)
    assert memory.SYSTEM.attr2 == packed("NVOS32_ATTR2", GPU_CACHEABLE="NO", ZBC="PREFER_NO_ZBC")
    assert memory.VIDEO_CONTROL.attr == packed("NVOS32_ATTR", PHYSICALITY="CONTIGUOUS")
    assert memory.VIDEO_HUGE.attr == packed(
        "NVOS32_ATTR", PHYSICALITY="ALLOW_NONCONTIGUOUS", PAGE_SIZE="HUGE"
    )
    video = {"GPU_CACHEABLE": "YES", "ZBC": "PREFER_NO_ZBC"}
    assert memory.VIDEO.attr2 == packed("NVOS32_ATTR2", **video)
    assert memory.VIDEO_HUGE.attr2 == packed("NVOS32_ATTR2", PAGE_SIZE_HUGE="2MB", **video)
    cached = {"LOCATION": "PCI", "PHYSICALITY": "ALLOW_NONCONTIGUOUS"}
    for kind, pages in ((memory.SYSTEM_HUGE, "HUGE"), (memory.SYSTEM_64K, "BIG"), (memory.SYSTEM_4K, "4KB")):
        assert kind.attr == packed("NVOS32_ATTR", PAGE_SIZE=pages, **cached)
    own = {"PHYSICALITY": "NONCONTIGUOUS", "COHERENCY": "CACHED", "MAPPING": "NO_MAP"}
    assert packed("NVOS02_FLAGS", **own) == HOST_PAGES
    flags = "IGNORE_BANK_PLACEMENT ALIGNMENT_FORCE MEMORY_HANDLE_PROVIDED MAP_NOT_REQUIRED PERSISTENT_VIDMEM"
    names = vars(tinygrad(610))
    assert memory.VIDEO.flags == sum(names[f"NVOS32_ALLOC_FLAGS_{flag}"] for flag in flags.split())
    assert names["NV_VASPACE_ALLOCATION_FLAGS_IS_EXTERNALLY_OWNED"] == uvm.EXTERNALLY_OWNED
    assert names["NV_VASPACE_ALLOCATION_FLAGS_ENABLE_PAGE_FAULTING"] == uvm.PAGE_FAULTING


def test_copy_methods_equal_tinygrads():
    methods = "SET_SEMAPHORE_A LAUNCH_DMA OFFSET_IN_UPPER OFFSET_OUT_UPPER LINE_LENGTH_IN SET_REMAP_CONST_B"
    for name in methods.split():
        assert getattr(copier, name) == getattr(tinygrad(610), f"NVC6B5_{name}"), name
    launch = "NVC6B5_LAUNCH_DMA"
    linear = {"SRC_MEMORY_LAYOUT": "PITCH", "DST_MEMORY_LAYOUT": "PITCH"}
    assert packed(launch, DATA_TRANSFER_TYPE="NON_PIPELINED", **linear) == copier.TRANSFER
    assert packed(launch, REMAP_ENABLE="TRUE") == copier.REMAP
    assert packed(launch, FLUSH_ENABLE="TRUE", SEMAPHORE_TYPE="RELEASE_FOUR_WORD_SEMAPHORE") == copier.RELEASE
    fill = {"DST_X": "CONST_B", "COMPONENT_SIZE": "FOUR", "NUM_DST_COMPONENTS": "ONE"}
    assert packed("NVC6B5_SET_REMAP_COMPONENTS", **fill) == copier.FILL_WORDS_WITH_CONST_B


def test_a_misspelt_field_is_an_error_and_another_releases_is_not():
    layout = abi.branch_layouts(590).uvm_free
    assert layout.build(base=1, length=2) == (1).to_bytes(16, "little")
    with pytest.raises(TypeError, match="no field lenght"):
        layout.build(lenght=2)


@pytest.mark.parametrize(("machine", "text"), [("x86_64", "mfence"), ("aarch64", "dsb sy")])
def test_the_fences_are_what_llvm_assembles(machine, text):
    # In a process of its own, since it registers every LLVM target.
    script = f"""
import llvmlite.binding as llvm, sys
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters(); llvm.initialize_native_asmparser()
body = {{"x86_64": "call void @llvm.x86.sse2.mfence()", "aarch64": "call void @llvm.aarch64.dsb(i32 15)"}}
module = llvm.parse_assembly('''declare void @llvm.x86.sse2.mfence()
declare void @llvm.aarch64.dsb(i32)
define void @fence() nounwind {{ %s
ret void }}''' % body["{machine}"])
machine = llvm.Target.from_triple("{machine}-unknown-linux-gnu").create_target_machine()
assert "{text}" in " ".join(machine.emit_assembly(module).split())
sys.stdout.buffer.write(machine.emit_object(module))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert FENCE_CODE[machine] in done.stdout


def test_the_fence_runs_here():
    assert native_fence()() is None


def test_another_processor_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "ppc64le")
    with pytest.raises(faults.DeviceError, match="x86_64, aarch64, and this is ppc64le"):
        native_fence.__wrapped__()
