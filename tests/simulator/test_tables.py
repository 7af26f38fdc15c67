"""The channel and the QMDs: what is wrong faults by name, and what is right has the hardware's meaning."""

import struct
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import wholeprog as wp
from tests.support.rig import WAIT, Rig, send
from tests.support.toolkit import FIXTURES
from wholeprog.encoding import methods, semaphores
from wholeprog.encoding.gpfifo import gpfifo_entry
from wholeprog.encoding.methods import HEADER, HeaderKind, SemaphoreOperation
from wholeprog.qmd.descriptor import ConstantBank, ReleaseSize
from wholeprog.simulator import SoftwareDevice
from wholeprog.simulator.commands import channel

UNMAPPED = 0xE0_0000_0000

KERNELS = """
__global__ void put(int* out, int value) { out[threadIdx.x] = value; }
__global__ void twice(int* out, const int* in) { out[threadIdx.x] = 2 * in[threadIdx.x]; }
__global__ void await(volatile int* flag, int* out) { while (!*flag) {} *out = 7; }
__global__ void stacks(int* out, int n) { int table[99] = {}; table[n] = n; *out = table[out[1]]; }
"""


@cache
def kernels():
    return wp.compile(KERNELS)


@cache
def basics():
    return wp.load(FIXTURES / "kernels" / "basics.cu")


@pytest.fixture(params=["sm_86", "sm_90", "sm_121"])
def rig(request):
    return Rig(request.param)


def zeros(rig, count=32):
    return rig.array(np.zeros(count, np.int32))


def product(rig):
    a, c = rig.array(np.ones((16, 16), np.float32)), rig.array(np.zeros((16, 16), np.float32))
    return rig.descriptor(basics()["sgemm"], 16, 16, 16, a, a, c, block=(16, 16)), c


def putting(rig, out, value):
    return rig.descriptor(kernels()["put"], out, value)


def doubling(rig, out, source):
    return rig.descriptor(kernels()["twice"], out, source)


CORRUPTIONS = [
    ("register-count", lambda good: {"registers": good.registers - 1}),
    ("register-count", lambda good: {"registers": 255, "block_x": 64}),
    ("barrier-count", lambda good: {"barriers": 0}),
    ("barrier-count", lambda good: {"barriers": 17}),
    ("shared-out-of-bounds", lambda good: {"shared_bytes": good.shared_bytes - 128}),
    ("shared-size", lambda good: {"shared_bytes": 64 * 1024}),
    ("shared-size", lambda good: {"MIN_SM_CONFIG_SHARED_MEM_SIZE": 0}),
    ("local-size", lambda good: {"local_bytes": 8192}),
    ("bank-size", lambda good: {"bank0_size": good.banks[0].size - 16}),
    ("bank-size", lambda good: {"bank0_valid": 0}),
    ("bank-address", lambda good: {"bank0_address": UNMAPPED}),
    ("program-address", lambda good: {"program_address": UNMAPPED}),
    ("program-address", lambda good: {"program_address": good.program_address + 16}),
    ("program-address", lambda good: {"program_address": good.program_address + 256}),
    ("bad-qmd", lambda good: {"QMD_MAJOR_VERSION": 2}),
    ("bad-qmd", lambda good: {"SASS_VERSION": 0x75}),
    ("bad-qmd", lambda good: {"block_y": 0}),
    ("bad-qmd", lambda good: {"block_z": 5}),
    ("bad-qmd", lambda good: {"dependent0_enable": 1, "dependent0_action": 4}),
]


@pytest.mark.parametrize(("kind", "corrupt"), CORRUPTIONS)
def test_a_corrupt_qmd_faults_by_name(rig, kind, corrupt):
    good, result = product(rig)
    qmd = rig.qmd(good, **corrupt(good))
    fault = rig.submit(send(qmd))
    assert (fault.kind, fault.qmd) == (kind, qmd)
    assert rig.submit(send(rig.qmd(good))) is None
    assert (result == 16).all()


def test_a_stack_needs_the_qmds_local_size(rig):
    assert rig.launch(kernels()["stacks"], zeros(rig), 3) is None
    assert (
        rig.launch(kernels()["stacks"], zeros(rig), 3, change={"local_bytes": 0}).kind
        == "local-out-of-bounds"
    )


