"""Channels: a ring, the doorbell that announces its entries, and the notifier that reports its fault."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass

from wholeprog.device import Switch
from wholeprog.driver import abi, memory, system
from wholeprog.driver.constants import Class, RmControl
from wholeprog.driver.gpu import USERMODE_CLASSES, Gpu
from wholeprog.driver.uvm import UvmAddressSpace
from wholeprog.encoding.targets import round_up
from wholeprog.errors import DeviceError

ENTRY_BYTES = 8
USERD_BYTES, USERD_PUT = 0x200, 0x8C  # GPGet, beside GPPut, is never read: Blackwell does not keep it
_PUT_WORD = USERD_PUT // 4
USERMODE_BYTES, USERMODE_DOORBELL = 0x1_0000, 0x90
NOTIFIER_BYTES, NOTIFIER_STATUS = 0x1000, 14
CONTEXT_BYTES = 1 << 30  # only addresses; tinygrad's 64 MiB are enough for the GPUs that it runs on
GRAPHICS_ENGINE = 1
ASYNCHRONOUS_SUBCONTEXT = 1
RING_AGAIN_SECONDS = 0.02
# Both as the CUDA driver sends them. Without bit 0, the debugger leaves fatal exceptions to the driver's
# recovery, which is what writes the notifier.
EXCEPTIONS_BUT_FATAL = 0x3A
SET_COMPUTE_PREEMPTION, AT_ANY_INSTRUCTION = 1, 2


def map_doorbell(gpu: Gpu, switches: frozenset[Switch], undo: system.Undo) -> memoryview:
    """The one 32-bit register to which every channel's token is written."""
    kind = gpu.choose_class("doorbell", USERMODE_CLASSES)
    # From Hopper on, a write through BAR0 can overtake GPPut's through BAR1. This page cannot be read.
    through_bar1 = kind is Class.HOPPER_USERMODE_A and Switch.BAR0_DOORBELL not in switches
    usermode = gpu.client.allocate(
        gpu.subdevice, kind, abi.USERMODE.build(bBar1Mapping=1) if through_bar1 else b""
    )
    mapping = gpu.client.map(gpu.device, usermode, USERMODE_BYTES, gpu.card.node)
    undo.add(mapping.close)
    return mapping.view[USERMODE_DOORBELL : USERMODE_DOORBELL + 4].cast("I")


class GpuChannel:
    """The memory of a channel, which outlasts the driver's object: that is made anew after a fault."""

    def __init__(
        self,
        gpu: Gpu,
        allocator: memory.Allocator,
        doorbell: memoryview,
        engine: Class,
        entries: int,
        undo: system.Undo,
    ) -> None:
        self.engine = engine
        self.kind = gpu.choose_class("channel", gpu.target.channel_classes)
        self._client, self._doorbell = gpu.client, doorbell
        self._context_addresses = allocator.private_addresses(CONTEXT_BYTES)
        self._userd_offset = round_up(entries * ENTRY_BYTES, 0x1000)
        placement = memory.VIDEO_CONTROL if gpu.has_video_memory else memory.SYSTEM_CONTROL
        self._memory = allocator.allocate_private(self._userd_offset + USERD_BYTES, placement, undo)
        self._notifier = allocator.allocate_private(NOTIFIER_BYTES, memory.SYSTEM_CONTROL, undo)
        self.ring = self._memory.view[: entries * ENTRY_BYTES].cast("Q")
        self._userd = self._memory.view[self._userd_offset :][:USERD_BYTES].cast("I")
        self._status = self._notifier.view[NOTIFIER_STATUS : NOTIFIER_STATUS + 2].cast("H")
        self._last_index = entries - 1  # also a mask, since the size is a power of two
        self._token: int | None = None
        self.handle = self.engine_handle = 0
        self.submitted_at = self._rang_again_at = time.monotonic()

    def start(self, group: int, context_share: int, space: UvmAddressSpace, undo: system.Undo) -> None:
        client = self._client
        for word in range(len(self._userd)):
            self._userd[word] = 0
        self._status[0] = 0
        system.fence()
        parameters = client.layouts.channel.build(
            hObjectError=self._notifier.handle,
            hObjectBuffer=self._memory.handle,
            gpFifoOffset=self._memory.address,
            gpFifoEntries=len(self.ring),
            hContextShare=context_share,
            hUserdMemory=self._memory.handle.to_bytes(4, "little"),
            userdOffset=self._userd_offset.to_bytes(8, "little"),
        )
        self.handle = client.allocate(group, self.kind, parameters)
        self.engine_handle = client.allocate(self.handle, self.engine)
        command = RmControl.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN
        token = client.control(self.handle, command, abi.SUBMIT_TOKEN).workSubmitToken
        space.register_channel(self.handle, self._context_addresses, undo)
        undo.add(self._forget_token)
        self._token = token

    def _forget_token(self) -> None:
        self._token = None  # it may soon name another process's channel

    def submit(self, put: int) -> None:
        """Publish the entries before index `put`."""
        if self._token is None:
            raise DeviceError("the GPU's channel is gone; open the device again")
        # An item of a memoryview is one aligned store. struct.pack_into would store a zero first.
        fence = system.native_fence()
        fence()
        self._userd[_PUT_WORD] = put & self._last_index
        fence()
        self._doorbell[0] = self._token
        self.submitted_at = time.monotonic()

    def ring_again_if_stalled(self) -> None:
        """While the host waits. A doorbell that was lost is made good, and a needless one does no harm."""
        now = time.monotonic()
        if self._token is not None and now - max(self.submitted_at, self._rang_again_at) > RING_AGAIN_SECONDS:
            self._doorbell[0], self._rang_again_at = self._token, now

    def xid(self) -> int | None:
        """The error that stopped the channel. Only the first slot counts: the second holds the token."""
        if not self._status[0]:
            return None
        system.fence()
        return int(abi.NOTIFICATION.parse(bytes(self._notifier.view[: abi.NOTIFICATION.size])).info32)


