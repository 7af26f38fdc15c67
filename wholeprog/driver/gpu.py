"""Finding the GPUs, and learning which target one is."""

from __future__ import annotations

import ctypes
import errno
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from wholeprog.driver import abi, nodes, rm, system
from wholeprog.driver.constants import Class, Escape, Query, RmControl
from wholeprog.encoding.targets import TARGETS, Target
from wholeprog.errors import DeviceError

MOST_CARDS = 64  # the array must be at least as long as the host has GPUs
BINARY_UUID = 2
COPY_ENGINE_TYPES = range(9, 19)  # NV2080_ENGINE_TYPE_COPY0 to COPY9
BELONGS_TO_GRAPHICS = 1  # among a copy engine's capabilities
BOOST_TO_MAX_FOR_CUDA, UNTIL_CLEARED = 0x12, 0xFFFF_FFFF
GB10 = (0x1B0, 0xB)  # architecture and implementation; NVIDIA's sources call the chip GB20B
USERMODE_CLASSES = (Class.HOPPER_USERMODE_A, Class.TURING_USERMODE_A)
COPY_CLASSES = (Class.BLACKWELL_DMA_COPY_B, Class.HOPPER_DMA_COPY_A, Class.AMPERE_DMA_COPY_B)


@dataclass(frozen=True)
class Card:
    """A GPU as the driver lists it, before it is opened."""

    gpu_id: int
    node: str
    pci_id: str


def list_cards(client: rm.Client) -> list[Card]:
    """The GPUs that this process sees, in PCI order. The driver lists even those outside a container."""
    number = Escape.NV_ESC_CARD_INFO
    reply = rm.escape(number.name, client.descriptor, number, bytes(MOST_CARDS * abi.CARD_INFO.size))
    entries = [entry for entry in abi.CARD_INFO.parse_array(reply) if entry.valid]
    entries.sort(key=lambda entry: (entry.pci_info.domain, entry.pci_info.bus, entry.pci_info.slot))
    cards = [
        Card(
            entry.gpu_id,
            f"/dev/nvidia{entry.minor_number}",
            f"{entry.pci_info.vendor_id:04x}:{entry.pci_info.device_id:04x}",
        )
        for entry in entries
    ]
    if not cards:
        raise DeviceError(f"NVIDIA driver {client.version} has found no GPU; see `sudo dmesg | grep NVRM`")
    visible = [card for card in cards if system.access_error(card.node) not in (errno.ENOENT, errno.EPERM)]
    if not visible:
        raise DeviceError(nodes.explain(cards[0].node, system.access_error(cards[0].node)))
    return visible