def header(kind, method, count):
    fields = {
        "METHOD_COUNT": count,
        "METHOD_SUBCHANNEL": method.subchannel,
        "METHOD_ADDRESS": method.offset >> 2,
    }
    return struct.pack("<I", HEADER.pack(SEC_OP=kind, **fields))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("unmapped-qmd", send(UNMAPPED)),
        ("bad-method", struct.pack("<II", 0x2001_2FFF, 0)),
        ("bad-method", methods.SEND_SIGNALING_PCAS2_B.send(3)),
        ("bad-method", methods.SET_CWD_REF_COUNTER.send(1 << 31)),
        ("bad-class", methods.SET_OBJECT.send(0xC5C0)),
        ("bad-class", methods.SET_SPA_VERSION.send(0x0705)),
        ("bad-class", struct.pack("<II", methods.WAIT_FOR_IDLE.header() ^ 3 << 13, 0)),
        ("bad-pushbuffer", struct.pack("<I", 0xC000_0000)),
        ("bad-pushbuffer", struct.pack("<I", methods.WAIT_FOR_IDLE.header())),
        ("bad-semaphore", semaphores.release(UNMAPPED, 1)),
        ("bad-semaphore", semaphores.release(0x10_0000_0000 + 8, 1)),
    ],
)
def test_a_corrupt_pushbuffer_faults_by_name(kind, words):
    rig = Rig("sm_86")
    assert rig.submit(words).kind == kind
    assert rig.submit(WAIT) is None


def test_a_segment_must_be_mapped_and_a_channel_set_up():
    rig = Rig("sm_86")
    rig.push(gpfifo_entry(UNMAPPED, 8))
    assert rig.finish().kind == "bad-pushbuffer"
    launch = send(rig.qmd(putting(rig, zeros(rig), 1)))
    for kind, words in (("bad-class", launch), ("bad-method", rig.setup[:8] + launch)):
        rig.push(rig.segment(words))
        assert rig.finish().kind == kind


def test_every_kind_of_header(rig):
    out, flag = zeros(rig), zeros(rig, 4)
    qmd = rig.qmd(putting(rig, out, 5))
    words = (
        bytes(4)
        + header(HeaderKind.NON_INC_METHOD, methods.SEND_PCAS_A, 2)
        + struct.pack("<II", 0, qmd >> 8)
        + header(HeaderKind.IMMD_DATA_METHOD, methods.SEND_SIGNALING_PCAS2_B, 3)
        + methods.SET_REPORT_SEMAPHORE_A.send(flag.address >> 32)
        + header(HeaderKind.ONE_INC, methods.SET_REPORT_SEMAPHORE_B, 3)
        + struct.pack("<III", flag.address & 0xFFFF_FFFF, 8, 9)
        + methods.SET_REPORT_SEMAPHORE_D.send_fields(STRUCTURE_SIZE=1)
        + struct.pack("<II", HEADER.pack(SEC_OP=HeaderKind.END_PB_SEGMENT), 0xFFFF_FFFF)
    )
    assert rig.submit(words) is None
    assert (out == 5).all()
    assert flag.tolist() == [9, 0, 0, 0]


def acquire(address, payload, operation=SemaphoreOperation.ACQ_CIRC_GEQ):
    return methods.SEM_ADDR_LO.send(address & 0xFFFF_FFFF, address >> 32, payload, 0, operation)


@pytest.mark.parametrize(
    ("operation", "payload", "blocking", "passing"),
    [
        (SemaphoreOperation.ACQUIRE, 5, 6, 5),
        (SemaphoreOperation.ACQ_STRICT_GEQ, 5, 4, -1),
        (SemaphoreOperation.ACQ_CIRC_GEQ, 5, -1, 6),
        (SemaphoreOperation.ACQ_AND, 4, 3, 6),
        (SemaphoreOperation.ACQ_NOR, 0xFFFF_FFFE, 1, 0),
    ],
)
def test_an_acquire_waits_for_the_host(operation, payload, blocking, passing):
    rig = Rig("sm_86")
    out, gate = zeros(rig), rig.array(np.array([blocking], np.int32))
    rig.push(
        rig.segment(
            rig.setup + acquire(gate.address, payload, operation) + send(rig.qmd(putting(rig, out, 1)))
        )
    )
    assert [rig.device.poll() for _ in range(3)] == [None] * 3
    assert not out.any()
    gate[0] = passing
    assert rig.finish() is None
    assert out.all()


def test_an_acquire_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(channel, "ACQUIRE_PATIENCE", 0.01)
    rig = Rig("sm_86")
    assert rig.submit(acquire(zeros(rig).address, 1)).kind == "deadlock"


