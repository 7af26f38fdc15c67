"""From a QMD in memory to a launch that native code can run, refusing all that the hardware might.

Launches that differ only in their parameters' address, their grid and what follows them share a `Template`,
so the checks and the decoding are done once.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding import targets
from wholeprog.encoding.targets import INSTRUCTION_BYTES, WARP_SIZE, Target, round_up
from wholeprog.qmd.codec import carveout_bytes, decode_qmd
from wholeprog.qmd.descriptor import DependentAction, Descriptor
from wholeprog.qmd.versions import GRID_CTA, GRID_GPC_CGA, RELEASE_COUNT, QmdVersion, qmd_version
from wholeprog.simulator.checks import clocks
from wholeprog.simulator.engine.clusters import RANK_SHIFT
from wholeprog.simulator.engine.faults import Faulted, Kind, faulted
from wholeprog.simulator.engine.memory import PageTable, Region
from wholeprog.simulator.engine.program import MAX_CODE_BYTES, DecodedKernel, extended, program_at
from wholeprog.simulator.engine.state import PENDING_COPIES, WARPS_AT, LaunchState, PendingCopy, Warp
from wholeprog.simulator.jit.ir import WORDS
from wholeprog.simulator.opcodes.instructions.transfers import TransferQueue

_CODE_ALIGNMENT = 128
BANK_ALIGNMENT = 64  # all that later QMDs can express; tinygrad runs banks at multiples of 128
_PREFETCH_BYTES = 2 * targets.KIB  # what NVIDIA advises keeping mapped after the last instruction
_POLLING_TURN = 1 << 22  # cycles
_KEPT_TEMPLATES = 4096
_PER_LAUNCH = ("grid_x", "grid_y", "grid_z", "bank0_address")
NO_WINDOW = 1 << 63


@dataclass(frozen=True)
class EngineState:
    """What the methods have told the compute engine."""

    shared_window: int = NO_WINDOW
    local_window: int = NO_WINDOW
    local_backing: int = 0
    local_bytes_per_tpc: int = 0


@dataclass(eq=False)
class _Code:
    """The instruction cache's entry for one address, as of so many doorbells and invalidations."""

    memory: memoryview
    program: DecodedKernel
    doorbells: int
    invalidations: int


@dataclass(eq=False, slots=True)
class Template:
    """What launches share that differ only in their parameters' address, their grid and their successors.

    Attributes:
        slot_bytes: of one cluster, or of one block where there are none.
        banks: keeps alive the memory that `native` points into.
        bank0_needed: the bytes that the code reads at fixed offsets.
        releases: the QMD's semaphores that are enabled.
    """

    descriptor: Descriptor
    code: _Code
    program: DecodedKernel
    native: ctypes.Structure
    address: int
    slot_bytes: int
    warps: int
    banks: list[Region]
    bank0_size: int
    bank0_needed: int
    releases: list[int]
    thread_ids: NDArray[np.uint32]


@dataclass(eq=False, slots=True)
class Scheduled:
    """One launch. `word` is its QMD as one number; `grid` counts blocks;
    `bank0` is a region, a host address and a size."""

    qmd: int
    word: int
    template: Template
    grid: tuple[int, int, int]
    bank0: tuple[Region | None, int, int]


@cache
def template_mask(version: QmdVersion) -> int:
    """The bits of a QMD that launches with one `Template` share."""
    releases = [f"release{index}_{part}" for index in range(RELEASE_COUNT) for part in ("address", "payload")]
    varying = (version[name].mask for name in (*_PER_LAUNCH, "dependent0_address", *releases))
    return (1 << (8 * version.size)) - 1 - sum(varying)


