"""Our layouts against NVIDIA's field tables and against words that the CUDA driver wrote on real GPUs."""

import struct
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.layouts.digests import ranges
from tests.support.reference import reference_rows
from wholeprog import PlanError
from wholeprog.encoding import gpfifo, methods, semaphores
from wholeprog.encoding.bank0 import header_bytes, header_layout
from wholeprog.encoding.offsets import byte_offsets
from wholeprog.encoding.targets import SM86, SM90, SM121, TARGETS, local_bytes_per_thread, local_bytes_per_tpc
from wholeprog.qmd.codec import decode_qmd, encode_qmd, qmd_fields
from wholeprog.qmd.descriptor import ConstantBank, Descriptor
from wholeprog.qmd.versions import qmd_version

BY_VERSION = {"V03_00": SM86, "V04_00": SM90, "V05_00": SM121}


def captured_qmd(name):
    word = known = 0
    for row in reference_rows("captures/qmd-words.tsv"):
        if row["capture"] == name:
            word |= int(row["value"], 16) << 8 * int(row["byte_offset"], 16)
            known |= int(row["known_mask"], 16) << 8 * int(row["byte_offset"], 16)
    return word, known


@pytest.mark.parametrize("version", BY_VERSION)
def test_qmd_layouts_equal_the_vendor_table(version):
    expected = {
        row["field"] + (f"_{row['index']}" if row["index"] else ""): (int(row["hi_bit"]), int(row["lo_bit"]))
        for row in reference_rows("qmd-fields.tsv")
        if row["version"] == version
    }
    assert ranges(qmd_version(BY_VERSION[version]).layout) == expected


def test_methods_equal_the_vendor_table():
    vendor = defaultdict(lambda: defaultdict(set))
    offsets = defaultdict(set)
    for row in reference_rows("methods.tsv"):
        if row["byte_offset"]:
            offsets[row["method"]].add(int(row["byte_offset"], 16))
        if row["field"]:
            vendor[row["method"]][row["field"]].add((int(row["hi"]), int(row["lo"])))
    listed = [method for method in methods.METHODS.values() if method.name in offsets]
    assert len(listed) > 30  # the others were checked against the headers when their digests were recorded
    for method in listed:
        assert offsets[method.name] == {method.offset}
        assert ranges(method.layout) == {
            name: max(vendor[method.name][name]) for name in method.layout.fields
        }
    for name, found in ranges(methods.HEADER).items():
        assert vendor["METHOD_HEADER"][name] == {found}
    for name, (high, low) in ranges(gpfifo.ENTRY).items():
        assert vendor[f"GP_ENTRY{low // 32}"][name] == {(high % 32, low % 32)}


@pytest.mark.parametrize(
    ("enum", "field"),
    [
        (methods.HeaderKind, "SEC_OP"),
        (methods.SemaphoreOperation, "OPERATION"),
        (methods.PcasAction, "PCAS_ACTION"),
    ],
)
def test_named_values_equal_the_vendor_table(enum, field):
    row = next(row for row in reference_rows("methods.tsv") if row["field"] == field)
    assert {f"{member.name}={member.value}" for member in enum} <= set(row["named_values"].split(";"))


def test_captured_qmds_set_no_bit_outside_our_fields():
    for row in reference_rows("captures/qmd-words.tsv"):
        layout = qmd_version(BY_VERSION[row["version"]]).layout
        assert int(row["value"], 16) << 8 * int(row["byte_offset"], 16) & ~layout.mask == 0


def test_a_captured_hopper_qmd_decodes_to_what_its_source_says():
    word, _ = captured_qmd("gh200")
    descriptor = decode_qmd(word.to_bytes(384, "little"), SM90)
    assert (descriptor.registers, descriptor.prefetch_bytes) == (22, 0xD00)
    assert (descriptor.grid, descriptor.barriers, descriptor.local_bytes) == ((1, 1, 1), 1, 0x640)
    assert descriptor.program_address == qmd_version(SM90)["prefetch_address"].decode(word) == 0x3277A0000


@pytest.mark.parametrize(("name", "target"), [("rtx3070-empty", SM86), ("h100", SM90), ("gb10", SM121)])
def test_our_constant_fields_equal_the_cuda_drivers(name, target):
    word, known = captured_qmd(name)
    version = qmd_version(target)
    empty = Descriptor(0x1000, (1, 1, 1), (1, 1, 1), registers=16, barriers=1, shared_bytes=0x400)
    ours = qmd_fields(encode_qmd(empty, target), target)
    # CUDA invalidates constants in one of two ways, by generation; we do both.
    both_ways = {"INVALIDATE_SHADER_CONSTANT_CACHE"} if target is SM86 else set()
    names = [*version.constants, "SASS_VERSION", "MAX_SM_CONFIG_SHARED_MEM_SIZE"]
    if target is SM86:
        names += [
            "TARGET_SM_CONFIG_SHARED_MEM_SIZE",
            "SHARED_MEMORY_SIZE",
            "REGISTER_COUNT_V",
            "BARRIER_COUNT",
        ]
    published = [name for name in set(names) - both_ways if version.layout[name].mask & ~known == 0]
    assert len(published) >= 8
    assert {name: ours[name] for name in published} == {
        name: version.layout[name].decode(word) for name in published
    }


