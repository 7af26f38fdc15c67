"""The selftest's steps for printf, cooperative grids, clusters and tensor maps."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np

from wholeprog.device import DeviceFacts
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.module import Module, compile
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import repeat
from wholeprog.dsl.tensor_maps import tensor_map
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.errors import Error
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest.step import LadderStep, expect, results


@cache
def _kernels() -> Module:
    return compile(Path(__file__).with_suffix(".cu").read_text())


def printing(device: Device) -> None:
    """Half of a warp prints, with a string from a buffer and arguments of both sizes."""
    name = Buffer("name", np.uint8, 7, init=np.frombuffer(b"thread\0", np.uint8))
    launch = _kernels()["greet"].launch(name, Buffer("taken", np.int32, 2), grid=1, block=4)
    with redirect_stdout(io.StringIO()) as printed:
        found = results(device, Plan(launch))
    expect("the name", found["name"], list(b"thread\0"))
    expect("what printf returned", found["taken"], 4)
    wanted = [f"thread {thread} 0.5 10000000000" for thread in (1, 3)]
    if sorted(printed.getvalue().splitlines()) != wanted:
        raise Error(f"printf gave {printed.getvalue()!r:.200}, and should give the lines {wanted}")


def cooperative_grid(device: Device) -> None:
    """A block on each SM takes its neighbour's values, three times, with no reset of the barrier between."""
    values = np.arange(min(device.facts.sm_count, device.target.sm_count) * WARP_SIZE)
    ring = Buffer("ring", np.uint32, len(values), init=values)
    launch = _kernels()["rotate"].launch(ring, grid=len(values) // WARP_SIZE, block=WARP_SIZE)
    found = results(device, Plan(repeat(3, lambda _: launch)))
    expect("the rotated ring", found["ring"], np.roll(values, -3 * WARP_SIZE))


def clusters(device: Device) -> None:
    out = Buffer("out", np.uint32, (4, 6, 3))
    launch = _kernels()["neighbours"].launch(out, grid=(6, 4), block=1, cluster=(2, 2))
    found = results(device, Plan(launch))["out"]
    y, x = np.indices((4, 6))
    rank = y % 2 * 2 + x % 2
    next_y, next_x = np.divmod((rank + 1) % 4, 2)
    expect("the ranks", found[..., 0], rank)
    expect("the clusters' numbers", found[..., 1], y // 2 * 3 + x // 2)
    expect("the neighbours' shared memory", found[..., 2], (y // 2 * 2 + next_y) * 6 + x // 2 * 2 + next_x)


def tensor_maps(device: Device) -> None:
    """A swizzled tile that hangs over two edges of its tensor."""
    values = 1 + np.arange(13 * 44).reshape(13, 44)
    tensor, out = Buffer("tensor", np.uint32, values.shape, init=values), Buffer("out", np.uint32, (8, 8, 4))
    launch = _kernels()["load_tile"].launch(
        tensor_map(tensor, (8, 32), 128), 16, 7, out, grid=1, block=out.size
    )
    found = results(device, Plan(launch))
    pieces = np.pad(values, ((0, 8), (0, 32)))[7:15, 16:48].reshape(out.shape)
    row, piece = np.indices((8, 8))
    expect("the tensor", found["tensor"], values)
    expect("the tile", found["out"], pieces[row, piece ^ row])


def _has_clusters(facts: DeviceFacts) -> bool:
    """Tensor copies came in the same generation."""
    return facts.target.max_cluster_blocks > 0


STEPS = (
    LadderStep("printf", printing, advice="It needs 64-bit atomics on the host's memory."),
    LadderStep(
        "cooperative grid", cooperative_grid, advice="A time-out means that its blocks were not all resident."
    ),
    LadderStep(
        "clusters", clusters, _has_clusters, advice="The QMD's grid is taken to count clusters, not blocks."
    ),
    LadderStep(
        "tensor maps", tensor_maps, _has_clusters, advice="The map lacks the hints that NVIDIA's driver adds."
    ),
)
