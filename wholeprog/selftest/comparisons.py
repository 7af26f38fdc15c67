"""Runs the same kernels on a device and on the software device, and compares the bytes.

The reference checks for races and runs on one core, so even the software device meets code that is not its
own: a checked kernel is compiled differently.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog import kernels
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.module import compile
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import Target
from wholeprog.errors import Error
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest.step import Measurements, results
from wholeprog.selftest.operands import THREADS, operand_words
from wholeprog.selftest.probes import FAMILIES, PRELUDE, Probe
from wholeprog.selftest.report import Session
from wholeprog.simulator import SoftwareDevice

BLOCK = 256
EXAMPLES = 8  # of each differing kernel, in the report
# An approximation is wrong, and not merely different, if it misses by this share on operands of modest size.
TOLERANCE, MODEST = 1e-2, (2.0**-8, 8.0)
_FLOATS = {"f16": np.float16, "f32": np.float32, "f64": np.float64}


@dataclass(frozen=True)
class Case:
    """A schedule that fills a buffer named "out". A probe's has the probe, and its operands."""

    name: str
    schedule: Schedule
    probe: Probe | None = None
    operands: NDArray[np.uint64] | None = None


def probe_cases(family: str, target: Target) -> Iterator[Case]:
    probes = list(FAMILIES[family](target))
    module = compile(PRELUDE + "".join(probe.source(f"probe{n}") for n, probe in enumerate(probes)))
    for number, probe in enumerate(probes):
        words = operand_words(probe)
        given, out = (
            Buffer("in", np.uint64, words.shape, words),
            Buffer("out", np.uint64, (THREADS, len(probe.results))),
        )
        launch = module[f"probe{number}"].launch(given, out, grid=THREADS // BLOCK, block=BLOCK)
        yield Case(probe.name, launch, probe, words)


def catalog_cases() -> Iterator[Case]:
    """Whole algorithms whose results depend on neither the order of blocks nor an approximation."""
    random = np.random.default_rng(0)

    def given(name: str, dtype: Any, *shape: int) -> Buffer:
        values = random.normal(0, 1000 if np.dtype(dtype).kind == "i" else 1, shape)
        return Buffer(name, dtype, shape, values.astype(dtype))

    def case(function: Callable[..., Schedule], dtype: Any, shape: Any, *arguments: Any) -> Case:
        name = f"{function.__name__} of {arguments[0].dtype}"
        return Case(name, function(*arguments, Buffer("out", dtype, shape)))

    for dtype in (np.float16, np.float32):
        yield case(
            kernels.matmul, dtype, (200, 136), given("a", dtype, 200, 264), given("b", dtype, 264, 136)
        )
    yield case(kernels.matvec, np.float32, 300, given("a", np.float32, 300, 700), given("x", np.float32, 700))
    yield case(kernels.sum, np.float32, (), given("x", np.float32, 300_001))
    yield case(kernels.prefix_sum, np.int32, 100_003, given("x", np.int32, 100_003))
    yield case(kernels.argsort, np.int32, 50_001, given("x", np.float32, 50_001))
    yield case(kernels.top_k, np.float32, (40, 9), given("x", np.float32, 40, 3000))
    yield case(kernels.transpose, np.float16, (129, 515), given("x", np.float16, 515, 129))
    yield case(kernels.histogram, np.int32, 1000, given("x", np.int32, 100_000))
    yield Case("philox", kernels.philox(Buffer("out", np.uint32, 1 << 16), 12345))


def compare_family(session: Session, family: str, device: Device) -> Measurements:
    return compare(session, probe_cases(family, device.target), device)


def compare_catalog(session: Session, device: Device) -> Measurements:
    return compare(session, catalog_cases(), device)


def compare(session: Session, cases: Iterator[Case], device: Device) -> Measurements:
    """Every case is run, whatever the earlier ones gave. The report gets examples of each difference."""
    differences: list[dict[str, Any]] = []
    session.evidence |= {"kernels": 0, "differences": differences}
    with Device(SoftwareDevice(device.target, check=True, cores=1)) as reference:
        for case in cases:
            if session.out_of_time:
                session.evidence["cut_short"] = "the selftest's time is up"
                break
            session.evidence["running"] = case.name  # it stays in the report if the device faults
            found = results(device, Plan(case.schedule))["out"]
            del session.evidence["running"]
            session.evidence["kernels"] += 1
            try:
                expected = results(reference, Plan(case.schedule))["out"]
            except Error as error:  # no fault of the device, so it must not end the run
                differences.append({"kernel": case.name, "wrong": True, "software_device": str(error)})
                continue
            if found.tobytes() != expected.tobytes():
                differences.append(_difference(case, found, expected))
    if wrong := [each for each in differences if each["wrong"]]:
        first = wrong[0].get("software_device") or ", ".join(
            f"{k} {v}" for k, v in wrong[0]["examples"][0].items()
        )
        raise Error(
            f"{len(wrong)} of {session.evidence['kernels']} kernels differ from the software device; "
            f"the first is `{wrong[0]['kernel']}`: {first}"
        )
    figures = {"kernels compared": float(session.evidence["kernels"])}
    return figures | ({"of them differ, within tolerance": float(len(differences))} if differences else {})


def _difference(case: Case, found: NDArray[Any], expected: NDArray[Any]) -> dict[str, Any]:
    columns = len(case.probe.results) if case.probe else 1
    found, expected = (each.reshape(-1, columns).view(f"u{each.itemsize}") for each in (found, expected))
    rows = serious = np.flatnonzero((found != expected).any(axis=1))
    if case.probe and case.probe.approximate and case.operands is not None:
        serious = np.flatnonzero(
            _far_apart(case.probe.results[0], case.operands, found[:, 0], expected[:, 0])
        )
    shown = serious if len(serious) else rows

    def words(row: NDArray[Any]) -> str:
        return " ".join(map(hex, row.tolist()))

    examples = [
        {"row": row}
        | ({} if case.operands is None else {"operands": words(case.operands[row])})
        | {"device": words(found[row]), "software": words(expected[row])}
        for row in shown[:: max(len(shown) // EXAMPLES, 1)][:EXAMPLES].tolist()
    ]
    return {
        "kernel": case.name,
        "wrong": bool(len(serious)),
        "rows": len(rows),
        "of": len(found),
        "examples": examples,
    }


def _far_apart(kind: str, operands: NDArray[np.uint64], *sides: NDArray[np.uint64]) -> NDArray[np.bool_]:
    def numbers(words: NDArray[np.uint64]) -> NDArray[np.float64]:
        return words.astype(f"u{np.dtype(_FLOATS[kind]).itemsize}").view(_FLOATS[kind]).astype(np.float64)

    with np.errstate(all="ignore"):
        sizes = np.abs(numbers(operands))
        modest = ((sizes >= MODEST[0]) & (sizes <= MODEST[1])).all(axis=1)
        found, expected = map(numbers, sides)
        far: NDArray[np.bool_] = modest & ~np.isclose(found, expected, TOLERANCE, TOLERANCE, equal_nan=True)
    return far
