"""A client of the resource manager (RM), the part of the kernel driver behind /dev/nvidiactl."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
from typing import Any

from wholeprog.driver import abi, nodes, system
from wholeprog.driver.constants import Class, Escape, RmControl, RmStatus
from wholeprog.driver.cstruct import CStruct
from wholeprog.errors import DeviceError

BRANCH_VARIABLE = "WHOLEPROG_NVIDIA_BRANCH"
READ_WRITE_REQUEST = 0xC000_0000 | ord("F") << 8  # _IOWR('F', 0, 0)
UNWRITTEN = 0xFFFF_FFFF  # put in a status beforehand, since a wrong layout would otherwise read as success
# The driver copies as much as it expects, whatever it was given. With this much, a larger struct is harmless.
PADDED_BYTES = 16 * 1024
QUERY_VERSION = ord("2")
HOST_PAGES = 0x4000_1010  # NVOS02's flags: not mapped by RM, cached by the CPU, not contiguous
FIRST_OWN_HANDLE = 0x1000  # far below those that the driver makes up

ADVICE = {
    RmStatus.NV_ERR_NO_MEMORY: "there is not enough free memory",
    RmStatus.NV_ERR_INSUFFICIENT_PERMISSIONS: "this process may not use the GPU",
    RmStatus.NV_ERR_GPU_IS_LOST: "the GPU has stopped answering, and the machine needs a reboot",
    RmStatus.NV_ERR_RESET_REQUIRED: "the GPU needs a reset by its administrator",
    RmStatus.NV_ERR_STATE_IN_USE: "another process may hold the GPU in exclusive compute mode",
    RmStatus.NV_ERR_INVALID_STATE: "MIG and confidential computing are not supported, so both must be off",
}


def check_status(action: str, status: int) -> None:
    if status == RmStatus.NV_OK:
        return
    if status == UNWRITTEN:
        raise DeviceError(f"{action} left its status unwritten: the driver lays this request out differently")
    known = next((member for member in RmStatus if member == status), None)
    reason = f"status {status:#x}" if known is None else f"{known.name} ({status:#x})"
    advice = f"; {ADVICE[known]}" if known in ADVICE else ""
    raise DeviceError(f"{action} failed with {reason}{advice}")


def exchange(action: str, descriptor: int, request: int, argument: bytes) -> bytes:
    """One ioctl. Returns the argument as the driver left it."""
    buffer = system.new_buffer(argument, PADDED_BYTES)
    try:
        system.ioctl(descriptor, request, buffer)
    except OSError as error:
        raise DeviceError(f"{action} failed: {error.strerror}") from None
    return buffer.raw[: len(argument)]


def escape(action: str, descriptor: int, number: Escape, argument: bytes) -> bytes:
    return exchange(action, descriptor, READ_WRITE_REQUEST | len(argument) << 16 | number, argument)


def c_string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("ascii", errors="replace")


def choose_layouts(version: str, assume_branch: int | None) -> abi.Layouts:
    release = tuple(int(number) for number in re.findall(r"\d+", version))
    if release and release[0] in abi.BRANCHES:
        return abi.Layouts(release)
    known = ", ".join(map(str, abi.BRANCHES))
    assumed = os.environ.get(BRANCH_VARIABLE, "") if assume_branch is None else str(assume_branch)
    if not assumed:
        nearest = min(abi.BRANCHES, key=lambda branch: abs(branch - release[0]) if release else -branch)
        raise DeviceError(
            f"NVIDIA driver {version} is not of a known branch ({known}), and request layouts change between "
            f"branches; install one of those, or try the nearest's layouts with {BRANCH_VARIABLE}={nearest}"
        )
    if assumed not in map(str, abi.BRANCHES):
        source = BRANCH_VARIABLE if assume_branch is None else "assume_branch"
        raise DeviceError(f"{source} is {assumed!r}, which is not one of the known branches ({known})")
    return abi.branch_layouts(int(assumed))


class Client:
    """Owns a tree of RM objects. Freeing an object frees all below it."""

    def __init__(self, undo: system.Undo, assume_branch: int | None = None) -> None:
        self.descriptor = nodes.open_node(nodes.CONTROL_NODE)
        undo.add(system.close, self.descriptor)
        self.version = self._read_version()
        self.layouts = choose_layouts(self.version, assume_branch)
        self._own_handles = itertools.count(FIRST_OWN_HANDLE)
        self.handle = 0  # the client itself is allocated with every handle zero
        self.handle = self.allocate(0, Class.NV01_ROOT_CLIENT)
        undo.add(self.free, self.handle, self.handle)

    def _read_version(self) -> str:
        """This request is the same in every release, and gVisor forwards it, unlike the control for it."""
        number = Escape.NV_ESC_CHECK_VERSION_STR
        reply = escape(number.name, self.descriptor, number, abi.API_VERSION.build(cmd=QUERY_VERSION))
        return c_string(abi.API_VERSION.parse(reply).versionString)

    def allocate(self, parent: int, kind: Class, parameters: bytes = b"") -> int:
        action = f"NV_ESC_RM_ALLOC of {kind.name}"
        buffer = system.new_buffer(parameters, PADDED_BYTES)
        request = abi.ALLOC.build(
            hRoot=self.handle,
            hObjectParent=parent,
            hClass=kind,
            pAllocParms=ctypes.addressof(buffer) if parameters else 0,
            status=UNWRITTEN,
        )
        reply = abi.ALLOC.parse(escape(action, self.descriptor, Escape.NV_ESC_RM_ALLOC, request))
        check_status(action, reply.status)
        return int(reply.hObjectNew)

    def pin(self, node: int, device: int, address: int, size: int) -> int:
        """An object for the process's own pages. The request goes to the GPU's node, and names a handle."""
        number, handle = Escape.NV_ESC_RM_ALLOC_MEMORY, next(self._own_handles)
        fields = {
            "hRoot": self.handle,
            "hObjectParent": device,
            "hObjectNew": handle,
            "hClass": Class.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR,
            "flags": HOST_PAGES,
            "pMemory": address,
            "limit": size - 1,
            "status": UNWRITTEN,
        }
        reply = escape(number.name, node, number, abi.DESCRIBE_WITH_FD.build(params=fields, fd=-1))
        check_status(number.name, abi.DESCRIBE_WITH_FD.parse(reply).params.status)
        return handle

    def free(self, parent: int, handle: int) -> None:
        action = Escape.NV_ESC_RM_FREE.name
        request = abi.FREE.build(hRoot=self.handle, hObjectParent=parent, hObjectOld=handle, status=UNWRITTEN)
        reply = abi.FREE.parse(escape(action, self.descriptor, Escape.NV_ESC_RM_FREE, request))
        check_status(action, reply.status)

    def control(self, handle: int, command: RmControl, layout: CStruct, **values: object) -> Any:
        buffer = system.new_buffer(layout.build(**values))
        request = abi.CONTROL.build(
            hClient=self.handle,
            hObject=handle,
            cmd=command,
            params=ctypes.addressof(buffer),
            paramsSize=len(buffer),
            status=UNWRITTEN,
        )
        reply = abi.CONTROL.parse(escape(command.name, self.descriptor, Escape.NV_ESC_RM_CONTROL, request))
        check_status(command.name, reply.status)
        return layout.parse(buffer.raw)

    def try_control(self, handle: int, command: RmControl, layout: CStruct, **values: object) -> bool:
        """Send a control that the device can do without. Returns whether the driver took it."""
        try:
            self.control(handle, command, layout, **values)
        except DeviceError:
            return False
        return True

    def open_node(self, path: str, undo: system.Undo) -> int:
        """A new descriptor that may carry this client's handles."""
        descriptor = nodes.open_node(path)
        undo.add(system.close, descriptor)
        if path != nodes.CONTROL_NODE:
            number = Escape.NV_ESC_REGISTER_FD
            escape(number.name, descriptor, number, abi.REGISTER_FD.build(ctl_fd=self.descriptor))
        return descriptor

    def map(
        self, device: int, memory: int, size: int, node: str, address: int | None = None
    ) -> system.CpuMapping:
        """Map an object for the CPU: system memory through the control node, the rest through the GPU's."""
        number = Escape.NV_ESC_RM_MAP_MEMORY
        fields = {"hClient": self.handle, "hDevice": device, "hMemory": memory, "length": size}
        undo = system.Undo()
        try:
            descriptor = self.open_node(node, undo)  # a descriptor can describe only one mapping
            request = abi.MAP_WITH_FD.build(params=fields | {"status": UNWRITTEN}, fd=descriptor)
            reply = abi.MAP_WITH_FD.parse(escape(number.name, self.descriptor, number, request))
            check_status(number.name, reply.params.status)
            return system.CpuMapping(descriptor, size, address)
        except OSError as error:
            raise DeviceError(f"mmap of {size:,} bytes of {node} failed: {error.strerror}") from None
        finally:
            undo.run()
