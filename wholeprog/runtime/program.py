"""An image that is loaded on a device."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from wholeprog.device import Counters, DeviceFacts, RawDevice, RawFault
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.encoding.targets import Target
from wholeprog.errors import DeviceError, DeviceFault, PlanError, PlanWarning
from wholeprog.image.image import Image
from wholeprog.image.loadable import check_loadable
from wholeprog.image.symbols import Anchor, Role, VariableSymbol
from wholeprog.runtime.arrays import DeviceArray
from wholeprog.runtime.channel import Channel, Submission, Submittable, Uses, checked_timeout
from wholeprog.runtime.faults import Namer
from wholeprog.runtime.feeding import Feeder
from wholeprog.runtime.footprints import ProgramWatch
from wholeprog.runtime.loaded import Loaded
from wholeprog.runtime.loading import bound_arrays
from wholeprog.runtime.printf import FailureLog
from wholeprog.runtime.scalars import Scalars
from wholeprog.validation import checked_integer

# What `Program.profile` returns for each launch that ran. Times are nanoseconds on the device's clock.
TIMING = np.dtype([("launch", np.int64), ("batch", np.int64), ("start", np.int64), ("end", np.int64)])
_REMEMBERED_SELECTIONS = 4096


class ProgramHost(Protocol):
    """What a program asks of the `Device` that it is loaded on."""

    @property
    def facts(self) -> DeviceFacts: ...

    @property
    def target(self) -> Target: ...

    @property
    def raw(self) -> RawDevice: ...

    @property
    def channel(self) -> Channel: ...

    def synchronize(self) -> None: ...

    def collect(self) -> None: ...


@dataclass(frozen=True, slots=True)
class _Selection:
    """Ring entries, with the GPFIFO indices of those that are batches and the memory that they may touch."""

    entries: Sequence[int]
    indices: list[int]
    namer: Namer
    uses: Uses

    def name_fault(self, fault: RawFault, finished: int) -> DeviceFault:
        return self.namer.fault(fault, self.indices, finished - (len(self.entries) - len(self.indices)))


class Program:
    """Run it again and again, with no planning. `Device.load` makes one; iterating gives its buffers' names.

    `program[name]` is a buffer, a scalar, or a module's `__device__` or `__constant__` variable. Where two
    modules have a variable of one name, `"kernel:name"` tells them apart.
    """

    def __init__(
        self, device: ProgramHost, image: Image, loaded: Loaded, bound: set[str], watch: ProgramWatch | None
    ) -> None:
        self._watch = watch
        self._plain = watch is None and not image.description.feeds  # a submission is just ring entries
        self.device, self.image = device, image
        self._description = description = image.description
        self._channel, self._patches = device.channel, loaded.patches
        self._loaded: Loaded | None = loaded
        self._namer = Namer(description, tuple(loaded.anchors), FailureLog.of(loaded))
        self._scalars = Scalars(description, loaded)
        loaded.forget_tables()
        self._buffers = {
            storage.name: number
            for number, storage in enumerate(description.storages)
            if storage.role != Role.MODULE
        }
        self._bound = bound
        self._unchecked = set(self._buffers) | set(self._scalars.dtypes)  # names that may still be unset
        self._selections: dict[tuple[str | None, int | None], _Selection] = {}
        self._ready = False  # nothing is unset, and the patches hold the present scalars and addresses

    def __repr__(self) -> str:
        return f"<program of {self.image.launch_count} launches on {self.device!r}>"

    def __iter__(self) -> Iterator[str]:
        storages = self._description.storages
        return (name for name, number in self._buffers.items() if storages[number].role != Role.SCRATCH)

    def __contains__(self, name: object) -> bool:
        return name in self._buffers or name in self._scalars.dtypes or bool(self._variables(name))

    def __getitem__(self, name: str) -> Any:
        """A `DeviceArray`, or a scalar's value."""
        if name not in self._scalars.dtypes:
            return self._array(name)
        if name not in self._scalars.values:
            raise PlanError(f"scalar {name!r} has not been set")
        return self._scalars.values[name][()]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name in self._scalars.dtypes:
            self._write_scalar(name, self._scalars.checked(name, value))
        else:
            self._array(name).set(value)

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several buffers and scalars. If one is refused, none is changed."""
        if not isinstance(values, Mapping):
            raise PlanError(f"inputs map names to values, and were given as {type(values).__name__}")
        for write in [self._prepare(name, value) for name, value in values.items()]:
            write()

    def _prepare(self, name: str, value: Any) -> Callable[[], None]:
        if isinstance(name, str) and name in self._scalars.dtypes:
            return partial(self._write_scalar, name, self._scalars.checked(name, value))
        return self._array(name).prepare(value)

    def _write_scalar(self, name: str, value: NDArray[Any]) -> None:
        self._open()
        self._ready = False
        self._scalars.write(name, value)

    def bind(self, buffers: Mapping[str, DeviceArray]) -> None:
        """From the next submission on, use these device arrays as the buffers of these names.

        The rules are those of `Device.load`'s `bind`. Nothing waits, and what has been submitted keeps the
        buffers that it was submitted with. If one array is refused, no buffer is changed.
        """
        loaded = self._open()
        arrays = bound_arrays(self._description, loaded.allocations[Anchor.PROGRAM].heap, buffers)
        if any(self._description.storages[anchor - Anchor.FIRST_STORAGE].pinned for anchor in arrays):
            moves = {anchor: array.allocation.address + array.offset for anchor, array in arrays.items()}
            check_loadable(self._description, [moves.get(*each) for each in enumerate(loaded.anchors)])
        self._ready = False
        self._selections.clear()
        self._bound.update(buffers)
        self._unchecked.update(buffers)
        for anchor, array in arrays.items():
            loaded.move(anchor, array.allocation, array.offset)

    @property
    def parameter_addresses(self) -> NDArray[np.uint64]:
        """Where each launch's parameter block (its constant bank 0) is on the device, in ordinal order."""
        return self._open().parameter_addresses(self.image.parameter_addresses)

    def write_parameter(self, launch: int, offset: int, value: np.generic | bytes) -> None:
        """For every later submission, put a value `offset` bytes into the parameter block of a launch.

        `launch` is an ordinal, and `offset` counts from the start of bank 0, as `Image.parameter_words`
        does. The value is bytes or has a numpy type, which gives its width: `np.float32(0.5)`. It stands
        until something else writes the same word, such as a scalar or a binding that the word depends on.
        """
        loaded = self._open()
        if not isinstance(value, bytes | bytearray | np.generic | np.ndarray):
            raise PlanError(f"a parameter word needs a width: give np.uint32(...) or the like, not {value!r}")
        data = value if isinstance(value, bytes | bytearray) else np.asarray(value).tobytes()
        address, size = loaded.parameter_block(
            checked_integer(launch, "the launch's ordinal", 0, self.image.launch_count - 1)
        )
        what = f"the offset of {len(data)} bytes in launch {launch}'s parameter block of {size}"
        offset = checked_integer(offset, what, 0, size - len(data))
        self._write_patches()  # what was set earlier must not overwrite this
        loaded.write_bytes(address + offset, bytes(data))

    def _array(self, name: str) -> DeviceArray:
        loaded, typed = self._open(), True
        if isinstance(name, str) and name in self._buffers:
            number, offset = self._buffers[name], 0
            dtype, shape = self._description.storages[number].dtype, self._description.storages[number].shape
        else:
            variable = self._variable(name)
            number, offset, typed = variable.storage, variable.offset, variable.dtype is not None
            dtype = np.dtype(np.uint8) if variable.dtype is None else variable.dtype
            shape = (variable.size // dtype.itemsize,)
        anchor = Anchor.FIRST_STORAGE + number
        allocation = loaded.allocations[anchor]
        offset += loaded.anchors[anchor] - allocation.address
        return DeviceArray(name, dtype, shape, allocation, offset, self._channel, typed)

    def _variables(self, name: object) -> list[VariableSymbol]:
        description = self._description
        return [
            variable
            for variable in description.variables
            if name == variable.name
            or any(
                name == f"{each.name}:{variable.name}" and variable.storage in each.storages
                for each in description.kernels
            )
        ]

    def _variable(self, name: str) -> VariableSymbol:
        if not isinstance(name, str):
            raise PlanError(
                f"a program's buffers and scalars go by name: use a string or .name, not {name!r}"
            )
        found = self._variables(name)
        if len(found) > 1:
            raise PlanError(f"{len(found)} modules have a variable {name!r}; choose one with 'kernel:{name}'")
        if not found:
            names = [
                *self,
                *self._scalars.dtypes,
                *(variable.name for variable in self._description.variables),
            ]
            listed = list(dict.fromkeys([*difflib.get_close_matches(str(name), names), *names]))[:20]
            raise PlanError(f"the image has no buffer, scalar or variable named {name!r}; it has {listed}")
        return found[0]

    def submit(self, batch: str | None = None, index: int | None = None) -> Submission:
        """Start all batches, or those of one name, and return at once.

        `index` picks one of that name's batches; with no name, one pass of a repeat that holds every batch.
        """
        if not self._ready:
            self._check_ready()
        selection = self._selections.get((batch, index)) or self._select(batch, index)
        if self._plain and not self._patches.waiting:
            return self._channel.submit(selection, selection.uses)
        return self._submit(self._feeder(selection) if self._description.feeds else selection, selection.uses)

    def _submit(self, work: Submittable, uses: Uses) -> Submission:
        submission = (self._patches if self._patches.waiting else self._channel).submit(work, uses)
        if self._watch:
            self._watch.expect(submission, self._namer, self._scalars.numbers)
        return submission

    def _feeder(self, selection: _Selection) -> Feeder:
        return Feeder(self._description, self._open(), selection.indices, self._scalars.numbers, self._namer)

    def run(
        self,
        batch: str | None = None,
        index: int | None = None,
        timeout: float | None = None,
        *,
        progress: Callable[[int], Any] | None = None,
    ) -> None:
        """Submit and wait. `progress` is called now and then with the number of launches that have ended."""
        timeout = None if timeout is None else checked_timeout(timeout)
        by_batches = None if progress is None else self._counting_launches(progress, batch, index)
        try:
            submission = self.submit(batch, index)
            if by_batches and isinstance(feeder := submission._work, Feeder):
                by_batches = partial(_after_entries, by_batches, feeder)
            self._channel.wait(submission, timeout, by_batches)
        except KeyboardInterrupt:
            if not self._channel.idle:  # it came between the submission and the wait
                self._channel.interrupt()
            raise

    def launches_in(self, batch: str | None = None, index: int | None = None) -> int:
        """How many launches `run` would make. Those that the device may skip or run again count once."""
        return int(self._description.launch_counts[self._select(batch, index).indices].sum())

    def _counting_launches(
        self, progress: Callable[[int], Any], batch: str | None, index: int | None
    ) -> Callable[[int], Any]:
        """Where the device cannot count launches, those of the batches that have ended will do."""
        self.device.synchronize()
        raw, counts = self.device.raw, self._description.launch_counts[self._select(batch, index).indices]
        before, totals = raw.launches_ended(), np.cumsum([0, *counts])
        if before is None:
            return lambda batches: progress(int(totals[batches]))
        return lambda _: progress((raw.launches_ended() or 0) - before)

    def _check_ready(self) -> None:
        if self._unchecked:
            self._check_inputs()
        self._write_patches()
        # A run that was cut short leaves blocks counted at the grid's barrier, so each one starts it afresh.
        if barrier := self._open().grid_barrier:
            barrier.write(0)
        self._ready = barrier is None

    def _write_patches(self) -> None:
        loaded = self._open()
        self._scalars.check_together()
        if loaded.moved:
            self._namer = replace(self._namer, anchors=tuple(loaded.anchors))
            self._selections.clear()
            self._scalars.rewrite_all()
            loaded.follow_moves()
        self._scalars.flush()

    def _check_inputs(self) -> None:
        allocations, scalars = self._open().allocations, self._scalars
        unset = [
            name
            for name in sorted(self._unchecked)
            if (
                name not in scalars.values
                if name in scalars.dtypes
                else allocations[Anchor.FIRST_STORAGE + self._buffers[name]].unset
            )
        ]
        if own := [name for name in unset if name not in self._bound]:
            kinds = [f"{'scalar' if name in scalars.dtypes else 'buffer'} {name!r}" for name in own]
            raise PlanError(f"{', '.join(kinds)} must be set before the program runs")
        if self._bound:
            self._open().uses.check_aliases()
        for name in unset:
            warnings.warn(
                f"buffer {name!r} is bound to an input that the host has not set, and that started as zeros; "
                f"if that is meant, declare it with init=0 or first assign program[{name!r}][...] = 0",
                PlanWarning,
                stacklevel=4,
            )
        self._unchecked.clear()

    def _select(self, batch: str | None, index: int | None) -> _Selection:
        description, loaded = self._description, self._open()
        named = description.entries_by_name
        if batch is not None and batch not in named:
            raise PlanError(f"the image has no batch named {batch!r}; it has {list(named)[:20]}")
        indices = np.arange(description.batch_count) if batch is None else named[batch]
        if index is not None:
            by_pass = batch is None and (description.passes > 1 or len(named) != 1)
            passes = description.passes if by_pass else len(indices)
            what = "the index of a pass" if batch is None else f"the index of batch {batch!r}"
            indices = indices.reshape(passes, -1)[checked_integer(index, what, 0, passes - 1)]
        if len(self._selections) >= _REMEMBERED_SELECTIONS:
            self._selections.clear()
        selection = self._selections[batch, index] = _Selection(
            loaded.entries[indices].tolist(), indices.tolist(), self._namer, loaded.uses.of_batches(indices)
        )
        return selection

    def profile(
        self,
        batch: str | None = None,
        index: int | None = None,
        timeout: float | None = None,
        *,
        progress: Callable[[int], Any] | None = None,
    ) -> NDArray[Any]:
        """Run, and return a `TIMING` record for each profiled launch: its ordinal, its batch's number,
        and when it started and ended. The software device's times are modelled.

        Batches run one at a time, since a replay writes the same timestamp slots.
        """
        self._check_ready()
        selection, loaded = self._select(batch, index), self._open()
        batches = [self._description.batch_at(each) for each in selection.indices]
        if all(symbol.profile is None for symbol, _ in batches):
            raise PlanError(
                "these batches have no timestamps: realize plan.profiled(), or build with --profile"
            )
        stamps = np.frombuffer(loaded.allocations[Anchor.SEMAPHORES].view() or b"", np.int64)[1::2]
        by_batches = None if progress is None else self._counting_launches(progress, batch, index)
        found = []
        feeder = self._feeder(selection)
        for position, (number, (symbol, _)) in enumerate(zip(selection.indices, batches, strict=True)):
            so_far = by_batches and partial(_after_mark, by_batches, position)
            for segment in feeder.segments(number):
                entries = [self._channel.mark_entry, int(loaded.entries[segment.entry])]
                marked = _Selection(entries, [number], self._namer, selection.uses)
                runs = symbol.profile is not None and segment.ordinals and feeder.is_open(segment.guard)
                self._channel.wait(self._submit(marked, marked.uses), timeout, so_far)
                if runs:
                    ordinals = np.concatenate([np.arange(each.start, each.stop) for each in segment.ordinals])
                    ends = stamps[(symbol.profile or 0) // SEMAPHORE_BYTES + ordinals]
                    found.append(_timings(ordinals, number, ends, self._channel.mark_nanoseconds))
        return np.concatenate([np.zeros(0, TIMING), *found])

    def counters(
        self, batch: str | None = None, index: int | None = None, timeout: float | None = None
    ) -> dict[int, Counters]:
        """Run on the software device, and return what each launch did the last time it ran, by ordinal."""
        found: dict[int, Counters] = {}

        def record(qmd: int, counters: Counters) -> None:
            if (ordinal := self._namer.ordinal_of(qmd)) is not None:
                found[ordinal] = counters

        self.device.synchronize()
        self.device.raw.observe(record)
        try:
            self.run(batch, index, timeout)
        finally:
            self.device.raw.observe(None)
        return found

    def _open(self) -> Loaded:
        if self._loaded is None:
            raise DeviceError("the program, or its device, has been closed")
        return self._loaded

    def close(self) -> None:
        """Give back its memory, except buffers that another program or a `DeviceArray` still holds."""
        self._loaded, self._ready = None, False
        self._selections.clear()
        self._scalars.release()
        self.device.collect()

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _after_entries(by_batches: Callable[[int], Any], feeder: Feeder, ended: int) -> None:
    by_batches(feeder.batches_ended(ended))


def _after_mark(by_batches: Callable[[int], Any], earlier: int, ended: int) -> None:
    """Of the two entries that a profile submits for a batch, the first is only its start mark."""
    by_batches(earlier + max(ended - 1, 0))


def _timings(ordinals: NDArray[Any], batch: int, ends: NDArray[Any], start: int) -> NDArray[Any]:
    """A launch starts when the one before it ends."""
    if len(np.unique(ordinals)) != len(ordinals):
        raise PlanError(
            "a profiled batch that sends one launch twice overwrites its timestamp; split the batch"
        )
    timings = np.zeros(len(ordinals), TIMING)
    timings["launch"], timings["batch"], timings["end"] = ordinals, batch, ends
    timings["start"] = np.concatenate([[start], ends[:-1]])
    return timings
