"""The functions of the runtime API, by subject. Importing a module enters its functions in `CALLS`."""

from wholeprog.cuda.api import (
    capture,
    copies,
    devices,
    driver,
    graph_building,
    graph_launching,
    graph_nodes,
    launches,
    libraries,
    memory,
    registration,
    synchronization,
)
from wholeprog.cuda.api.calls import CALLS, ApiCall

__all__ = [
    "CALLS", "ApiCall", "capture", "copies", "devices", "driver", "graph_building", "graph_launching",
    "graph_nodes", "launches", "libraries", "memory", "registration", "synchronization",
]  # fmt: skip
