"""Timing a call's candidates on a device, and the stored table of the winners."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wholeprog.compiler.sources import read_file
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels import stored
from wholeprog.kernels.registry import request_and_candidates
from wholeprog.kernels.selection import KernelRequest, setting, tuned_winner
from wholeprog.validation import checked_integer

if TYPE_CHECKING:
    from wholeprog.runtime.device import Device

_FORMAT = stored.StoredFormat("wholeprog tuning table", version=1)


@dataclass(frozen=True)
class Fingerprint:
    """What makes one device's times stand for another's. A modelled device never equals a real one."""

    kind: str
    name: str
    target: str
    sm_count: int
    modelled: bool

    @classmethod
    def of(cls, device: Device) -> Fingerprint:
        if not hasattr(device, "facts"):
            raise PlanError(f"tuning is for a device from wp.open_device, not {device!r}")
        facts = device.facts
        return cls(facts.kind, facts.name, facts.target.name, facts.sm_count, facts.modelled)


@dataclass(frozen=True)
class Winner:
    """The fastest entry for one request on one device.

    Attributes:
        nanoseconds: each candidate's time; modelled if `device.modelled`.
    """

    device: Fingerprint
    operation: str
    dtype: str
    shape: tuple[int, ...]
    traits: tuple[str, ...]
    entry: str
    nanoseconds: Mapping[str, int]


_Key = tuple[Fingerprint, str, str, tuple[int, ...], tuple[str, ...]]


def _key(device: Fingerprint, request: KernelRequest) -> _Key:
    return device, request.operation, request.dtype.name, tuple(request.sizes.values()), request.traits


class TuningTable:
    """Winners by device and request. Iterating gives them."""

    def __init__(self) -> None:
        self._winners: dict[_Key, Winner] = {}

    def __iter__(self) -> Iterator[Winner]:
        return iter(self._winners.values())

    def __len__(self) -> int:
        return len(self._winners)

    def tune(
        self,
        device: Device,
        function: Callable[..., Schedule],
        /,
        *operands: Any,
        inputs: Mapping[str, Any] | None = None,
        repeats: int = 5,
        **options: Any,
    ) -> Winner:
        """Time each candidate of `function(*operands, **options)`, and keep the fastest.

        Args:
            inputs: contents for buffers and values for scalars, as in `wp.run`.
            repeats: a GPU's time is the best of this many runs, after one to warm up.
        """
        fingerprint = Fingerprint.of(device)
        repeats = checked_integer(repeats, "repeats", 1)
        request, schedules = request_and_candidates(function, operands, options)
        times = {name: _time(device, schedule, inputs or {}, repeats) for name, schedule in schedules.items()}
        key = _key(fingerprint, request)
        self._winners[key] = Winner(*key, min(times, key=times.__getitem__), times)
        return self._winners[key]

    def applied_to(self, device: Device) -> AbstractContextManager[None]:
        """Inside `with table.applied_to(device):`, calls and `select` take this device's winners."""
        fingerprint = Fingerprint.of(device)

        def winning_entry(request: KernelRequest) -> str | None:
            winner = self._winners.get(_key(fingerprint, request))
            return winner.entry if winner else None

        return setting(tuned_winner, winning_entry)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, with the winners of every device."""
        text = json.dumps(_FORMAT.document(winners=[asdict(winner) for winner in self]), indent=1)
        stored.write(path, text.encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TuningTable:
        """A saved table. Winners that name no present entry are kept, and never chosen."""
        table = cls()
        with _FORMAT.reading(path):
            for fields in _FORMAT.parsed(read_file(Path(path)))["winners"]:
                winner = _winner_from(fields)
                table._winners[winner.device, winner.operation, winner.dtype, winner.shape, winner.traits] = (
                    winner
                )
        return table


def _winner_from(fields: Any) -> Winner:
    device = stored.typed(fields["device"], kind=str, name=str, target=str, sm_count=int, modelled=bool)
    operation, dtype, shape, traits, entry, nanoseconds = stored.typed(
        fields, operation=str, dtype=str, shape=list, traits=list, entry=str, nanoseconds=dict
    )
    return Winner(Fingerprint(*device), operation, dtype, tuple(shape), tuple(traits), entry, nanoseconds)


def _time(device: Device, schedule: Schedule, inputs: Mapping[str, Any], repeats: int) -> int:
    """The nanoseconds of a schedule's launches, from a profiled submission."""
    if not schedule.launch_count:
        return 0
    with device.load(Plan(schedule).profiled().realize(device.target)) as program:
        program.update(inputs)
        if device.facts.modelled:  # a model gives the same answer each time
            repeats = 1
        else:
            program.run()
        profiles = (program.profile() for _ in range(repeats))
        return min(int((timings["end"] - timings["start"]).sum()) for timings in profiles)
