"""Launches that the program posts without waiting for an answer, which is most of what a call costs.

The reply to a launch carries a permit. With it the thread may write the same launch, with any arguments, into
a ring in its own memory. Every call says how far the ring is filled, so what was posted is issued before the
call is answered. Any call but a launch ends all permits, since it may change what a launch means.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, pairwise

import numpy as np
from numpy.typing import NDArray

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.cuda.blocks import Origin
from wholeprog.cuda.host import HostProcess
from wholeprog.cuda.operations import PostedLaunches, QueuedLaunch
from wholeprog.cuda.streams import CudaStream, Streams
from wholeprog.regions.kernel import KernelImage

LETTERS = 4096  # in the ring
LETTER_ARGUMENT_BYTES = 240
LETTER_PARAMETERS = 32

# These two are `Letter` and `Permit` of libcudart.cpp. The ring follows the count of all that were posted.
_LETTER = np.dtype(
    [("permit", np.uint64), ("site", np.uint64), ("arguments", np.uint8, LETTER_ARGUMENT_BYTES)]
)
_PERMIT = struct.Struct("QQ")
_RING_OFFSET = 8
_FEWEST_TOGETHER = 16  # below this, numpy's fixed costs outweigh Python's for each launch


@dataclass(slots=True)
class _Permit:
    """`epoch` is the program's count of the times that it has ended its permits."""

    launch: QueuedLaunch
    stream: CudaStream
    epoch: int
    on_error: Callable[[Status], None]


def fits_a_letter(kernel: KernelImage) -> bool:
    argument_bytes = kernel.bank_extent - kernel.target.bank0.parameters
    return len(kernel.parameters) <= LETTER_PARAMETERS and argument_bytes <= LETTER_ARGUMENT_BYTES


class Mailbox:
    """Our side of one process's ring. Nothing here waits, so the context's lock keeps letters in order."""

    def __init__(self, host: HostProcess, streams: Streams) -> None:
        self._host, self._streams = host, streams
        self._permits: dict[int, _Permit] = {}
        self._numbers = count(1)
        self._taken = self._epoch = 0

    def permit(
        self,
        launch: QueuedLaunch,
        spans: Sequence[range],
        stream: CudaStream,
        epoch: int,
        on_error: Callable[[Status], None],
    ) -> bytes:
        """What to add to the reply to a launch. `spans` are where its parameters lie."""
        number = next(self._numbers)
        self._permits[number] = _Permit(launch, stream, epoch, on_error)
        return _PERMIT.pack(number, len(spans)) + bytes(n for span in spans for n in (span.start, len(span)))

    def collect(self, posted: int, epoch: int) -> None:
        """`posted` letters had been written when a call began, and no later one uses an earlier epoch."""
        if posted > self._taken:
            self._issue(self._read(posted))
        if epoch > self._epoch:
            self._epoch = epoch
            self._permits = {number: each for number, each in self._permits.items() if each.epoch >= epoch}

    def collect_unasked(self) -> None:
        """The count is read twice, because the program may be writing it."""
        with suppress(CudaError):  # the process has ended
            first, second = (self._host.numbers(self._host.greeting.mailbox, 1)[0] for _ in range(2))
            if first == second:
                self.collect(first, self._epoch)

    def _read(self, posted: int) -> NDArray[np.void]:
        letters, start = np.empty(posted - self._taken, _LETTER), self._taken % LETTERS
        ring = self._host.greeting.mailbox + _RING_OFFSET
        for at, part in ((start, letters[: LETTERS - start]), (0, letters[LETTERS - start :])):
            self._host.read_into(ring + at * _LETTER.itemsize, part.view(np.uint8).data)
        self._taken = posted
        return letters

    def _issue(self, letters: NDArray[np.void]) -> None:
        """Each run of letters in one stream is one operation, so a wait for a stream runs no later work."""
        numbers, firsts, kinds = np.unique(letters["permit"], return_index=True, return_inverse=True)
        permits = [self._permits[number] for number in numbers.tolist()]
        launches = [
            replace(each.launch, origin=Origin(each.launch.origin.call, site.tobytes()))
            for each, site in zip(permits, letters["site"][firsts], strict=True)
        ]
        handles = np.array([each.stream.handle for each in permits])[kinds]
        cuts = (np.flatnonzero(np.diff(handles)) + 1).tolist()
        for start, stop in pairwise([0, *cuts, len(letters)]):
            permit = permits[kinds[start]]
            run = PostedLaunches(launches, kinds[start:stop], letters["arguments"][start:stop])
            together = len(run) >= _FEWEST_TOGETHER and not permit.stream.capture
            try:
                for work in [run] if together else map(run.launch, range(len(run))):
                    self._streams.add(permit.stream, work)
            except CudaError as error:  # another thread began a capture while these were posted
                permit.on_error(error.status)