class Gpu:
    """An open GPU that is one of the targets. Its objects are freed with the client."""

    def __init__(self, client: rm.Client, card: Card, undo: system.Undo) -> None:
        self.client, self.card = client, card
        self.node = client.open_node(card.node, undo)  # while open, it is the right to allocate the device
        command = RmControl.NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2
        instance = client.control(client.handle, command, abi.ID_INFO, gpuId=card.gpu_id).deviceInstance
        parameters = abi.DEVICE.build(deviceId=instance, hClientShare=client.handle)
        self.device = client.allocate(client.handle, Class.NV01_DEVICE_0, parameters)
        undo.add(client.free, client.handle, self.device)
        self.subdevice = client.allocate(self.device, Class.NV20_SUBDEVICE_0, abi.SUBDEVICE.build())

        command = RmControl.NV2080_CTRL_CMD_GPU_GET_NAME_STRING
        self.name = rm.c_string(client.control(self.subdevice, command, client.layouts.name).gpuNameString)
        self.classes = self._read_classes()
        chip = client.control(self.subdevice, RmControl.NV2080_CTRL_CMD_MC_GET_ARCH_INFO, abi.ARCH_INFO)
        is_gb10 = (chip.architecture, chip.implementation) == GB10
        self.has_video_memory = Class.NV01_MEMORY_LOCAL_USER in self.classes and not is_gb10
        self.sm_version, self.warps_per_sm, gpcs, sms_per_tpc = self._query(
            Query.NV2080_CTRL_GR_INFO_INDEX_SM_VERSION,
            Query.NV2080_CTRL_GR_INFO_INDEX_MAX_WARPS_PER_SM,
            Query.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_GPCS,
            Query.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_SM_PER_TPC,
        )
        self.target = self._find_target()
        self.tpc_count = self._count_tpcs(gpcs)
        self.sm_count = self.tpc_count * sms_per_tpc

    def _read_classes(self) -> frozenset[int]:
        command = RmControl.NV0080_CTRL_CMD_GPU_GET_CLASSLIST  # its V2 changes size in almost every branch
        count = self.client.control(self.device, command, abi.CLASS_LIST).numClasses
        classes = (ctypes.c_uint32 * count)()
        address = ctypes.addressof(classes)
        self.client.control(self.device, command, abi.CLASS_LIST, numClasses=count, classList=address)
        return frozenset(classes)

    def _query(self, *queries: Query) -> list[int]:
        entries = system.new_buffer(b"".join(abi.INFO_ENTRY.build(index=query) for query in queries))
        self.client.control(
            self.subdevice,
            RmControl.NV2080_CTRL_CMD_GR_GET_INFO,
            abi.GR_INFO,
            grInfoListSize=len(queries),
            grInfoList=ctypes.addressof(entries),
        )
        return [entry.data for entry in abi.INFO_ENTRY.parse_array(entries.raw)]

    def _count_tpcs(self, gpcs: int) -> int:
        """The queries give the full chip's counts; the masks say what this card has left of it."""
        command = RmControl.NV2080_CTRL_CMD_GR_GET_TPC_MASK
        replies = [self.client.control(self.subdevice, command, abi.TPC_MASK, gpcId=i) for i in range(gpcs)]
        count = sum(int(reply.tpcMask).bit_count() for reply in replies)
        if count == 0:
            raise DeviceError(f"{self.name} reports no SMs; MIG is not supported, so check that it is off")
        return count

    def _find_target(self) -> Target:
        for target in TARGETS.values():
            if (
                target.integrated != self.has_video_memory
                and target.compute_class in self.classes
                and self.sm_version in (target.spa_version, *target.other_sm_versions)
            ):
                return target
        offered = ", ".join(f"{number:#x}" for number in sorted(self.classes) if number & 0xFF == 0xC0)
        known = ", ".join(f"{target} ({target.compute_class:#x})" for target in TARGETS.values())
        raise DeviceError(
            f"{self.name} is not supported: it has SM version {self.sm_version:#x} and compute class "
            f"{offered or 'none'}, and the targets are {known}"
        )

    def choose_class(self, purpose: str, choices: Iterable[int]) -> Class:
        """The first of `choices` that this GPU has."""
        wanted = [Class(choice) for choice in choices]
        for choice in wanted:
            if choice in self.classes:
                return choice
        names = ", ".join(choice.name for choice in wanted)
        raise DeviceError(f"{self.name} has none of the known {purpose} classes ({names})")

    def raise_clocks(self) -> bool:
        """Without this a GPU may stay at its idle clocks. The request ends with the client."""
        return self.client.try_control(
            self.subdevice,
            RmControl.NV2080_CTRL_CMD_PERF_BOOST,
            abi.PERF_BOOST,
            flags=BOOST_TO_MAX_FOR_CUDA,
            duration=UNTIL_CLEARED,
        )

    def independent_copy_engine(self) -> int | None:
        """The type of a copy engine that is scheduled apart from the graphics engine, if there is one."""
        command = RmControl.NV2080_CTRL_CMD_CE_GET_CAPS_V2
        for engine in COPY_ENGINE_TYPES:
            with suppress(DeviceError):  # the chip has no engine of this number
                reply = self.client.control(
                    self.subdevice, command, abi.COPY_ENGINE_CAPS, ceEngineType=engine
                )
                if not reply.capsTbl[0] & BELONGS_TO_GRAPHICS:
                    return engine
        return None

    def uuid(self) -> bytes:
        command = RmControl.NV2080_CTRL_CMD_GPU_GET_GID_INFO
        reply = self.client.control(self.subdevice, command, abi.GID_INFO, flags=BINARY_UUID, length=16)
        return bytes(reply.data[:16])

    def free_video_bytes(self) -> int:
        reply = self.client.control(
            self.subdevice,
            RmControl.NV2080_CTRL_CMD_FB_GET_INFO_V2,
            self.client.layouts.memory_info,
            fbInfoListSize=1,
            fbInfoList=abi.INFO_ENTRY.build(index=Query.NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE),
        )
        return int(abi.INFO_ENTRY.parse(reply.fbInfoList).data) * 1024
