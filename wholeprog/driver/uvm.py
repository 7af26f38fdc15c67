"""A GPU address space whose page tables belong to /dev/nvidia-uvm, which lets the caller pick addresses."""

from __future__ import annotations

from wholeprog.driver import abi, nodes, rm, system
from wholeprog.driver.constants import Class, RmStatus, UvmCall
from wholeprog.driver.cstruct import CStruct
from wholeprog.driver.gpu import Gpu

HUGE_PAGE = 2 << 20
EXTERNALLY_OWNED, PAGE_FAULTING = 0x08, 0x40
SPACE_BASE, SPACE_SIZE = 0x1000, 0x1_FFFF_FB00_0000  # what tinygrad asks for: nearly all of 49 bits
DISABLE_HMM = 0x1  # or a stray pointer that equals a live CPU address would reach the process's memory
READ_WRITE_ATOMIC = 1


def request(descriptor: int, call: UvmCall, layout: CStruct, **values: object) -> int:
    """Returns the status. UVM's request numbers carry no size, so only this can reveal a wrong layout."""
    reply = rm.exchange(call.name, descriptor, call, layout.build(rmStatus=rm.UNWRITTEN, **values))
    return int(layout.parse(reply).rmStatus)


class UvmAddressSpace:
    def __init__(self, gpu: Gpu, undo: system.Undo) -> None:
        client = self._client = gpu.client
        self._uuid = gpu.uuid()
        parameters = client.layouts.address_space.build(
            flags=EXTERNALLY_OWNED | PAGE_FAULTING, vaBase=SPACE_BASE, vaSize=SPACE_SIZE
        )
        self.handle = client.allocate(gpu.device, Class.FERMI_VASPACE_A, parameters)
        self._owner = {"rmCtrlFd": client.descriptor, "hClient": client.handle}

        self._descriptor = nodes.open_node(nodes.UVM_NODE)
        undo.add(system.close, self._descriptor)
        self._call(UvmCall.UVM_INITIALIZE, abi.UVM_INITIALIZE, flags=DISABLE_HMM)
        self._pin_process(undo)
        self._call(UvmCall.UVM_REGISTER_GPU, abi.UVM_REGISTER_GPU, gpu_uuid=self._uuid, rmCtrlFd=-1)
        self._later(undo, UvmCall.UVM_UNREGISTER_GPU, abi.UVM_UNREGISTER_GPU, gpu_uuid=self._uuid)
        self._call(
            UvmCall.UVM_REGISTER_GPU_VASPACE,
            abi.UVM_REGISTER_SPACE,
            gpuUuid=self._uuid,
            hVaSpace=self.handle,
            **self._owner,
        )
        self._later(undo, UvmCall.UVM_UNREGISTER_GPU_VASPACE, abi.UVM_UNREGISTER_SPACE, gpuUuid=self._uuid)

    def _call(self, call: UvmCall, layout: CStruct, **values: object) -> None:
        rm.check_status(call.name, request(self._descriptor, call, layout, **values))

    def _later(self, undo: system.Undo, call: UvmCall, layout: CStruct, **values: object) -> None:
        undo.add(lambda: self._call(call, layout, **values))

    def _pin_process(self, undo: system.Undo) -> None:
        """A second descriptor holds the process's memory for UVM. Closing it ends GPU work for good."""
        descriptor = nodes.open_node(nodes.UVM_NODE)
        undo.add(system.close, descriptor)
        call = UvmCall.UVM_MM_INITIALIZE
        status = request(descriptor, call, abi.UVM_MM_INITIALIZE, uvmFd=self._descriptor)
        if status != RmStatus.NV_WARN_NOTHING_TO_DO:  # from a kernel that does not need it
            rm.check_status(call.name, status)

    def map(self, address: int, size: int, memory: int, undo: system.Undo) -> None:
        layouts = self._client.layouts
        self._call(UvmCall.UVM_CREATE_EXTERNAL_RANGE, abi.UVM_CREATE_RANGE, base=address, length=size)
        self._later(undo, UvmCall.UVM_FREE, layouts.uvm_free, base=address, length=size)
        attributes = abi.UVM_MAPPING_ATTRIBUTES.build(gpuUuid=self._uuid, gpuMappingType=READ_WRITE_ATOMIC)
        # UVM takes the largest page that divides a mapping, so a ragged end is mapped on its own.
        whole_pages = size - size % HUGE_PAGE if address % HUGE_PAGE == 0 else 0
        for offset, length in ((0, whole_pages), (whole_pages, size - whole_pages)):
            if length:
                self._call(
                    UvmCall.UVM_MAP_EXTERNAL_ALLOCATION,
                    layouts.uvm_map,
                    base=address + offset,
                    length=length,
                    offset=offset,
                    perGpuAttributes=attributes,
                    gpuAttributesCount=1,
                    hMemory=memory,
                    **self._owner,
                )

    def register_channel(self, channel: int, context_addresses: range, undo: system.Undo) -> None:
        """UVM maps the channel's context buffers somewhere in `context_addresses`."""
        self._call(
            UvmCall.UVM_REGISTER_CHANNEL,
            abi.UVM_REGISTER_CHANNEL,
            gpuUuid=self._uuid,
            hChannel=channel,
            base=context_addresses.start,
            length=len(context_addresses),
            **self._owner,
        )
        self._later(
            undo,
            UvmCall.UVM_UNREGISTER_CHANNEL,
            self._client.layouts.uvm_unregister_channel,
            gpuUuid=self._uuid,
            hClient=self._client.handle,
            hChannel=channel,
        )
