"""Under `check=True`: holds what each launch touched against what the plan says of it.

The software device sees only addresses and the waits that were sent. This adds what the image knows: the
effects that graph dispatch and promises rely on, which launches are concurrent branches, and when a temporary
holds nothing.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.device import CheckedDevice, RawFault, Touch, Touched
from wholeprog.image.description import Description
from wholeprog.image.effects import NOT_TEMPORARY, Effects, StorageAccess, passes_at
from wholeprog.image.symbols import Anchor, Role
from wholeprog.plan.effects import Use
from wholeprog.regions.services import GRID_WORKSPACE
from wholeprog.runtime.branches import EndedLaunch, ForkRaces, Piece
from wholeprog.runtime.channel import Channel, Submission
from wholeprog.runtime.faults import Namer
from wholeprog.runtime.loaded import Loaded

Span = tuple[int, int]  # a first address, and the one after the last

_NEEDS = {Touch.LOAD: Use.READS, Touch.STORE: Use.WRITES, Touch.ATOMIC: Use.UPDATES}
_DID = {Touch.LOAD: "read", Touch.STORE: "wrote", Touch.ATOMIC: "atomically updated"}
_MAY = {Use.READS: "read", Use.WRITES: "write", Use.UPDATES: "update"}
_SHOWN_PROMISES = 3


def needs_watching(description: Description) -> bool:
    return bool(description.forks or description.temporaries) or any(
        _is_relied_on(effects, description) for effects in description.effects
    )


def _is_relied_on(effects: Effects, description: Description) -> bool:
    return not effects.anything and (effects.promised or description.dispatch == "graph")


def _temporaries_of(effects: Effects | None) -> set[int]:
    return {each.temporary for each in effects.accesses} - {NOT_TEMPORARY} if effects else set()


class ProgramWatch:
    """What is remembered of one program from submission to submission.

    Attributes:
        exempt: the memory of the launcher and of the loader's services, which any launch may touch.
        lifetimes: for each temporary that is in use: its pass, and the launch and submission that began it.
    """

    def __init__(self, watcher: Watcher, loaded: Loaded) -> None:
        description, self._watcher = loaded.description, watcher
        services = [
            anchor
            for anchor, storage in enumerate(description.storages, Anchor.FIRST_STORAGE)
            if storage.host_reads
            or (storage.role, storage.name) == (Role.MODULE, GRID_WORKSPACE.section.name)
        ]
        own = [
            each
            for anchor, each in loaded.allocations.items()
            if anchor < Anchor.FIRST_STORAGE or anchor in services
        ]
        self.exempt = _merged([(each.address, each.address + each.size) for each in own])
        self.branches = ForkRaces(description.forks)
        self.lifetimes: dict[int, tuple[tuple[int, ...], int, object]] = {}

    def expect(self, submission: Submission, namer: Namer, scalars: Mapping[str, int]) -> None:
        """Watch a submission that has just been made, with the addresses and scalars that it has."""
        self._watcher.add(submission, _Run(self, namer, dict(scalars)))


@dataclass(eq=False)
class _Run:
    """One submission of a watched program."""

    program: ProgramWatch
    namer: Namer
    scalars: Mapping[str, int]
    token: object = field(default_factory=object)

    def starting(self, device: CheckedDevice, ordinal: int) -> None:
        description, lifetimes = self.namer.description, self.program.lifetimes
        if not description.temporaries:
            return
        for number in _temporaries_of(description.effects_of(ordinal)):
            temporary = description.temporaries[number]
            passes = tuple(passes_at(temporary.repeats, ordinal).values())
            last_passes, first_launch, token = lifetimes.get(number, (None, None, None))
            if passes != last_passes or (ordinal == first_launch and token is not self.token):
                lifetimes[number] = passes, ordinal, self.token
                device.mark_unwritten(self._base(temporary.storage) + temporary.offset, temporary.size)

    def ended(self, device: CheckedDevice, ordinal: int, qmd: int, touched: Sequence[Touched]) -> None:
        description = self.namer.description
        effects = description.effects_of(ordinal)
        if effects and _is_relied_on(effects, description):
            for fault in self._false_promises(effects, ordinal, qmd, touched):
                device.report(fault)
        if description.forks:
            party = EndedLaunch(ordinal, qmd, lambda: list(self._pieces(effects, touched)))
            for race in self.program.branches.add(self.token, party, device.unordered_launches):
                device.report(race)

    def _base(self, storage: int) -> int:
        return self.namer.anchors[Anchor.FIRST_STORAGE + storage]

    def _spans(self, effects: Effects, ordinal: int) -> list[tuple[StorageAccess, Span]]:
        passes = {index: np.array([number]) for index, number in passes_at(effects.repeats, ordinal).items()}
        spans = []
        for access in effects.accesses:
            offset = access.start
            if not isinstance(offset, int):
                offset = int(offset.evaluate(passes, self.scalars).item(0))
            start = self._base(access.storage) + offset
            spans.append((access, (start, start + access.size)))
        return spans

    def _false_promises(
        self, effects: Effects, ordinal: int, qmd: int, touched: Sequence[Touched]
    ) -> Iterator[RawFault]:
        """The first stray bytes of each instruction."""
        spans, blamed = self._spans(effects, ordinal), set()
        allowed = {
            use: _merged(
                [*self.program.exempt, *(span for each, span in spans if each.use.value & use.value)]
            )
            for use in (Use.READS, Use.WRITES)
        }
        needed = {touch: [allowed[use] for use in allowed if use in _NEEDS[touch]] for touch in Touch}
        for start, stop, touch, pc in touched:
            for spans_of_use in needed[touch]:
                if (stray := _first_outside(start, stop, spans_of_use)) and pc not in blamed:
                    blamed.add(pc)
                    detail = f"the launch {_DID[touch]} {stray[1] - stray[0]} bytes at {stray[0]:#x}, "
                    yield RawFault(
                        "false-promise", detail + self._promise(spans, stray[0]), qmd, pc, address=stray[0]
                    )

    def _promise(self, spans: list[tuple[StorageAccess, Span]], address: int) -> str:
        """What the launch was allowed to do in the storage that holds an address."""
        description, promises = self.namer.description, []
        for access, (start, stop) in spans:
            storage, base = description.storages[access.storage], self._base(access.storage)
            if base <= address < base + storage.size:
                name = storage.name
                if access.temporary != NOT_TEMPORARY:
                    temporary = description.temporaries[access.temporary]
                    name, base = temporary.name, base + temporary.offset
                promises.append(f"{_MAY[access.use]} bytes {start - base} to {stop - base} of {name!r}")
        if not promises:
            return "which none of its arguments points to; name them with touches=[...]"
        more = ", and more" if len(promises) > _SHOWN_PROMISES else ""
        return (
            f"and it may only {' and '.join(promises[:_SHOWN_PROMISES])}{more}; correct the kernel, the "
            "const of its parameter, or the launch's wp.reads, wp.writes, wp.updates or touches="
        )

    def _pieces(self, effects: Effects | None, touched: Sequence[Touched]) -> Iterator[Piece]:
        """Temporaries that share addresses at different times are told apart by their numbers."""
        temporaries, shared = self.namer.description.temporaries, (0, 0)
        owned = {}
        if temporaries:
            base = self._base(temporaries[0].storage)
            shared = base, base + self.namer.description.storages[temporaries[0].storage].size
            for number in _temporaries_of(effects):
                owned[number] = base + temporaries[number].offset, temporaries[number].size
        for start, stop, touch, pc in touched:
            if shared[0] <= start < shared[1]:
                for number, (first, size) in owned.items():
                    if max(start, first) < min(stop, first + size):
                        yield Piece(number, max(start, first), min(stop, first + size), touch, pc)
            elif _first_outside(start, stop, self.program.exempt):
                yield Piece(NOT_TEMPORARY, start, stop, touch, pc)


class Watcher:
    """Tells each of a device's watched submissions of its own launches."""

    def __init__(self, device: CheckedDevice, channel: Channel) -> None:
        self._device, self._channel = device, channel
        self._runs: deque[tuple[Submission, _Run]] = deque()
        device.on_launch(self._starting)
        device.on_footprint(self._ended)
        channel.after_wait.append(self._forget_ended)

    def add(self, submission: Submission, run: _Run) -> None:
        self._forget_ended()
        self._runs.append((submission, run))

    def _forget_ended(self) -> None:
        while self._runs and self._channel.is_over(self._runs[0][0]):
            self._runs.popleft()

    def _running(self, qmd: int) -> tuple[_Run, int] | None:
        self._forget_ended()
        if not self._runs or self._runs[0][0] is not self._channel.running:
            return None
        run = self._runs[0][1]
        ordinal = run.namer.ordinal_of(qmd)
        return None if ordinal is None else (run, ordinal)

    def _starting(self, qmd: int, _: int) -> None:
        if found := self._running(qmd):
            found[0].starting(self._device, found[1])

    def _ended(self, qmd: int, _: int, ranges: NDArray[Any]) -> None:
        if found := self._running(qmd):
            found[0].ended(self._device, found[1], qmd, ranges.tolist())


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def _first_outside(start: int, stop: int, spans: list[Span]) -> Span | None:
    """The first bytes from `start` to `stop` that are in none of these merged spans."""
    following = bisect_right(spans, (start, 1 << 64))
    if following:
        start = max(start, spans[following - 1][1])
    if start >= stop:
        return None
    return start, min(stop, spans[following][0]) if following < len(spans) else stop
