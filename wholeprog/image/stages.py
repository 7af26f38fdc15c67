"""What a batch's bytes do, read back as stages: the chains of launches that are sent between two waits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

import numpy as np

from wholeprog.encoding import methods
from wholeprog.encoding.gpfifo import ENTRY
from wholeprog.errors import PlanError
from wholeprog.image.control import Feed, FeedLoop
from wholeprog.image.dump import Dump
from wholeprog.image.symbols import Anchor, TableName
from wholeprog.qmd.versions import qmd_version

_QMD_SHIFT = 8


class Turn(Enum):
    """What may happen in a batch besides a launch or a wait."""

    LOOP = auto()  # Entries that are fed once for each pass begin.
    PASS_END = auto()
    REPLAY = auto()  # A pass ends, and the next sends the same QMDs again.
    GUARD = auto()  # An entry points at a guard, which turns launches on or off.
    FRESH_GUARD = auto()  # The same, and it is not fetched until all before it has ended.
    SWITCH_ON = auto()
    QMDS_DROPPED = auto()  # The scheduler forgets the QMDs that it has cached.
    HOST_WAIT = auto()
    RELEASE = auto()


@dataclass(slots=True)
class LaunchStage:
    """Launches that may be on the GPU together. Those of one chain run in order.

    Attributes:
        waited: a wait follows them. Only a batch that is damaged ends without one.
        turns: what happens between their first and that wait; `after` is from the wait to the next launch.
    """

    chains: list[list[int]] = field(default_factory=list)
    waited: bool = False
    turns: tuple[Turn, ...] = ()
    after: tuple[Turn, ...] = ()

    def ordinals(self) -> Iterator[int]:
        return (ordinal for chain in self.chains for ordinal in chain)


class StageReader:
    """Follows GPFIFO entries, methods and QMDs. What is damaged it leaves to the verifier."""

    def __init__(self, dump: Dump) -> None:
        image = dump.image
        self._dump, self.description = dump, image.description
        self._base, self._slot = self.description.anchors[Anchor.QMD], qmd_version(image.target).slot
        addresses = image.qmd_column("dependent0_address").astype(np.int64)
        successors = np.where(
            image.qmd_column("dependent0_enable"), (addresses - self._base) // self._slot, -1
        )
        self._successors: list[int] = successors.tolist()
        self._turns = {
            methods.INVALIDATE_SKED_CACHES.offset: Turn.QMDS_DROPPED,
            methods.SET_GLOBAL_RENDER_ENABLE_C.offset: Turn.SWITCH_ON,
            getattr(methods, image.target.host_wait).offset: Turn.HOST_WAIT,
        }

    def stages(self, number: int, most: float = inf) -> Iterator[LaunchStage]:
        """Those of one batch, up to about `most` launches. A loop that replays its entries is read once."""
        stage = LaunchStage()
        for event in self._events(*self.description.feed_of(number)):
            if isinstance(event, list):
                if (most := most - len(event)) < 0 and stage.chains:
                    break
                if stage.waited:
                    yield stage
                    stage = LaunchStage()
                stage.chains.append(event)
            elif event is None:
                stage.waited = bool(stage.chains)
            elif stage.waited:
                stage.after += (event,)
            elif stage.chains:
                stage.turns += (event,) * (event not in stage.turns)
        if stage.chains:
            yield stage

    def _events(self, feed: Feed, shift: int) -> Iterator[list[int] | Turn | None]:
        """Each chain that is sent and each turn, with None for a wait."""
        for step in feed:
            if not isinstance(step, FeedLoop):
                yield from self._entry_events(step.entry + shift)
                continue
            yield Turn.LOOP
            for entry_shift in step.entry_shifts():
                yield from self._events(step.body, shift + entry_shift)
                yield Turn.PASS_END if step.entry_stride else Turn.REPLAY

    def _entry_events(self, index: int) -> Iterator[list[int] | Turn | None]:
        if self._dump.guard_of(index) is not None:
            entry = int(self._dump.image.table(TableName.GPFIFO).view(np.uint64)[index])
            yield Turn.FRESH_GUARD if ENTRY["SYNC"].decode(entry) else Turn.GUARD
            return
        sent = 0
        try:
            for write in methods.writes(self._dump.segment_words(index)):
                if write.offset == methods.SEND_PCAS_A.offset:
                    sent = write.data << _QMD_SHIFT
                elif write.offset == methods.SEND_SIGNALING_PCAS2_B.offset:
                    if chain := self._chain(sent):
                        yield chain
                elif write.offset == methods.INVALIDATE_SHADER_CACHES.offset:
                    yield None
                elif write.offset == methods.SEM_EXECUTE.offset:
                    if methods.SEM_EXECUTE.layout["RELEASE_WFI"].decode(write.data):
                        yield None
                    yield Turn.RELEASE
                elif write.offset in self._turns:
                    yield self._turns[write.offset]
        except PlanError:
            return

    def _chain(self, address: int) -> list[int]:
        """One that runs in a circle ends at the launch that comes round again."""
        ordinal, rest = divmod(address - self._base, self._slot)
        chain: dict[int, None] = {}
        while not rest and 0 <= ordinal < len(self._successors):
            if ordinal in chain:
                return [*chain, ordinal]
            chain[ordinal], ordinal = None, self._successors[ordinal]
        return list(chain)
