"""What the driver can say about a fault: an Xid from the notifier, and detail from the debugger object."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from wholeprog.device import RawFault
from wholeprog.driver import abi
from wholeprog.driver.constants import RmControl
from wholeprog.driver.gpu import Gpu
from wholeprog.errors import DeviceError

COPY_ENGINE_ERROR = ("copy-engine", "the copy engine rejected a transfer")
MEMORY_ERROR = ("hardware", "the GPU's memory had an uncorrectable error")
FIRMWARE_ERROR = ("hardware", "the GPU's firmware failed or stopped answering")
# From nverror.h, and NVIDIA's Xid catalogue for 109: the kind of fault, and what it means here.
XIDS = {
    13: ("exception", "the compute engine raised an exception, on a bad instruction, access or QMD"),
    31: ("out-of-bounds", "the GPU touched an address that is not mapped"),
    32: ("bad-pushbuffer", "a pushbuffer or ring entry is malformed"),
    **dict.fromkeys((39, 40, 41, 70, 71, 72, 75, 76, 77, 85), COPY_ENGINE_ERROR),  # one for each engine
    43: ("exception", "the channel was stopped after an error in its own work"),
    44: ("hardware", "the compute engine faulted while switching contexts"),
    45: ("removed", "the driver removed the channel, as it does after another error or a reset"),
    48: MEMORY_ERROR,
    69: ("bad-method", "the compute class rejected a method or its data"),
    79: ("hardware", "the GPU has fallen off the bus"),
    94: MEMORY_ERROR,
    95: MEMORY_ERROR,
    109: ("timeout", "the work could not be preempted in time when another process wanted the GPU"),
    119: FIRMWARE_ERROR,
    120: FIRMWARE_ERROR,
}
# The low half of an SM's warp error register, as nouveau names it.
WARP_ERRORS = {
    0x05: ("bad-jump", "a misaligned program counter"),
    0x08: ("illegal-instruction", "a misaligned register"),
    0x09: ("illegal-instruction", "an illegal instruction encoding"),
    0x0B: ("illegal-instruction", "an illegal instruction parameter"),
    0x0D: ("register-count", "a register beyond the kernel's count"),
    0x0E: ("out-of-bounds", "a shared or local address out of range"),
    0x0F: ("misaligned", "a misaligned address"),
    0x10: ("out-of-bounds", "an address in the wrong space"),
    0x12: ("constant-out-of-bounds", "a constant address out of range"),
}
ACCESSES = {0: "a read", 1: "a write", 2: "an atomic", 3: "a prefetch", 4: "an atomic"}


def explain_xid(xid: int) -> RawFault:
    kind, meaning = XIDS.get(xid, ("fault", "the driver stopped the channel"))
    return RawFault(kind, f"Xid {xid}: {meaning} (`sudo dmesg | grep Xid` has more)")


def add_detail(fault: RawFault, gpu: Gpu, debugger: int | None, channel: int) -> RawFault:
    """Add the faulting instruction and address, as far as the GPU still knows them."""
    if debugger is None:
        return fault
    with suppress(DeviceError):  # a GPU in trouble may not answer, and the fault matters more
        touched_unmapped = False
        for first in range(0, gpu.sm_count, abi.SMS_PER_READ):
            count = min(abi.SMS_PER_READ, gpu.sm_count - first)
            reply = gpu.client.control(
                debugger,
                RmControl.NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES,
                abi.SM_ERRORS,
                hTargetChannel=channel,
                numSMsToRead=count,
                startingSM=first,
            )
            touched_unmapped |= bool(reply.mmuFault.valid)
            states = abi.SM_ERROR.parse_array(reply.smErrorStateArray)[:count]
            state = next((state for state in states if state.hwwWarpEsr & 0xFFFF), None)
            if state is not None:
                code = state.hwwWarpEsr & 0xFFFF
                kind, meaning = WARP_ERRORS.get(code, (fault.kind, f"warp error {code:#x}"))
                fault = RawFault(kind, f"{fault.detail}; an SM reports {meaning}", pc=state.hwwWarpEsrPc64)
                break
        if touched_unmapped:
            fault = add_address(fault, gpu, debugger)
    return fault


def add_address(fault: RawFault, gpu: Gpu, debugger: int) -> RawFault:
    reply = gpu.client.control(debugger, RmControl.NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO, abi.MMU_FAULTS)
    if reply["count"] == 0:
        return fault
    entry = abi.MMU_FAULT.parse(reply.mmuFaultInfoList)
    access = ACCESSES.get(entry.accessType, "an access")
    detail = f"{fault.detail}; the MMU reports {access} at {entry.faultAddress:#x}"
    return replace(fault, kind="out-of-bounds", detail=detail, address=entry.faultAddress)


def add_channels_address(fault: RawFault, gpu: Gpu, channel: int) -> RawFault:
    """The channel keeps an MMU fault's address even where the debugger does not, and tells it once."""
    with suppress(DeviceError):
        reply = gpu.client.control(channel, RmControl.NV906F_CTRL_CMD_GET_MMU_FAULT_INFO, abi.CHANNEL_FAULT)
        address = reply.addrHi << 32 | reply.addrLo
        return replace(fault, detail=f"{fault.detail}; the MMU reports {address:#x}", address=address)
    return fault
