"""The channel: walks the ring's segments and executes their methods."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

from wholeprog.encoding import gpfifo, methods
from wholeprog.encoding.methods import METHODS, Method, PcasAction, SemaphoreOperation
from wholeprog.encoding.targets import LOCAL_WINDOW_BYTES
from wholeprog.errors import PlanError
from wholeprog.simulator.commands.compute import ComputeEngine
from wholeprog.simulator.commands.prefetch import Prefetcher
from wholeprog.simulator.commands.uploads import Upload
from wholeprog.simulator.engine.faults import Kind, faulted
from wholeprog.simulator.engine.launches import NO_WINDOW, EngineState

# Executes one data word. If that takes time, it returns a generator, which yields when the slice is over.
Action: TypeAlias = Callable[[int], Iterator[None] | None]

ACQUIRE_PATIENCE = 20.0  # seconds for the host to write a semaphore that the channel waits on
_INSTRUCTION_CACHE = methods.INVALIDATE_SHADER_CACHES.layout["INSTRUCTION"].mask
_SYNC = gpfifo.ENTRY["SYNC"].mask
_SCHEDULING = {
    PcasAction.SCHEDULE,
    PcasAction.INVALIDATE_COPY_SCHEDULE,
    PcasAction.PREFETCH_SCHEDULE,
    PcasAction.INVALIDATE_PREFETCH_COPY_SCHEDULE,
}
_ACQUIRES: dict[int, Callable[[int, int, int], bool]] = {
    SemaphoreOperation.ACQUIRE: lambda value, payload, modulus: value == payload,
    SemaphoreOperation.ACQ_STRICT_GEQ: lambda value, payload, modulus: value >= payload,
    SemaphoreOperation.ACQ_CIRC_GEQ: lambda value, payload, modulus: (
        (value - payload) % modulus < modulus // 2
    ),
    SemaphoreOperation.ACQ_AND: lambda value, payload, modulus: value & payload != 0,
    SemaphoreOperation.ACQ_NOR: lambda value, payload, modulus: value | payload != modulus - 1,
}
_ENGINE_STATE = {
    "shared_window": methods.SET_SHADER_SHARED_MEMORY_WINDOW_A,
    "local_window": methods.SET_SHADER_LOCAL_MEMORY_WINDOW_A,
    "local_backing": methods.SET_SHADER_LOCAL_MEMORY_A,
    "local_bytes_per_tpc": methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A,
}


class _Header(NamedTuple):
    """What a header does with each of its words. The last `inline` of them go to an upload, in one piece."""

    actions: list[Action]
    immediate: int | None
    inline: int


class ChannelReader:
    """`put` is the host's index in the ring, and `get` the channel's."""

    def __init__(self, engine: ComputeEngine, ring: memoryview) -> None:
        self.engine, self._ring = engine, ring
        self.put = self.get = 0
        self._loader, self._target = engine.loader, engine.loader.target
        self._loader.set_state(EngineState())
        self._latched: dict[int, int] = {}  # the last word sent to each method that only holds one
        self._latches_changed = False
        self._bound: set[int] = set()  # subchannels
        self._qmd: int | None = None
        self._enabled = True  # launches are dropped while this is false
        self._upload: Upload | None = None
        self._prefetcher = Prefetcher(self._loader.memory, ring)
        self._headers: dict[int, _Header] = {}
        self._actions: dict[Method, Action] = {
            methods.SEM_EXECUTE: self._execute_semaphore,
            methods.WFI: self._catch_up,
            methods.SET_REFERENCE: self._catch_up,
            methods.INVALIDATE_SKED_CACHES: lambda data: engine.qmds.invalidate(),
            methods.SET_GLOBAL_RENDER_ENABLE_C: self._enable,
            methods.LAUNCH_DMA: self._start_upload,
            methods.LOAD_INLINE_DATA: lambda data: self._feed_upload(memoryview(data.to_bytes(4, "little"))),
            methods.WAIT_FOR_IDLE: self._wait,
            methods.INVALIDATE_SHADER_CACHES: self._invalidate_and_wait,
            methods.INVALIDATE_SHADER_CACHES_NO_WFI: self._invalidate,
            methods.SET_SPA_VERSION: self._check_spa_version,
            methods.SEND_PCAS_A: self._name_qmd,
            methods.SEND_SIGNALING_PCAS2_B: self._send_qmd,
            methods.SET_REPORT_SEMAPHORE_D: self._report_semaphore,
        }

    def work(self) -> Generator[None]:
        """Never ends. Yields when the engine's slice is over or only the host can act."""
        while True:
            while self.get != self.put:
                index, self.get = self.get, (self.get + 1) % len(self._ring)
                yield from self._walk(index)
            yield from self.engine.drain()
            if self.engine.announced:  # the host may have seen it before it submits more
                self.engine.order_all()
            if self.get == self.put:
                yield

    def _walk(self, index: int) -> Iterator[None]:
        entry = self._ring[index]
        address, size = gpfifo.segment_of(entry)
        if index in self._prefetcher:
            if entry & _SYNC:
                yield from self.engine.drain()  # nothing orders them, but what they write must show
            self._prefetcher.check(index, address)
        if size == 0:
            if opcode := gpfifo.ENTRY["GET_HI"].decode(entry):
                raise faulted(Kind.BAD_PUSHBUFFER, f"the ring has a control entry with opcode {opcode}")
            return
        segment = self._loader.memory.view(address, size)
        if segment is None:
            detail = f"the pushbuffer segment of {size} bytes at {address:#x} is not in mapped memory"
            raise faulted(Kind.BAD_PUSHBUFFER, detail, address=address)
        words, position, end, headers = segment.cast("I"), 0, size // 4, self._headers
        series, naming = self.engine.series, [self._name_qmd]
        while position < end:
            header = words[position]
            if header not in headers:
                if (decoded := self._decode_header(header, address + 4 * position)) is None:
                    break
                headers[header] = decoded
            actions, immediate, inline = headers[header]
            if series.promising and actions == naming and (taken := self._send_series(words[position:end])):
                position += taken
                yield from self._wait()
                if time.monotonic() > self.engine.deadline:
                    yield
                continue
            position += 1
            if immediate is None and position + len(actions) + inline > end:
                detail = f"the header at {address + 4 * position - 4:#x} sends words past its segment's end"
                raise faulted(Kind.BAD_PUSHBUFFER, detail)
            for action in actions:
                if immediate is None:
                    waiting = action(words[position])
                    position += 1
                else:
                    waiting = action(immediate)
                if waiting:
                    yield from waiting
            if inline:
                self._feed_upload(words[position : position + inline])
                position += inline
        if time.monotonic() > self.engine.deadline:
            yield

    def _send_series(self, words: memoryview) -> int:
        """If the words name a QMD, send it and wait, offer the engine all such. Gives the words taken."""
        position, sent = 0, []
        for _ in range(3):
            header = self._headers.get(words[position]) if position + 1 < len(words) else None
            if header is None or len(header.actions) != 1:
                return 0
            sent.append(
                (header.actions[0], words[position + 1] if header.immediate is None else header.immediate)
            )
            position += 1 + (header.immediate is None)
        _, (send, action), (wait, caches) = sent
        only_waits = wait == self._wait or (
            wait == self._invalidate_and_wait and not caches & _INSTRUCTION_CACHE
        )
        plain = self._headers[words[0]].immediate is None and self._enabled and not self._latches_changed
        if not (plain and send == self._send_qmd and action in _SCHEDULING and only_waits):
            return 0
        self._prefetcher.read_ahead(self.get, self.put)
        if count := self.engine.send_series(words, position):
            self._name_qmd(words[(count - 1) * position + 1])
        return count * position

    def _decode_header(self, header: int, address: int) -> _Header | None:
        try:
            sending = methods.decode_header(header)
        except PlanError as error:
            raise faulted(Kind.BAD_PUSHBUFFER, f"the word at {address:#x}, {error}") from None
        if sending is None:
            return None
        subchannel, offsets, immediate = sending
        actions = {offset: self._action_for(offset, subchannel) for offset in dict.fromkeys(offsets)}
        in_bulk = immediate is None and offsets[-1:] == (methods.LOAD_INLINE_DATA.offset,)
        inline = offsets.count(offsets[-1]) if in_bulk else 0
        return _Header([actions[offset] for offset in offsets[: len(offsets) - inline]], immediate, inline)

    def _action_for(self, offset: int, subchannel: int) -> Action:
        if (method := METHODS.get(offset)) is None:
            raise faulted(Kind.BAD_METHOD, f"method {offset:#06x} is unknown to the software device")
        if method is methods.SET_OBJECT:
            return partial(self._bind, subchannel)
        if offset >= methods.FIRST_ENGINE_METHOD and subchannel not in self._bound:
            raise faulted(
                Kind.BAD_CLASS, f"{method.name} was sent to subchannel {subchannel}, which has no class"
            )
        return self._actions.get(method) or partial(self._latch, method)

    def _latch(self, method: Method, data: int) -> None:
        if self._latched.get(method.offset) != data:
            if data & ~method.layout.mask:
                _fields(method, data)  # which refuses it
            self._latched[method.offset] = data
            self._latches_changed |= method.offset >= methods.FIRST_ENGINE_METHOD

    def _pair(self, high: int, low: int) -> int:
        return self._latched.get(high, 0) << 32 | self._latched.get(low, 0)

    def _bind(self, subchannel: int, data: int) -> None:
        if (given := methods.SET_OBJECT.layout["NVCLASS"].decode(data)) != self._target.compute_class:
            detail = (
                f"SET_OBJECT names class {given:#x}, and {self._target}'s is {self._target.compute_class:#x}"
            )
            raise faulted(Kind.BAD_CLASS, detail)
        self._bound.add(subchannel)

    def _check_spa_version(self, data: int) -> None:
        if data != self._target.spa_version:
            detail = (
                f"SET_SPA_VERSION is {data:#06x}, and {self._target}'s is {self._target.spa_version:#06x}"
            )
            raise faulted(Kind.BAD_CLASS, detail)

    def _wait(self, data: int = 0) -> Iterator[None]:
        yield from self.engine.drain()
        self.engine.order_all()

    def _catch_up(self, data: int = 0) -> Iterator[None]:
        """The waits of the compute class hold up the engine. This one holds up the channel too."""
        yield from self._wait()
        self._prefetcher.caught_up()

    def _enable(self, data: int) -> None:
        if data not in (0, 1):
            raise faulted(Kind.BAD_METHOD, f"the software device does not implement render mode {data}")
        self._enabled = bool(data)

    def _start_upload(self, data: int) -> None:
        if self._upload:
            raise faulted(Kind.BAD_METHOD, "an upload was started before the last had all its words")
        self._upload = Upload(self._loader.memory, self._latched, _fields(methods.LAUNCH_DMA, data))
        self._prefetcher.read_ahead(self.get, self.put)

    def _feed_upload(self, words: memoryview) -> None:
        if self._upload is None:
            raise faulted(Kind.BAD_METHOD, "inline data was sent before LAUNCH_DMA")
        if self._upload.take(words):
            self.engine.qmds.written(self._upload.address, self._upload.extent)
            self._upload = None

    def _invalidate(self, data: int) -> None:
        self._loader.invalidations += data & _INSTRUCTION_CACHE

    def _invalidate_and_wait(self, data: int) -> Iterator[None]:
        self._invalidate(data)
        return self._wait()

    def _name_qmd(self, data: int) -> None:
        self._qmd = data << 8

    def _send_qmd(self, data: int) -> Iterator[None] | None:
        if data not in _SCHEDULING:
            if data not in tuple(PcasAction):
                raise faulted(
                    Kind.BAD_METHOD, f"the software device does not implement PCAS action {data:#x}"
                )
            return None
        if self._qmd is None:
            raise faulted(Kind.BAD_METHOD, "a launch was scheduled before SEND_PCAS_A named a QMD")
        if not self._enabled:
            return None
        if self._latches_changed:
            self._update_engine_state()
        self._prefetcher.read_ahead(self.get, self.put)
        return self.engine.send(self._qmd)

    def _update_engine_state(self) -> None:
        self._latches_changed = False
        pairs = {name: (upper.offset, upper.offset + 4) for name, upper in _ENGINE_STATE.items()}
        state = EngineState(
            **{name: self._pair(*pair) for name, pair in pairs.items() if pair[1] in self._latched}
        )
        if (
            state.local_window != NO_WINDOW
            and abs(state.local_window - state.shared_window) < LOCAL_WINDOW_BYTES
        ):
            raise faulted(
                Kind.BAD_METHOD, f"the shared and local windows overlap, at {state.local_window:#x}"
            )
        self._loader.set_state(state)

    def _execute_semaphore(self, data: int) -> Iterator[None]:
        fields = _fields(methods.SEM_EXECUTE, data)
        address = self._pair(methods.SEM_ADDR_HI.offset, methods.SEM_ADDR_LO.offset)
        payload = self._pair(methods.SEM_PAYLOAD_HI.offset, methods.SEM_PAYLOAD_LO.offset)
        operation, size = fields["OPERATION"], 8 if fields["PAYLOAD_SIZE"] else 4
        if operation in _ACQUIRES:
            yield from self._acquire(_ACQUIRES[operation], address, payload, size)
            return
        if operation != SemaphoreOperation.RELEASE:
            raise faulted(
                Kind.BAD_METHOD, f"the software device does not implement semaphore operation {operation}"
            )
        if fields["RELEASE_WFI"]:
            yield from self._catch_up()
        self.engine.write_semaphore(address, payload, size, stamped=bool(fields["RELEASE_TIMESTAMP"]))

    def _acquire(
        self, test: Callable[[int, int, int], bool], address: int, payload: int, size: int
    ) -> Iterator[None]:
        def passes() -> bool:
            modulus = 1 << 8 * size
            return test(
                int.from_bytes(self.engine.semaphore(address, size), "little"), payload % modulus, modulus
            )

        if not passes():
            yield from self._wait()  # a launch may write it
        elif self.engine.announced and not self.engine.busy:
            self.engine.order_all()
        deadline = time.monotonic() + ACQUIRE_PATIENCE
        while not passes():
            if time.monotonic() > deadline:
                detail = f"the semaphore at {address:#x} lacks {payload:#x} after {ACQUIRE_PATIENCE:g} s"
                raise faulted(Kind.DEADLOCK, detail, address=address)
            yield

    def _report_semaphore(self, data: int) -> Iterator[None]:
        """Its write follows the launches before it. Nothing says that later ones wait."""
        fields = _fields(methods.SET_REPORT_SEMAPHORE_D, data)
        if fields["OPERATION"] or fields["REDUCTION_ENABLE"]:
            raise faulted(
                Kind.BAD_METHOD, "of SET_REPORT_SEMAPHORE_D, the software device implements plain releases"
            )
        yield from self.engine.drain()
        address = self._pair(methods.SET_REPORT_SEMAPHORE_A.offset, methods.SET_REPORT_SEMAPHORE_B.offset)
        payload = self._latched.get(methods.SET_REPORT_SEMAPHORE_C.offset, 0)
        self.engine.write_semaphore(address, payload, 4, stamped=not fields["STRUCTURE_SIZE"])
        self.engine.announced = True


@lru_cache(maxsize=256)
def _fields(method: Method, data: int) -> Mapping[str, int]:
    if stray := data & ~method.layout.mask:
        raise faulted(
            Kind.BAD_METHOD, f"{method.name} was sent {data:#x}, whose bits {stray:#x} are in no field"
        )
    return method.layout.unpack(data)