class Loader:
    """Checks QMDs, and keeps their templates and decoded code. `generation` rises when those are dropped."""

    def __init__(self, target: Target, memory: PageTable, sm_count: int, watchdog: int) -> None:
        self.target, self.memory, self.sm_count, self.watchdog = target, memory, sm_count, watchdog
        self.version = version = qmd_version(target)
        self.state = EngineState()
        self.instrumented = 0  # the `Watch` flags that kernels are prepared for
        self.doorbells = self.invalidations = self.generation = 0
        self._templates: dict[int, Template] = {}
        self._code: dict[int, _Code] = {}
        self._per_launch = [version[name] for name in _PER_LAUNCH]
        self._template_mask = template_mask(version)
        self.invalidates = version["invalidate_instructions"].mask

    def forget(self) -> None:
        """Drop all that was worked out from the mappings."""
        self._templates.clear()
        self._code.clear()
        self.generation += 1

    def set_state(self, state: EngineState) -> None:
        if state != self.state:
            self.state = state
            self.generation += 1
            self._templates.clear()

    def fetch(self, qmd: int) -> Scheduled:
        try:
            return self._fetch(qmd)
        except Faulted as error:
            raise Faulted(replace(error.fault, qmd=qmd)) from None

    def extend(self, launch: Scheduled, pc: int) -> None:
        """Decode the code to which an indirect jump has led, and check it against the QMD."""
        code = launch.template.code
        code.program = extended(code.program, code.memory, pc)
        self.generation += 1
        launch.template = self.fetch(launch.qmd).template

    def _fetch(self, qmd: int) -> Scheduled:
        data = self.memory.view(qmd, self.version.size)
        if data is None:
            raise faulted(Kind.UNMAPPED_QMD, f"the QMD at {qmd:#x} is not in mapped memory", address=qmd)
        word = int.from_bytes(data, "little")
        if word & self.invalidates:
            self.invalidations += 1
        key = word & self._template_mask
        template = self._templates.get(key)
        if template is None or template.program is not self._refresh(template.code):
            if len(self._templates) >= _KEPT_TEMPLATES:
                self.forget()
            template = self._templates[key] = self._prepare(word, decode_qmd(data, self.target))

        width, height, depth, bank0 = [field.decode(word) for field in self._per_launch]
        if not (0 < width <= targets.MAX_GRID[0] and height and depth):
            raise faulted(Kind.BAD_QMD, f"the QMD's grid is {width} x {height} x {depth}")
        if cluster := template.descriptor.cluster:
            width, height, depth = width * cluster[0], height * cluster[1], depth * cluster[2]
        bound = self._bind_bank(
            template.program, 0, bank0, template.bank0_size, template.bank0_needed, template.descriptor
        )
        return Scheduled(qmd, word, template, (width, height, depth), bound)

    def _refresh(self, code: _Code) -> DecodedKernel:
        """The host's writes arrive with a doorbell, and may not change code that is still cached."""
        if code.doorbells != self.doorbells or code.invalidations != self.invalidations:
            if not code.program.matches(code.memory):
                if code.invalidations == self.invalidations:
                    raise faulted(
                        Kind.STALE_CODE, "the code has changed, and nothing invalidated the instruction cache"
                    )
                code.program = program_at(code.memory, self.target, instrumented=self.instrumented)
            code.doorbells, code.invalidations = self.doorbells, self.invalidations
        return code.program

    def _prepare(self, word: int, descriptor: Descriptor) -> Template:
        self._check_identity(word)
        self._check_block(descriptor)
        self._check_shared(word, descriptor.shared_bytes)
        low_bytes = self.version["local_low_bytes"].decode(word)
        self._check_local(descriptor.local_bytes + low_bytes)
        code = self._code_at(descriptor.program_address, self.version["prefetch_address"].decode(word))
        program = code.program
        needed, pc = program.registers
        if max(descriptor.registers, program.most_requested) < needed:
            detail = f"the QMD's register count is {descriptor.registers}, and the code needs {needed}"
            raise faulted(Kind.REGISTER_COUNT, detail, **place(program, descriptor, pc))

        thread_ids = _thread_ids(descriptor.block)
        native = self._lay_out(descriptor, program, low_bytes)
        native.thread_ids, native.code_limit = thread_ids.ctypes.data, min(len(code.memory), MAX_CODE_BYTES)
        sizes = {index: bank.size for index, bank in descriptor.banks.items()}
        needs = {index: end for index, (end, _) in program.banks.items()}
        regions = []
        for index in sorted({*sizes, *needs} - {0}):
            address = descriptor.banks[index].address if index in sizes else 0
            region, native.banks[index], native.bank_sizes[index] = self._bind_bank(
                program, index, address, sizes.get(index, 0), needs.get(index, 0), descriptor
            )
            regions += [region] if region else []
        releases = [
            index for index in range(RELEASE_COUNT) if self.version[f"release{index}_enable"].decode(word)
        ]
        return Template(
            descriptor, code, program, native, ctypes.addressof(native),
            native.slot_bytes * native.cluster_blocks, native.warps,
            regions, sizes.get(0, 0), needs.get(0, 0), releases, thread_ids,
        )  # fmt: skip

    def _bind_bank(
        self, program: DecodedKernel, index: int, address: int, size: int, needed: int, descriptor: Descriptor
    ) -> tuple[Region | None, int, int]:
        """A bank ends where the QMD says or where its mapping does, whichever is sooner."""
        if needed > size:
            stated = f"size in the QMD is {size}" if index in descriptor.banks else "valid bit is clear"
            detail = f"the code reads {needed} bytes of constant bank {index}, whose {stated}"
            raise faulted(Kind.BANK_SIZE, detail, **place(program, descriptor, program.banks[index][1]))
        if not size:
            return None, 0, 0
        region = self.memory.find(address, needed or 1)
        if region is None or address % BANK_ALIGNMENT:
            wrong = f"not a multiple of {BANK_ALIGNMENT}" if region else "not in mapped memory"
            raise faulted(
                Kind.BANK_ADDRESS, f"constant bank {index}, at {address:#x}, is {wrong}", address=address
            )
        return region, region.host + address - region.address, min(size, region.end - address)

    def _check_identity(self, word: int) -> None:
        allowed = {"QMD_MAJOR_VERSION": (self.version.major,), "SASS_VERSION": (self.target.sass_version, 0)}
        if "QMD_TYPE" in self.version.constants:
            allowed["QMD_TYPE"] = (GRID_CTA, GRID_GPC_CGA)
        for name, values in allowed.items():
            if (value := self.version.layout[name].decode(word)) not in values:
                raise faulted(
                    Kind.BAD_QMD, f"the QMD's {name} is {value:#x}, and {self.target} takes {values[0]:#x}"
                )
        schedules = (DependentAction.QMD_SCHEDULE, DependentAction.QMD_INVALIDATE_COPY_SCHEDULE)
        action = self.version["dependent0_action"].decode(word)
        if self.version["dependent0_enable"].decode(word) and action not in schedules:
            raise faulted(Kind.BAD_QMD, f"the software device does not implement dependent action {action}")
        for quantity in (
            "dependent1_enable",
            *(f"release{index}_reduction" for index in range(RELEASE_COUNT)),
        ):
            if self.version[quantity].decode(word):
                raise faulted(
                    Kind.BAD_QMD, f"the software device does not implement {self.version[quantity].name}"
                )

    def _check_block(self, descriptor: Descriptor) -> None:
        threads, block = prod(descriptor.block), " x ".join(map(str, descriptor.block))
        too_wide = any(
            extent > limit for extent, limit in zip(descriptor.block, targets.MAX_BLOCK, strict=True)
        )
        if too_wide or not 0 < threads <= targets.MAX_BLOCK_THREADS:
            limits = (
                f"{' x '.join(map(str, targets.MAX_BLOCK))}, and 1 to {targets.MAX_BLOCK_THREADS} threads"
            )
            raise faulted(Kind.BAD_QMD, f"the QMD's block is {block}; the limits are {limits}")
        if descriptor.cluster and not 0 < prod(descriptor.cluster) <= self.target.max_cluster_blocks:
            shape, most = " x ".join(map(str, descriptor.cluster)), self.target.max_cluster_blocks
            raise faulted(Kind.BAD_QMD, f"the QMD's cluster is {shape}, and must have 1 to {most} blocks")
        if descriptor.barriers > targets.MAX_BARRIERS:
            detail = (
                f"the QMD's barrier count is {descriptor.barriers}, and the limit is {targets.MAX_BARRIERS}"
            )
            raise faulted(Kind.BARRIER_COUNT, detail)
        fitting = WARP_SIZE * targets.warps_that_fit(descriptor.registers)
        if descriptor.registers > targets.MAX_REGISTERS or threads > fitting:
            detail = f"the QMD's register count, {descriptor.registers}, is too high for {threads} threads"
            raise faulted(Kind.REGISTER_COUNT, detail)

    def _check_shared(self, word: int, size: int) -> None:
        if self.state.shared_window == NO_WINDOW:
            raise faulted(Kind.BAD_METHOD, "a launch was sent before the shared-memory window was set")
        for which in ("MIN", "TARGET", "MAX"):
            name = f"{which}_SM_CONFIG_SHARED_MEM_SIZE"
            carveout = carveout_bytes(self.version.layout[name].decode(word))
            if not size <= carveout <= self.target.carveouts_kib[-1] * targets.KIB:
                detail = f"the QMD's shared size is {size} bytes, and its {name} stands for {carveout}"
                raise faulted(
                    Kind.SHARED_SIZE, f"{detail}; {self.target} has {self.target.carveouts_kib[-1]} KiB"
                )

    def _check_local(self, size: int) -> None:
        if not size:
            return
        needed, granted = targets.local_bytes_per_tpc(self.target, size), self.state.local_bytes_per_tpc
        if granted < needed or size > targets.local_bytes_per_thread(targets.MAX_STACK_BYTES):
            detail = f"the QMD's local size, {size}, needs {needed} bytes of backing a TPC; {granted} are set"
            raise faulted(Kind.LOCAL_SIZE, detail)
        total, backing = granted * -(-self.sm_count // 2), self.state.local_backing
        if self.memory.find(backing, total) is None:
            raise faulted(
                Kind.LOCAL_SIZE, f"the local-memory backing, {total} bytes at {backing:#x}, is not mapped"
            )

    def _code_at(self, address: int, prefetch_address: int) -> _Code:
        def refuse(wrong: str) -> Faulted:
            return faulted(Kind.PROGRAM_ADDRESS, f"the QMD's program address, {address:#x}, {wrong}")

        region = self.memory.find(address, INSTRUCTION_BYTES)
        if region is None:
            raise refuse("is not in mapped memory")
        if address % _CODE_ALIGNMENT:
            raise refuse(f"is not a multiple of {_CODE_ALIGNMENT}")
        if prefetch_address not in (0, address & ~0xFF):
            raise refuse(f"is not where it prefetches from, {prefetch_address:#x}")
        if (code := self._code.get(address)) is None:
            memory = region.data[address - region.address :]
            program = program_at(memory, self.target, instrumented=self.instrumented)
            code = self._code[address] = _Code(memory, program, self.doorbells, self.invalidations)
        if len(self._refresh(code).code) + _PREFETCH_BYTES > len(code.memory):
            raise refuse(
                f"leaves less than {_PREFETCH_BYTES} mapped bytes after the code, for instruction prefetch"
            )
        return code

    def _lay_out(self, descriptor: Descriptor, program: DecodedKernel, low_bytes: int) -> ctypes.Structure:
        threads = prod(descriptor.block)
        warps, shared = -(-threads // WARP_SIZE), descriptor.shared_bytes
        # Where a kernel's data starts at 0 the reserve is on top, and only code that asks can find it.
        on_top = self.target.shared_base == 0 and not program.finds_reserve()
        resident = self.sm_count * targets.resident_blocks(
            self.target, threads, descriptor.registers, shared, descriptor.barriers
        )
        low_bytes, high_bytes = round_up(low_bytes, 16), round_up(descriptor.local_bytes, 16)
        cluster = descriptor.cluster or (1, 1, 1)
        turn = min(self.watchdog // 8, _POLLING_TURN) if program.polls else self.watchdog // 8
        launch = LaunchState.host(
            cluster=cluster,
            cluster_blocks=prod(cluster),
            rank_bits=0xFF << RANK_SHIFT if descriptor.cluster else 0,
            records=ctypes.addressof(program.records),
            record_count=program.count,
            code_address=descriptor.program_address,
            # The blocks of a cluster keep in step, so that one which does not wait for the rest exits first.
            longest_turn=0 if descriptor.cluster else turn,
            threads=threads,
            block_shape=block_shape(descriptor.block),
            warps=warps,
            barrier_count=descriptor.barriers,
            shared_size=round_up(shared, WORDS.size),
            shared_base=self.target.shared_base,
            shared_floor=self.target.shared_base if program.skips_reserve() and shared else 0,
            shared_limit=max(shared - targets.RESERVED_SHARED_BYTES * on_top, 0),
            reserved_at=0 if self.target.shared_base else max(shared - targets.RESERVED_SHARED_BYTES, 0),
            local_low=low_bytes,
            local_high=targets.LOCAL_WINDOW_BYTES - high_bytes,
            shared_window=self.state.shared_window,
            local_window=self.state.local_window,
            sm_count=self.sm_count,
            most_resident=prod(cluster) * (1 if program.independent else max(resident // prod(cluster), 1)),
            warp_bytes=Warp.size + max(descriptor.registers, program.most_requested) * WORDS.size,
            local_bytes=(low_bytes + max(high_bytes - targets.STACK_RESERVE, 0)) * WARP_SIZE,
        )
        launch.shared_at = WARPS_AT + warps * launch.warp_bytes
        launch.local_at = launch.shared_at + launch.shared_size
        launch.copies_at = launch.local_at + warps * launch.local_bytes
        launch.bulk_copies_at = launch.copies_at + warps * PENDING_COPIES * PendingCopy.size
        launch.checks_at = launch.bulk_copies_at + round_up(TransferQueue.size, WORDS.size)
        checks = clocks.checks_bytes(launch.shared_size, warps * launch.local_bytes)
        launch.slot_bytes = launch.checks_at + checks * bool(self.instrumented)
        return launch  # type: ignore[no-any-return]


def place(program: DecodedKernel, descriptor: Descriptor, pc: int) -> dict[str, object]:
    """The `RawFault` fields that name an instruction."""
    return {"pc": descriptor.program_address + pc * INSTRUCTION_BYTES, "instruction": program.text(pc)}


def block_shape(block: tuple[int, int, int]) -> int:
    """A block's three extents as one word."""
    return block[0] | block[1] << 11 | block[2] << 22


@lru_cache(maxsize=256)
def _thread_ids(block: tuple[int, int, int]) -> NDArray[np.uint32]:
    """By warp, axis and lane."""
    numbers = np.arange(round_up(prod(block), WARP_SIZE), dtype=np.uint32).reshape(-1, WARP_SIZE)
    return np.stack(
        [numbers % block[0], numbers // block[0] % block[1], numbers // (block[0] * block[1])], axis=1
    )