@dataclass(frozen=True)
class GroupGrants:
    """Channels that share a context, and so a fault, and what the driver granted them.

    Attributes:
        debugger: the object that adds detail to a fault of the first channel, if one was allowed.
        defers_faults: the debugger could not be told to leave fatal exceptions alone, so they stop the SMs
            and write no notifier.
        preemptible: kernels can be preempted at any instruction.
    """

    debugger: int | None
    defers_faults: bool
    preemptible: bool


def start_copy_group(
    gpu: Gpu, space: UvmAddressSpace, channel: GpuChannel, engine: int, undo: system.Undo
) -> None:
    """Start a copy channel on an engine of its own, where running kernels do not hold it up."""
    client = gpu.client
    parameters = abi.CHANNEL_GROUP.build(engineType=engine, hVASpace=space.handle)
    group = client.allocate(gpu.device, Class.KEPLER_CHANNEL_GROUP_A, parameters)
    undo.add(client.free, gpu.device, group)
    channel.start(group, 0, space, undo)  # the driver refuses a context share here
    client.control(group, RmControl.NVA06C_CTRL_CMD_GPFIFO_SCHEDULE, client.layouts.schedule, bEnable=1)


def start_group(
    gpu: Gpu,
    space: UvmAddressSpace,
    channels: list[GpuChannel],
    switches: frozenset[Switch],
    undo: system.Undo,
) -> GroupGrants:
    client = gpu.client
    parameters = abi.CHANNEL_GROUP.build(engineType=GRAPHICS_ENGINE)
    group = client.allocate(gpu.device, Class.KEPLER_CHANNEL_GROUP_A, parameters)
    undo.add(client.free, gpu.device, group)
    parameters = abi.CONTEXT_SHARE.build(hVASpace=space.handle, flags=ASYNCHRONOUS_SUBCONTEXT)
    context_share = client.allocate(group, Class.FERMI_CONTEXT_SHARE_A, parameters)
    for channel in channels:
        channel.start(group, context_share, space, undo)
    debugger = None
    with suppress(DeviceError):  # it only adds detail to a fault
        parameters = abi.DEBUGGER.build(hAppClient=client.handle, hClass3dObject=channels[0].engine_handle)
        debugger = client.allocate(gpu.device, Class.GT200_DEBUGGER, parameters)
        undo.add(client.free, gpu.device, debugger)
    defers_faults = debugger is not None and not client.try_control(
        debugger,
        RmControl.NV83DE_CTRL_CMD_DEBUG_SET_EXCEPTION_MASK,
        abi.EXCEPTION_MASK,
        exceptionMask=EXCEPTIONS_BUT_FATAL,
    )
    client.control(group, RmControl.NVA06C_CTRL_CMD_GPFIFO_SCHEDULE, client.layouts.schedule, bEnable=1)
    preemptible = Switch.DEFAULT_PREEMPTION not in switches and client.try_control(
        gpu.subdevice,
        RmControl.NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE,
        abi.PREEMPTION_MODE,
        flags=SET_COMPUTE_PREEMPTION,
        hChannel=group,
        cilpPreemptMode=AT_ANY_INSTRUCTION,
    )
    return GroupGrants(debugger, defers_faults, preemptible)
