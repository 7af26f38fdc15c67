"""Asking a peer for its times, in a child process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any

from wholeprog.runtime.device import Device
from wholeprog.selftest import peers
from wholeprog.selftest.report import Skipped

PEER_SECONDS = 60.0


def ask_peer(name: str, request: dict[str, Any], device: Device, index: int) -> dict[str, float]:
    """Its seconds, on the GPU with this index. A peer that is missing or breaks is skipped, by name."""
    if device.facts.modelled:
        raise Skipped(f"{name} needs a GPU")
    environment = os.environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(index)}
    try:
        # -P keeps the script's folder off the path, where its neighbours could hide the peer's modules.
        done = subprocess.run(
            [sys.executable, "-P", peers.__file__, name],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=PEER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Skipped(f"{name} did not end in {PEER_SECONDS:g} s") from None
    if done.returncode:
        last_words = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise Skipped(f"{name} failed: {last_words}")
    reply = json.loads(done.stdout.splitlines()[-1])
    if "missing" in reply:
        raise Skipped(f"{name} is missing: {reply['missing']}")
    seconds: dict[str, float] = reply["seconds"]
    return seconds
