"""Facts about this installation and its device, with nothing that identifies a machine or a person."""

from __future__ import annotations

import mmap
import platform
from importlib import metadata
from typing import Any

from wholeprog.device import RawDevice
from wholeprog.driver.nvidia import NvidiaDevice


def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def host_facts() -> dict[str, Any]:
    return {
        "wholeprog": package_version("wholeprog"),
        "nvrtc": package_version("nvidia-cuda-nvrtc"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
        "machine": platform.machine(),
        "page_bytes": mmap.PAGESIZE,
    }


def device_facts(raw: RawDevice) -> dict[str, Any]:
    facts = raw.facts
    found = {
        "kind": facts.kind,
        "name": facts.name,
        "target": facts.target.name,
        "sm_count": facts.sm_count,
        "ring_entries": facts.ring_entries,
        "modelled": facts.modelled,
        "switches": sorted(switch.value for switch in facts.switches),
    }
    return found | (raw.driver_facts() if isinstance(raw, NvidiaDevice) else {})