ORDERINGS = {
    "wait for idle": (WAIT, True),
    "host wait": (methods.WFI.send(0), True),
    "invalidation": (methods.INVALIDATE_SHADER_CACHES.send(0x1014), True),
    "invalidation with no wait": (methods.INVALIDATE_SHADER_CACHES_NO_WFI.send(0x1010), False),
    "nothing": (b"", False),
}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("between", ORDERINGS)
def test_only_a_wait_orders_launches(between, check):
    rig, (words, orders) = Rig("sm_121", check=check), ORDERINGS[between]
    first, second = zeros(rig), zeros(rig)
    qmds = rig.qmd(putting(rig, first, 3)), rig.qmd(doubling(rig, second, first))
    fault = rig.submit(send(qmds[0]) + words + send(qmds[1]))
    assert (second == 6).all() == orders
    if check and not orders:
        assert (fault.kind, {fault.qmd, fault.other.qmd}) == ("launch-race", set(qmds))
    else:
        assert fault is None


def test_a_new_ring_entry_orders_nothing():
    rig = Rig("sm_86", check=True)
    first, second = zeros(rig), zeros(rig)
    rig.push(rig.segment(rig.setup + send(rig.qmd(putting(rig, first, 3)))))
    while not first.any():
        assert rig.device.poll() is None
    assert rig.submit(send(rig.qmd(doubling(rig, second, first)))).kind == "launch-race"


@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
def test_an_image_whose_waits_are_replaced_races(target):
    first, second = wp.Buffer("first", np.int32, 32), wp.Buffer("second", np.int32, 32)
    launches = kernels()["put"].launch(first, 3, grid=1, block=32) + kernels()["twice"].launch(
        second, first, grid=1, block=32
    )
    image = wp.Plan(launches).realize(target)
    assert (wp.run(image, check=True)["second"] == 6).all()
    wait, no_wait = (
        methods.INVALIDATE_SHADER_CACHES.send(0x1014),
        methods.INVALIDATE_SHADER_CACHES_NO_WFI.send(0x1010),
    )
    with pytest.raises(wp.DeviceFault) as caught:
        wp.run(image.with_tables(pushbuffer=bytes(image.pushbuffer).replace(wait, no_wait)), check=True)
    assert (caught.value.kind, caught.value.buffer) == ("launch-race", "first")


def test_launches_that_overlap_can_wait_for_each_other(rig):
    flag, out = zeros(rig), zeros(rig)
    waiter = rig.qmd(rig.descriptor(kernels()["await"], flag, out))
    assert rig.submit(send(rig.qmd(putting(rig, flag, 1))) + send(waiter)) is None
    assert out[0] == 7


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_121"])
def test_a_chain_runs_in_order_and_releases(target):
    rig = Rig(target, check=True)
    stages, done = [zeros(rig) for _ in range(4)], rig.array(np.zeros(2, np.uint64))
    release = {
        "enable": 1,
        "address": done.address,
        "payload": 1 << 40,
        "wide": 1,
        "size": ReleaseSize.SEMAPHORE_FOUR_WORDS,
    }
    qmd = rig.qmd(
        doubling(rig, stages[2], stages[1]), **{f"release1_{name}": value for name, value in release.items()}
    )
    qmd = rig.qmd(replace(doubling(rig, stages[1], stages[0]), successor=qmd))
    qmd = rig.qmd(replace(putting(rig, stages[0], 1), successor=qmd))
    wide = methods.SEM_EXECUTE.layout.pack(PAYLOAD_SIZE=1)
    waiting = methods.SEM_ADDR_LO.send(done.address & 0xFFFF_FFFF, done.address >> 32, 0, 1 << 8, wide)
    assert rig.submit(send(qmd) + waiting + send(rig.qmd(doubling(rig, stages[3], stages[2])))) is None
    assert [stage[0] for stage in stages] == [1, 2, 4, 8]
    assert done[0] == 1 << 40
    assert 0 < done[1] < rig.semaphore[1]


def test_a_chain_may_not_be_a_loop(rig):
    put = putting(rig, zeros(rig), 1)
    second = rig.qmd(put) + 2 * 2 * 65536
    first = rig.qmd(replace(put, successor=second))
    assert rig.qmd(replace(put, successor=first)) == second
    assert rig.submit(send(rig.qmd(replace(put, successor=first)))).kind == "bad-qmd"