def test_the_gb10_header_equals_the_capture():
    captured = bytearray(0x380)
    for row in reference_rows("captures/gb10-bank0.tsv"):
        struct.pack_into("<I", captured, int(row["byte_offset"], 16), int(row["value"], 16))
    layout = header_layout(SM121)
    theirs = layout.parse(captured)
    ours = layout.parse(header_bytes(SM121, block=(64, 1, 1), grid=(1, 1, 1), dynamic_shared=0, grid_id=1))
    of_the_traced_process = {"shared_window", "local_window", "own_address"}
    for name in byte_offsets(layout).keys() - of_the_traced_process:
        assert ours[name] == theirs[name], name
    assert theirs.own_address % 0x1000 == SM121.bank0.own_address_bias


def test_captured_set_up_agrees_with_the_target_rows():
    sent = defaultdict(dict)
    for row in reference_rows("captures/setup-methods.tsv"):
        sent[row["capture"]][int(row["byte_offset"], 16)] = int(row["value"], 16)
    for capture, target, sms in (("rtx3060-init", SM86, 28), ("h100-init", SM90, 114)):
        assert sent[capture][methods.SET_OBJECT.offset] == target.compute_class
        assert sent[capture][methods.SET_SPA_VERSION.offset] == target.spa_version
        counter = methods.SET_CWD_REF_COUNTER
        assert counter.layout.unpack(sent[capture][counter.offset])["VALUE"] == sms * target.warps_per_sm
    backing = sent["h100-local"][methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_B.offset]
    assert local_bytes_per_tpc(SM90, local_bytes_per_thread(1024)) == backing


@pytest.mark.parametrize("target", BY_VERSION.values(), ids=str)
@given(seed=st.randoms())
def test_integer_packing_equals_construct(target, seed):
    layout = qmd_version(target).layout
    values = {name: seed.getrandbits(layout[name].width) for name in seed.sample(list(layout.fields), 12)}
    built = layout.struct.build(values)
    assert int.from_bytes(built, "little") == layout.pack(**values)
    assert {name: value for name, value in qmd_fields(built, target).items() if name in values} == values


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_a_descriptor_survives_its_encoding(target):
    descriptor = Descriptor(
        program_address=0xFF_1234_5600,
        grid=(2**31 - 1, 65535, 3),
        block=(4, 4, 64),
        registers=64,
        barriers=16,
        shared_bytes=102_400,
        local_bytes=0x640,
        prefetch_bytes=0x300,
        banks={0: ConstantBank(0x10_0000_0100, 0x8380), 3: ConstantBank(0x20_0000_0000, 0x10000)},
        invalidate_instructions=True,
        successor=0x80_0000_0200,
    )
    assert decode_qmd(encode_qmd(descriptor, target), target) == descriptor


@pytest.mark.parametrize("target", BY_VERSION.values(), ids=str)
def test_a_short_program_is_still_prefetched(target):
    for size, stored in ((16, 256), (255, 256), (256, 256), (0xD80, 0xD00)):
        descriptor = Descriptor(0x1000, (1, 1, 1), (1, 1, 1), 16, 1, 0x400, prefetch_bytes=size)
        assert decode_qmd(encode_qmd(descriptor, target), target).prefetch_bytes == stored


def test_a_cluster_changes_the_qmds_type():
    descriptor = Descriptor(0x1000, (3, 1, 1), (32, 1, 1), 16, 1, 0x400, 0, 256, cluster=(4, 2, 1))
    for target in (SM90, SM121):
        data = encode_qmd(descriptor, target)
        fields = qmd_fields(data, target)
        assert (fields["QMD_TYPE"], fields["GPC_CGA_WIDTH"], fields["GPC_CGA_HEIGHT"]) == (3, 4, 2)
        assert decode_qmd(data, target) == descriptor
    with pytest.raises(PlanError, match="sm_86 has no thread block clusters"):
        encode_qmd(descriptor, SM86)


def test_a_field_drops_no_bit():
    with pytest.raises(PlanError, match="multiple of 16"):
        qmd_version(SM121)["program_address"].encode(0x1008)
    with pytest.raises(PlanError, match="holds 0 to 0xfffffffffc"):
        gpfifo.gpfifo_entry(1 << 40, 4)
    with pytest.raises(PlanError, match="control entry"):
        gpfifo.gpfifo_entry(0x1000, 0)


def test_known_words():
    assert gpfifo.gpfifo_entry(0x12_3456_7800, 652) == 0x12_3456_7800 + (163 << 42)
    assert struct.unpack("<6I", semaphores.release(0x12_0000_0010, 2)) == (
        0x20050017,
        0x10,
        0x12,
        2,
        0,
        0x02100001,
    )
    assert methods.SEND_PCAS_A.header() == 0x200120AD
    assert methods.SET_OBJECT.header() == 0x20012000


def test_every_header_kind_is_read():
    words = [0, 0x200220A8, 1, 2, 0x60022040, 3, 4, 0x80052044, 0xA00320A8, 6, 7, 8, 0xE0000000, 0x200120AD]
    assert [(write.offset, write.data) for write in methods.writes(words)] == [
        (0x2A0, 1), (0x2A4, 2), (0x100, 3), (0x100, 4), (0x110, 5), (0x2A0, 6), (0x2A4, 7), (0x2A4, 8),
    ]  # fmt: skip
    with pytest.raises(PlanError, match="past the segment's end"):
        list(methods.writes([0x200220A8, 1]))
    with pytest.raises(PlanError, match="no method header"):
        list(methods.writes([0x400120AD, 1]))
