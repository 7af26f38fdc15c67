"""The driver's device files, and what to tell a user who cannot open one."""

from __future__ import annotations

import errno
import os

from wholeprog.driver import system
from wholeprog.errors import DeviceError

CONTROL_NODE = "/dev/nvidiactl"
UVM_NODE = "/dev/nvidia-uvm"
CONTAINER_ADVICE = "give a container the GPU with `docker run --gpus all`"


def open_node(path: str) -> int:
    try:
        return system.open_node(path)
    except OSError as error:
        raise DeviceError(explain(path, error.errno or 0)) from None


def exists(path: str) -> bool:
    return system.access_error(path, os.F_OK) == 0


def driver_is_loaded() -> bool:
    return exists("/proc/driver/nvidia")


def explain(path: str, error_number: int) -> str:
    """What is wrong with a device file, and what to do about it."""
    if error_number == errno.ENOENT:
        return explain_missing(path)
    advice = {
        errno.EACCES: f"`ls -l {path}` names the group to join, usually video",
        errno.EPERM: f"a device cgroup forbids it; {CONTAINER_ADVICE}",
        errno.EMFILE: "raise the limit with `ulimit -n`",
    }.get(error_number, "see `sudo dmesg | grep NVRM`")
    return f"cannot open {path}: {os.strerror(error_number)}; {advice}"


def explain_missing(path: str) -> str:
    if path == UVM_NODE:
        return f"{path} is missing; run `nvidia-modprobe -u -c 0` on the host, and {CONTAINER_ADVICE}"
    if exists("/dev/dxg"):
        return f"{path} is missing: WSL reaches the GPU through Windows, and this needs NVIDIA's Linux driver"
    if driver_is_loaded():
        return (
            f"{path} is missing, though NVIDIA's kernel driver is loaded; "
            f"run `nvidia-modprobe -c 0` on the host, or {CONTAINER_ADVICE}"
        )
    return (
        f"no NVIDIA GPU: {path} is missing and NVIDIA's kernel driver is not loaded; install the driver, "
        f"{CONTAINER_ADVICE}, or use the software device"
    )
