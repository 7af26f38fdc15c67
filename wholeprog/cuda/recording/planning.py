"""Turns a recording into a plan, runs that at other addresses, and saves it if the results agree."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.cuda.blocks import ADDRESSES, BlockKind
from wholeprog.cuda.recording.loops import RecordedLoop, RecordedStep, formula, rolled
from wholeprog.cuda.recording.recorder import Recorder
from wholeprog.cuda.recording.steps import CopyForm, FillForm, Form, LaunchForm, Store, cells
from wholeprog.cuda.recording.variables import ANYWHERE, THREADS, copying_kernel
from wholeprog.dsl.arguments import POINTER_BYTES, struct
from wholeprog.dsl.buffers import Buffer, View, scratch
from wholeprog.dsl.module import Kernel, Module
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule, declare, repeat, sequence
from wholeprog.dsl.transfers import copy, fill
from wholeprog.encoding.targets import Target
from wholeprog.errors import DeviceFault, PlanError
from wholeprog.image.image import Image
from wholeprog.regions.kernel import KernelImage, Section
from wholeprog.runtime.device import Device
from wholeprog.runtime.program import Program


class _Builder:
    """Makes the buffers and kernels of one recording, and the schedule of each of its steps."""

    def __init__(self, recorder: Recorder, target: Target) -> None:
        self._target = target
        stores = sorted(set(recorder.stores.values()), key=lambda store: store.block.number)
        self.buffers = {
            store: Buffer(store.block.name, np.uint8, len(store.first), _initial(store.first))
            for store in stores
            if store.block.kind is not BlockKind.MODULE
        }
        uploads = np.frombuffer(recorder.uploads, np.uint8)
        self._uploads = scratch(np.uint8, len(uploads), "uploads", uploads)
        # Once a kernel has stored a pointer, nothing tells which later launch follows it.
        follows = any(next(_stored_pointers(recorder, store.last), None) for store in stores)
        self._touches = list(self.buffers.values()) if follows else []
        self._copiers: dict[Store, Kernel] = {}
        self._sections: dict[Store, Section] = {}
        self.kernels = {image: self._kernel(image, sections) for image, sections in recorder.sections.items()}

    def _kernel(self, image: KernelImage, stores: dict[Section, Store]) -> Kernel:
        """Its variables start as the program had them. Only pointers keep their types, for their effects."""
        for section, store in stores.items():
            contents = bytes(store.first[: section.size]).rstrip(b"\0")
            self._sections.setdefault(store, replace(section, contents=contents))
        sections = tuple(self._sections[stores[each]] if each in stores else each for each in image.sections)
        parameters = tuple(
            each if each.pointer else replace(each, dtype=None, vector=None, pointer=None)
            for each in image.parameters
        )
        return self._launchable(replace(image, sections=sections, parameters=parameters))

    def _launchable(self, image: KernelImage) -> Kernel:
        return Module(lambda _: [image], [self._target], name="the program")[image.symbol]

    def schedule(
        self, parts: Sequence[RecordedStep[Form] | RecordedLoop[Form]], indices: tuple[Any, ...] = ()
    ) -> Schedule:
        return sequence([self._part(part, indices) for part in parts])

    def _part(self, part: RecordedStep[Form] | RecordedLoop[Form], indices: tuple[Any, ...]) -> Schedule:
        if isinstance(part, RecordedLoop):
            return repeat(part.count, lambda index: self.schedule(part.body, (*indices, index)))
        if part.numbers.ndim == 1:
            numbers = part.numbers.tolist()
        else:
            numbers = [formula(values, indices) for values in np.moveaxis(part.numbers, -1, 0)]
        match part.form:
            case CopyForm(source, destination, size):
                read, before, _ = self._reach(source, numbers[0], size)
                written, _, after = self._reach(destination, numbers[1], size)
                return before + copy(read, written) + after
            case FillForm(destination, size, element):
                written, _, after = self._reach(destination, numbers[0], size)
                return fill(written.view(f"u{len(element)}"), int.from_bytes(element, "little")) + after
            case form:
                return self._launch(form, numbers)

    def _reach(self, store: Store | None, start: Any, size: int) -> tuple[View, Schedule, Schedule]:
        """A view of some bytes, with what must run before it is read and after it is written."""
        if store is None or store in self.buffers:
            buffer = self._uploads if store is None else self.buffers[store]
            return buffer[start : start + size], sequence([]), sequence([])
        if store not in self._copiers:
            section = self._sections.setdefault(
                store, Section("variables", len(store.first), bytes(store.first))
            )
            images = (kernel.image(self._target) for kernel in self.kernels.values())
            module = next((image.sections for image in images if section in image.sections), [section])
            self._copiers[store] = self._launchable(copying_kernel(section, module, self._target))
        between = scratch(np.uint8, size, "variable")
        fetch, put = (
            self._copiers[store].launch(between, start, size, inward, ANYWHERE, grid=1, block=THREADS)
            for inward in (False, True)
        )
        return between, fetch, put

    def _pointer(self, store: Store, offset: Any, kernel: KernelImage) -> View:
        if store not in self.buffers:
            raise PlanError(
                f"kernel {kernel.name} is given a pointer to the variable {store.block.label}, and a plan's "
                "arguments can point only into buffers. Name the variable in the kernel, or use cudaMalloc"
            )
        return self.buffers[store][offset:offset]

    def _launch(self, form: LaunchForm, numbers: list[Any]) -> Schedule:
        shape, pointers = form.shape, dict(form.pointers)
        image, first = shape.kernel, self._target.bank0.parameters
        fields: list[dict[tuple[int, int], Any]] = [{} for _ in image.parameters]
        for cell, number in zip(cells(image, tuple(pointers))[0], numbers[3:], strict=True):
            inner = first + cell.offset - image.parameters[cell.parameter].offset
            is_pointer = cell.offset in pointers
            fields[cell.parameter][inner, cell.size] = (
                self._pointer(pointers[cell.offset], number, image) if is_pointer else number
            )
        arguments = [_argument(each) for each in fields]
        return self.kernels[image].launch(
            *arguments, grid=numbers[:3], block=shape.block, shared=shape.shared, cluster=shape.cluster,
            cooperative=shape.cooperative, touches=self._touches,
        )  # fmt: skip


def _initial(contents: bytearray) -> Any:
    array = np.frombuffer(contents, np.uint8)
    return array if array.any() else 0


def _argument(fields: dict[tuple[int, int], Any]) -> Any:
    """From the value of each cell, by its offset in the parameter and its size."""
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], View):
        return values[0]
    if all(isinstance(value, int) for value in values):
        return b"".join(value.to_bytes(size, "little", signed=True) for (_, size), value in fields.items())
    dtype = np.dtype([(f"at{offset}", f"i{size}") for offset, size in fields])
    return struct(dtype, **dict(zip(dtype.names or (), values, strict=True)))


def _words(contents: Any) -> NDArray[np.uint64]:
    return np.frombuffer(contents, np.uint64, len(contents) // POINTER_BYTES)


def _stored_pointers(recorder: Recorder, contents: Any) -> Iterator[tuple[NDArray[np.intp], Any]]:
    """For each allocation that some words of this memory point into, their positions and the block."""
    words = _words(contents)
    suspects = np.flatnonzero((words >= ADDRESSES.start) & (words < ADDRESSES.stop))
    for block in recorder.blocks if len(suspects) else ():
        inside = (words[suspects] >= block.address) & (words[suspects] <= block.address + block.size)
        if block.kind is not BlockKind.MODULE and inside.any():
            yield suspects[inside], block


def _difference(
    recorder: Recorder, store: Store, replayed: NDArray[np.uint8], program: Program
) -> str | None:
    """A pointer that a kernel stored is right if it has moved with its buffer."""
    assert store.last is not None
    expected = np.array(store.last, np.uint8)
    for positions, block in _stored_pointers(recorder, store.last):
        if (target := recorder.stores.get(block)) and target.block.name in program:
            moved = _words(expected)[positions] - block.address + program[target.block.name].address
            agrees = _words(replayed)[positions] == moved
            _words(expected)[positions[agrees]] = moved[agrees]
    differs = np.flatnonzero(expected != replayed)
    if not len(differs):
        return None
    count, label = len(differs), store.block.label
    return f"{count:,} bytes of {label} differ from the live run's, first at offset {differs[0]}"


def _missed_pointers(recorder: Recorder) -> str:
    places = [(store.block.label, store.first) for store in dict.fromkeys(recorder.stores.values())]
    for name, contents in [*places, ("an upload", recorder.uploads)]:
        for positions, block in _stored_pointers(recorder, contents):
            return (
                f"The host stored a pointer to {block.label} at offset {positions[0] * POINTER_BYTES} "
                f"of {name}, and only pointers in a kernel's arguments can be moved"
            )
    return (
        "Either a pointer was missed, because it is unaligned, disguised or outside its allocation, "
        "or the results depend on addresses, time, a race, or memory that was never written"
    )


def _replay(recorder: Recorder, builder: _Builder, image: Image, device: Device) -> str | None:
    """What went otherwise than in the live run, if anything."""
    with device.load(image) as program, redirect_stdout(io.StringIO()):
        try:
            program.run()
        except DeviceFault as fault:
            return str(fault)
        results = {store: program[store.block.name].get() for store in builder.buffers}
        for kernel, sections in recorder.sections.items():
            for section, store in sections.items():
                results[store] = np.array(store.last, np.uint8)
                for symbol in section.symbols:
                    value = program[f"{kernel.name}:{symbol.name}"].view(np.uint8).get()
                    results[store][symbol.offset : symbol.offset + symbol.size] = value
                for each in section.relocations:  # the loader's own pointers, which have moved
                    word = slice(each.offset, each.offset + POINTER_BYTES)
                    results[store][word] = np.frombuffer(store.last or b"", np.uint8)[word]
        for store, replayed in results.items():
            if difference := _difference(recorder, store, replayed, program):
                if not store.temporary:
                    return difference
                # What a library such as CUB leaves in its temporary storage need not be repeatable.
                recorder.warnings[store] = f"in the replay, {difference}. The program freed it unread"
        return None


def checked_image(recorder: Recorder, device: Device) -> Image:
    """`device` is a fresh one. An image's own addresses are far from those of exec's allocations."""
    builder = _Builder(recorder, device.target)
    schedule = declare(*builder.buffers.values()) + builder.schedule(rolled(recorder.steps))
    image = Plan(schedule).realize(device.target, dispatch="graph")
    if problem := _replay(recorder, builder, image, device):
        raise PlanError(f"its replay at other addresses went wrong: {problem}\n{_missed_pointers(recorder)}")
    return image
