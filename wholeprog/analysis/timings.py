"""The facts of a profile: when each launch ran, and its sums by kernel, name, batch or launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wholeprog.analysis.cost import Advice, Costs, Estimate, Load, advice_from, costs_of, estimate_from
from wholeprog.analysis.residency import Occupancy, occupancy
from wholeprog.encoding.targets import RESERVED_SHARED_BYTES
from wholeprog.errors import PlanError
from wholeprog.figures import ARITHMETIC, Figures
from wholeprog.image.image import Image
from wholeprog.image.symbols import Role, Storage
from wholeprog.qmd.codec import decode_qmd
from wholeprog.qmd.versions import qmd_version
from wholeprog.validation import checked_integer

GROUPINGS = ("kernel", "name", "batch", "launch")
# What the software device counted for one run of a launch.
COUNTS = np.dtype(
    [
        ("flops", "f8", len(ARITHMETIC)),
        ("bytes", "f8"),
        ("instructions", "f8"),
        ("bank_conflicts", "f8"),
        ("grid", "f8", 3),
    ]
)

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Row:
    """Every run of one kernel, launch name, batch name or launch.

    Attributes:
        seconds: of all the runs together; `shortest` and `longest` are of single launches.
        share: of the profile's time.
        launch: the ordinal of the longest run. `kernel`, `grid`, `block` and `occupancy` are that launch's.
        estimate: for all the runs together. None without counters.
        bank_conflicts: in shared memory, over all the runs. None without counters.
    """

    name: str
    runs: int
    seconds: float
    share: float
    shortest: float
    longest: float
    launch: int
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    occupancy: Occupancy
    estimate: Estimate | None
    bank_conflicts: int | None = None


class Groups(NamedTuple):
    """`keys` has each timed launch's group. `ranking` has the groups that ran, the costliest first."""

    keys: Integers
    ranking: Integers
    name_of: Callable[[int], str]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TimedRun:
    """When each launch of a run started and ended, and what it did. `Profile` adds the reports.

    Each launch waited for the last, so the total is not a production time.

    Attributes:
        modelled: the times come from the software device's model, not from a clock.
        launches: a record for each run of a launch, in order: `launch` (its ordinal), `batch` (the GPFIFO
            index), and `start` and `end` in nanoseconds, with the launches laid end to end from 0.
        untimed: how many more launches ran, in batches that are not profiled.
    """

    image: Image
    device: str
    modelled: bool
    figures: Figures
    launches: NDArray[Any]
    untimed: int
    _counts: NDArray[Any] | None
    _groupings: dict[str, Groups] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<profile of {len(self.launches)} launches on {self.device}>"

    @property
    def seconds(self) -> float:
        return int(self.launches["end"][-1]) / 1e9

    @property
    def estimate(self) -> Estimate | None:
        """For all the timed launches. None without counters."""
        return self._costs and estimate_from(self._costs.summed(), self.figures)

    def with_figures(self, figures: Figures) -> Self:
        """The same times and counters, held against other figures."""
        if not isinstance(figures, Figures):
            raise PlanError(f"figures come from analysis.figures, and were given as {figures!r}")
        return replace(self, figures=figures)

    def by(self, grouping: str, top: int | None = None) -> list[Row]:
        """Sums by "kernel", "name", "batch" or "launch": the `top` costliest, or all, the costliest first."""
        groups = self._groups(grouping)
        chosen = groups.ranking[: None if top is None else checked_integer(top, "the number of rows", 0)]
        places = np.full(groups.keys.max() + 1, -1)
        places[chosen] = np.arange(len(chosen))
        members = np.flatnonzero(places[groups.keys] >= 0)
        rows, lengths = places[groups.keys[members]], self._lengths[members]

        # Sorted by row, then longest first, each row's runs lie between two bounds.
        order = members[np.lexsort((-lengths, rows))]
        bounds = np.cumsum([0, *np.bincount(rows)]).tolist()
        return [
            self._row(groups.name_of(key), order[start:stop])
            for key, start, stop in zip(chosen.tolist(), bounds, bounds[1:], strict=False)
        ]

    def advise(self, transfer_bytes: float | None = None) -> Advice:
        """CPU or GPU, for this work? By default each of the image's buffers, scratch aside, crosses once."""
        if self._costs is None:
            raise PlanError("advice needs counters, and this profile was taken without them")
        if transfer_bytes is None:
            transfer_bytes = sum(buffer.size for buffer in self._buffers)
        return advice_from(self._costs.summed(), self.figures, transfer_bytes)

    @cached_property
    def _lengths(self) -> Integers:
        lengths: Integers = self.launches["end"] - self.launches["start"]
        return lengths

    @cached_property
    def _load(self) -> Load | None:
        if (counts := self._counts) is None:
            return None
        blocks = np.maximum(counts["grid"].prod(axis=1), 1)
        return Load(counts["flops"], counts["bytes"], counts["instructions"], blocks)

    @cached_property
    def _costs(self) -> Costs | None:
        return self._load and costs_of(self._load, self.figures)

    @cached_property
    def _label_numbers(self) -> Integers:
        return np.asarray(self.image.description.label_numbers()[self.launches["launch"]], np.int64)

    @property
    def _buffers(self) -> list[Storage]:
        return [each for each in self.image.description.storages if each.role in (Role.BUFFER, Role.INPUT)]

    def _groups(self, grouping: str) -> Groups:
        if grouping not in GROUPINGS:
            raise PlanError(f"unknown grouping {grouping!r}; it is one of {', '.join(GROUPINGS)}")
        if grouping not in self._groupings:
            keys, name_of = self._keys(grouping)
            ran, totals = np.flatnonzero(np.bincount(keys)), np.bincount(keys, self._lengths)
            self._groupings[grouping] = Groups(keys, ran[np.argsort(-totals[ran], kind="stable")], name_of)
        return self._groupings[grouping]

    def _keys(self, grouping: str) -> tuple[Integers, Callable[[int], str]]:
        description = self.image.description
        if grouping == "launch":
            return self.launches["launch"], lambda ordinal: description.label_of(ordinal).source
        if grouping == "kernel":
            kernels = np.array([label.kernel for label in description.labels], np.int64)
            return kernels[self._label_numbers], lambda key: description.kernels[key].name
        if grouping == "name":
            names, numbers = _numbered([label.source for label in description.labels])
            return numbers[self._label_numbers], names.__getitem__
        numbers = np.zeros(description.batch_count, np.int64)
        for number, entries in enumerate(description.entries_by_name.values()):
            numbers[entries] = number
        return numbers[self.launches["batch"]], list(description.entries_by_name).__getitem__

    def _row(self, name: str, runs: Integers) -> Row:
        """`runs` are positions in `launches`, the longest first."""
        description, target, lengths = self.image.description, self.image.target, self._lengths[runs]
        ordinal = int(self.launches["launch"][runs[0]])
        launch = decode_qmd(self.image.qmd[ordinal * qmd_version(target).slot :], target)
        sums = self._costs and Costs(*(column[runs] for column in self._costs)).summed()
        seconds = int(lengths.sum()) / 1e9
        # A grid that is worked out during the run is not in the image's QMD.
        counts = self._counts
        width, height, depth = launch.grid if counts is None else map(int, counts["grid"][runs[0]])
        return Row(
            name=name,
            runs=len(runs),
            seconds=seconds,
            share=seconds / self.seconds if self.seconds else 0.0,
            shortest=int(lengths[-1]) / 1e9,
            longest=int(lengths[0]) / 1e9,
            launch=ordinal,
            kernel=description.kernels[description.labels[self._label_numbers[runs[0]]].kernel].name,
            grid=(width, height, depth),
            block=launch.block,
            occupancy=occupancy(
                target,
                threads=prod(launch.block),
                registers=launch.registers,
                shared_bytes=max(launch.shared_bytes - RESERVED_SHARED_BYTES, 0),
                barriers=launch.barriers,
            ),
            estimate=sums and estimate_from(sums, self.figures),
            bank_conflicts=None if counts is None else int(counts["bank_conflicts"][runs].sum()),
        )


def _numbered(names: Sequence[str]) -> tuple[list[str], Integers]:
    """The different names, and each name's place among them."""
    places: dict[str, int] = {}
    numbers = [places.setdefault(name, len(places)) for name in names]
    return list(places), np.array(numbers, np.int64)
