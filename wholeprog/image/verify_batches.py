"""The verifier's checks of GPFIFO entries and of the methods that they point at."""

from __future__ import annotations

from collections.abc import Iterator

from wholeprog.encoding import methods
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.errors import PlanError
from wholeprog.image.batch_order import BatchOrder
from wholeprog.image.dependencies import Dependencies
from wholeprog.image.dump import Dump
from wholeprog.image.stages import StageReader
from wholeprog.image.symbols import Anchor
from wholeprog.image.verify_order import order_problems
from wholeprog.qmd.versions import qmd_version

_Found = tuple[str, str, str]  # the check, which rule of it, and a message


def batch_problems(dump: Dump) -> Iterator[tuple[str, str, str, int]]:
    """For each rule that is broken: its check, the first batch that breaks it, a message and how many do."""
    first: dict[str, tuple[str, str, str]] = {}
    counts: dict[str, int] = {}
    checker = _Segments(dump)
    for number in range(dump.image.description.batch_count):
        broken: dict[str, _Found] = {}
        for found in checker.check(number):
            broken.setdefault(found[1], found)
        for check, rule, message in broken.values():
            name = dump.image.description.batch_at(number)[0].name
            first.setdefault(rule, (check, f"batch {number} ({name})", message))
            counts[rule] = counts.get(rule, 0) + 1
    return ((*first[rule], count) for rule, count in counts.items())


class _Segments:
    def __init__(self, dump: Dump) -> None:
        self._dump, self._description = dump, dump.image.description
        self._anchors, self._slot = self._description.anchors, qmd_version(dump.image.target).slot
        self._free_from, self._class = self._anchors[Anchor.PUSHBUFFER], dump.image.target.compute_class
        self._stages, self._dependencies = StageReader(dump), Dependencies(self._description)

    def check(self, number: int) -> Iterator[_Found]:
        state: dict[methods.Method, int] = {}
        for segment in self._dump.segments_of(number):
            if (guard := self._dump.guard_of(segment.entry)) is None:
                yield from self._segment(segment.entry, state)
            elif (guard, self._dump.segment_place(segment.entry)[1]) != (segment.guard, SEMAPHORE_BYTES):
                yield (
                    "address",
                    "guard",
                    f"entry {segment.entry} points among the semaphores, and not at its guard",
                )
        upper, lower = (
            state.get(each, 0)
            for each in (methods.SET_SHADER_LOCAL_MEMORY_A, methods.SET_SHADER_LOCAL_MEMORY_B)
        )
        backing, wanted = (upper << 32) | lower, self._anchors[Anchor.LOCAL_MEMORY]
        if backing != wanted:
            yield "address", "local", f"it puts local memory at {backing:#x}, not at {wanted:#x}"
        order = BatchOrder(self._stages, self._dependencies, number)
        if order.launches_what_is_listed():
            yield from (("order", f"order: {rule}", message) for rule, message in order_problems(order))
        else:
            yield "method", "launches", "it does not launch the ordinals that the image lists for it"

    def _segment(self, index: int, state: dict[methods.Method, int]) -> Iterator[_Found]:
        address, size = self._dump.segment_place(index)
        data = self._dump.segment_bytes(index)
        if not size or len(data) != size:
            yield (
                "address",
                "entry",
                f"its GPFIFO entry, {size} bytes at {address:#x}, is not within the pushbuffer",
            )
            return
        if address < self._free_from:
            yield "overlap", "order", f"it starts at {address:#x}, before the batch before it ends"
        self._free_from = address + size
        try:
            yield from self._methods(data.cast("I"), state)
        except PlanError as error:
            yield "method", "header", str(error)

    def _methods(self, words: memoryview, state: dict[methods.Method, int]) -> Iterator[_Found]:
        for write in methods.writes(words):
            method = methods.METHODS.get(write.offset)
            if method is None or (
                write.offset >= methods.FIRST_ENGINE_METHOD and write.subchannel != method.subchannel
            ):
                yield (
                    "method",
                    "unknown",
                    f"word {write.position} goes to unknown method {write.subchannel}:{write.offset:#06x}",
                )
                continue
            if write.data & ~method.layout.mask:
                yield "method", "bits", f"{method.name} is {write.data:#x}, which sets bits of no field"
            state[method] = write.data
            if method is methods.SET_OBJECT and write.data != self._class:
                yield (
                    "method",
                    "class",
                    f"it binds class {write.data:#x}, not the target's {self._class:#x}",
                )
            elif method is methods.SEM_EXECUTE:
                yield from self._semaphore(
                    (state.get(methods.SEM_ADDR_HI, 0) << 32) | state.get(methods.SEM_ADDR_LO, 0)
                )
            elif method is methods.SEND_SIGNALING_PCAS2_B:
                address = state.get(methods.SEND_PCAS_A, 0) << 8
                ordinal, rest = divmod(address - self._anchors[Anchor.QMD], self._slot)
                if rest or not 0 <= ordinal < self._description.launch_count:
                    yield (
                        "address",
                        "qmd",
                        f"word {write.position} schedules {address:#x}, which is no QMD of the table",
                    )

    def _semaphore(self, address: int) -> Iterator[_Found]:
        offset = address - self._anchors[Anchor.SEMAPHORES]
        if address % SEMAPHORE_BYTES:
            yield "alignment", "semaphore alignment", f"the semaphore at {address:#x} is not 16-byte aligned"
        if not 0 <= offset <= self._description.semaphore_bytes - SEMAPHORE_BYTES:
            yield "address", "semaphore", f"the semaphore at {address:#x} lies outside the image's semaphores"
