"""`wholeprog doctor`: what this machine has of what wholeprog can use, and what to do about each gap."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from wholeprog.cache import cache_directory
from wholeprog.cli.output import JsonOption, print_json, print_table
from wholeprog.driver import nodes, open_nvidia, rm, system
from wholeprog.driver.gpu import Card, list_cards
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.module import compile
from wholeprog.dsl.plan import Plan
from wholeprog.errors import DeviceError, Error
from wholeprog.image.image import Image
from wholeprog.runtime.device import run
from wholeprog.selftest.environment import host_facts, package_version

PROBE = 'extern "C" __global__ void probe(int* out) { out[threadIdx.x] = threadIdx.x; }'
GIB = 1 << 30


@dataclass(frozen=True)
class Finding:
    """Something that is absent is no problem: wholeprog works without it."""

    subject: str
    status: Literal["ok", "absent", "problem"]
    detail: str


def check_cache() -> Finding:
    folder = cache_directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = "everything is compiled each time, until WHOLEPROG_CACHE names a writable folder"
        return Finding("cache", "absent", f"{folder}: {error.strerror}; {advice}")
    return Finding("cache", "ok", str(folder))


def check_tools() -> Iterator[Finding]:
    try:
        from cuda.bindings import nvrtc  # the probe itself may come from the cache

        nvrtc.nvrtcVersion()
        launch = compile(PROBE)["probe"].launch(Buffer("out", np.int32, 4), grid=1, block=4)
        image = Plan(launch).realize("sm_86")
    except (Error, ImportError, OSError, RuntimeError) as error:
        advice = "reinstall with `pip install --force-reinstall cuda-bindings nvidia-cuda-nvrtc`"
        yield Finding("compiler", "problem", f"{error}; {advice}. Cubins and .wplan files need no compiler")
        yield Finding("software device", "absent", "not tried, since there is no kernel to try it with")
    else:
        yield Finding("compiler", "ok", f"NVRTC {package_version('nvidia-cuda-nvrtc')}")
        yield check_software_device(image)


def check_software_device(probe: Image) -> Finding:
    try:
        found = run(probe)["out"].tolist()
    except (Error, ImportError, OSError) as error:
        return Finding("software device", "problem", f"{error}; try `pip install --force-reinstall llvmlite`")
    if found != [0, 1, 2, 3]:
        return Finding("software device", "problem", f"a kernel gave {found}; run `wholeprog selftest`")
    return Finding("software device", "ok", f"llvmlite {package_version('llvmlite')}")


def check_nvidia() -> Iterator[Finding]:
    if not nodes.exists(nodes.CONTROL_NODE):
        status: Literal["problem", "absent"] = "problem" if nodes.driver_is_loaded() else "absent"
        yield Finding("driver", status, nodes.explain_missing(nodes.CONTROL_NODE))
        return
    undo, subject = system.Undo(), "driver"
    cards: list[Card] = []
    try:
        client = rm.Client(undo)
        yield Finding(subject, "ok", client.version)
        subject = "GPUs"
        cards = list_cards(client)
    except DeviceError as error:
        yield Finding(subject, "problem", str(error))
    finally:
        undo.run()
    paths = [nodes.CONTROL_NODE, nodes.UVM_NODE, *(card.node for card in cards)]
    gaps = [nodes.explain(path, number) for path in paths if (number := system.access_error(path))]
    yield from (Finding("permissions", "problem", gap) for gap in gaps)
    if not gaps:
        yield Finding("permissions", "ok", ", ".join(paths))
    yield from map(check_gpu, range(len(cards)))


def check_gpu(index: int) -> Finding:
    try:
        with closing(open_nvidia(index=index)) as device:
            facts, free = device.facts, device.free_bytes()
    except DeviceError as error:
        return Finding(f"GPU {index}", "problem", str(error))
    summary = f"{facts.name}, {facts.target}, {facts.sm_count} SMs, {free / GIB:.1f} GiB free"
    return Finding(f"GPU {index}", "ok", f"{summary}; try `wholeprog selftest -d nvidia --index {index}`")


def command(json: JsonOption = False) -> None:
    """Check the compiler, the software device, the driver, permissions and GPUs."""
    host = host_facts()
    summary = f"wholeprog {host['wholeprog']}, Python {host['python']}, {host['system']}, {host['machine']}"
    findings = [Finding("host", "ok", summary), check_cache(), *check_tools(), *check_nvidia()]
    if json:
        print_json({"host": host, "findings": [asdict(finding) for finding in findings]})
    else:
        print_table([(finding.status, finding.subject, finding.detail) for finding in findings], "<<<", "")
    if problems := dict.fromkeys(finding.subject for finding in findings if finding.status == "problem"):
        raise Error(f"there is a problem with: {', '.join(problems)}")