def assembled(rig, text):
    """The descriptor of a kernel with no parameters, and its code in device memory."""
    code = rig.array(wp.assemble(text, rig.target).ljust(4096, b"\0"))
    return replace(putting(rig, zeros(rig), 0), program_address=code.address), code


STALL = "[B------:R-:W-:Y:S05]"


def test_an_unknown_word_faults_only_when_executed(rig):
    for guard, kind in (("", None), ("@!PT", "illegal-instruction")):
        descriptor, code = assembled(
            rig, f"{STALL} ISETP.EQ.AND P0, PT, RZ, RZ, PT\n{STALL} {guard or '@P0'} EXIT"
        )
        fault = rig.submit(send(rig.qmd(descriptor)))
        assert (fault and fault.kind) == kind
    assert (fault.pc, fault.block, fault.thread) == (code.address + 32, (0, 0, 0), (0, 0, 0))


@pytest.mark.parametrize("offset", [8, 0x10_0000, 0x7000_0000])
def test_a_jump_must_land_on_an_instruction(rig, offset):
    descriptor, _ = assembled(
        rig, f"{STALL} MOV R2, {offset:#x}\n{STALL} MOV R3, RZ\n{STALL} RET.REL.NODEC R2 0x0"
    )
    fault = rig.submit(send(rig.qmd(descriptor)))
    assert (fault.kind, fault.pc) == ("bad-jump", descriptor.program_address + 32)


def test_a_warp_sync_must_name_its_own_thread(rig):
    descriptor, _ = assembled(rig, f"{STALL} MOV R2, 0xb\n{STALL} WARPSYNC R2\n{STALL} EXIT")
    fault = rig.submit(send(rig.qmd(descriptor)))
    assert (fault.kind, fault.thread) == ("bad-sync", (2, 0, 0))


def test_rewritten_code_runs_only_after_an_invalidation(rig):
    descriptor, code = assembled(rig, f"{STALL} EXIT")
    plain, invalidating = rig.qmd(descriptor), rig.qmd(replace(descriptor, invalidate_instructions=True))
    assert rig.submit(send(plain)) is None
    code[:16] = list(wp.assemble(f"{STALL} BPT.TRAP 0x1", rig.target))
    assert rig.submit(send(plain)).kind == "stale-code"
    assert rig.submit(send(invalidating)).kind == "trap"
    code[:16] = list(wp.assemble(f"{STALL} EXIT", rig.target))
    assert rig.submit(methods.INVALIDATE_SHADER_CACHES_NO_WFI.send(1) + send(plain)) is None


def test_remapped_memory_is_seen_afresh_and_may_be_the_callers(rig):
    descriptor = replace(putting(rig, zeros(rig), 0), program_address=0x1000)
    for text, kind in (("EXIT", None), ("BPT.TRAP 0x1", "trap")):
        backing = bytearray(wp.assemble(f"{STALL} {text}", rig.target).ljust(4096, b"\0"))
        memory = rig.device.map(0x1000, 4096, backing=memoryview(backing))
        fault = rig.submit(send(rig.qmd(descriptor)))
        assert (fault and fault.kind) == kind
        rig.device.unmap(memory)
        del memory
        backing.clear()  # which Python refuses while anything holds a view


def test_a_bank_ends_with_its_mapping(rig):
    put = putting(rig, zeros(rig), 1)
    short = ConstantBank(rig.array(bytes(16)).address, put.banks[0].size)
    assert rig.submit(send(rig.qmd(replace(put, banks={0: short})))).kind == "bank-address"


def test_the_ring_wraps():
    rig = Rig("sm_86", ring_entries=4)
    out = zeros(rig)
    for value in range(7):
        rig.run(kernels()["put"], out, value)
        assert (out == value).all()
    assert rig.device.launches_ended() == 7


@pytest.mark.parametrize(
    ("address", "size"), [(0, 16), (0x1001, 16), (0x2000, 0), (0x4000, 0x1001), (1 << 40, 1)]
)
def test_a_bad_mapping_is_refused(address, size):
    device = SoftwareDevice("sm_86")
    device.map(0x5000, 1)
    with pytest.raises(wp.DeviceError, match="cannot map"):
        device.map(address, size)


@pytest.mark.parametrize(
    "setting",
    [{"cores": 0}, {"watchdog": -1}, {"ring_entries": 12}, {"ring_entries": 4.0}]
    + [{"sm_count": count} for count in (0, 2.5, 10**12)],
)
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(wp.DeviceError, match=next(iter(setting))):
        SoftwareDevice("sm_86", **setting)
