"""`wholeprog demo`: a small network as one plan, run and compared with numpy."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.cli.output import DeviceOption, JsonOption, TargetOption, print_json, print_table, table_sizes
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.module import load
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule, repeat
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.errors import Error
from wholeprog.plan.expressions import Expression, Scalar
from wholeprog.runtime.device import open_device, run

LAYERS, ROWS, WIDTH, HIDDEN = 12, 32, 64, 128
TILE = 16
TOLERANCE = 1e-5

_DEFAULT_TARGET = "sm_86"


def demo_plan() -> Plan:
    kernels = load(Path(__file__).with_suffix(".cu"))
    x = Buffer("x", np.float32, (ROWS, WIDTH), init=None)
    up = Buffer("up", np.float32, (LAYERS, WIDTH, HIDDEN), init=None)
    down = Buffer("down", np.float32, (LAYERS, HIDDEN, WIDTH), init=None)
    normed, hidden = Buffer("normed", np.float32, (ROWS, WIDTH)), Buffer("hidden", np.float32, (ROWS, HIDDEN))
    out, gain = Buffer("out", np.float32, (ROWS, WIDTH)), Scalar("gain", np.float32)

    def tiles(columns: int) -> dict[str, Any]:
        return {"grid": (columns // TILE, ROWS // TILE), "block": (TILE, TILE)}

    def layer(i: Expression) -> Schedule:
        return (
            kernels["layer_norm"].launch(WIDTH, x, normed, grid=ROWS, block=WARP_SIZE)
            + kernels["dense_relu"].launch(WIDTH, HIDDEN, normed, up[i], hidden, **tiles(HIDDEN))
            + kernels["dense_add"].launch(HIDDEN, WIDTH, gain, hidden, down[i], x, **tiles(WIDTH))
        )

    return Plan(repeat(LAYERS, layer) + kernels["softmax"].launch(WIDTH, x, out, grid=ROWS, block=WARP_SIZE))


def demo_inputs() -> dict[str, Any]:
    normal = np.random.default_rng(0).standard_normal
    return {
        "x": normal((ROWS, WIDTH), np.float32),
        "up": normal((LAYERS, WIDTH, HIDDEN), np.float32) / WIDTH**0.5,
        "down": normal((LAYERS, HIDDEN, WIDTH), np.float32) / HIDDEN**0.5,
        "gain": 0.5,
    }


def numpy_answer(inputs: dict[str, Any]) -> NDArray[np.float64]:
    x = inputs["x"].astype(np.float64)
    for up, down in zip(inputs["up"], inputs["down"], strict=True):
        normed = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
        x += inputs["gain"] * np.maximum(normed @ up, 0) @ down
    powers: NDArray[np.float64] = np.exp(x - x.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


def command(target: TargetOption = "", device: DeviceOption = "software", json: JsonOption = False) -> None:
    """Plan a 12-layer network, run its tables and compare the result with numpy."""
    with open_device(device, target or (_DEFAULT_TARGET if device == "software" else None)) as opened:
        image, inputs, name = demo_plan().realize(opened.target), demo_inputs(), opened.facts.name
        error = float(np.abs(run(image, inputs, opened)["out"] - numpy_answer(inputs)).max())
    tables = table_sizes(image)
    kernels = [kernel.name for kernel in image.description.kernels]
    if json:
        planned = {
            "target": image.target.name,
            "launches": image.launch_count,
            "kernels": kernels,
            "tables": tables,
        }
        print_json({**planned, "device": name, "largest_error": error, "matches": error <= TOLERANCE})
    else:
        print(
            f"Planned a {LAYERS}-layer network for {image.target}: "
            f"{image.launch_count} launches of {', '.join(kernels)}"
        )
        print_table([(table, f"{size:,}", "bytes") for table, size in tables.items()], "<><")
        print(f"Ran those bytes on: {name}")
        print(f"Largest difference from numpy: {error:.1e}" + (", a match" if error <= TOLERANCE else ""))
    if not error <= TOLERANCE:
        raise Error(f"the result differs from numpy's by {error:.1e}, and the tolerance is {TOLERANCE:g}")
