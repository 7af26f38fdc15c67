"""Runs small launches one after another in native code, since Python would cost more than they do.

This only saves time. It takes a launch only if the loader has just checked one with the same `Template`,
and it leaves to Python whatever is not plain: one that is long, faults, is hot, or writes to its own QMD.
"""

from __future__ import annotations

import ctypes
from functools import cache

from wholeprog.encoding.bits import PackedField
from wholeprog.encoding.targets import MAX_GRID
from wholeprog.qmd.versions import QmdVersion
from wholeprog.simulator.engine import counters, scheduler
from wholeprog.simulator.engine.counters import ClockState, ModelledClock
from wholeprog.simulator.engine.execution import TOLERATED_MISSES, Core, Host
from wholeprog.simulator.engine.launches import BANK_ALIGNMENT, Scheduled, Template, template_mask
from wholeprog.simulator.engine.memory import host_address, reserve
from wholeprog.simulator.engine.state import LaunchState, Stop, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, U8, U32, U64, Value
from wholeprog.simulator.jit.native.linker import entry_point
from wholeprog.simulator.jit.native.structs import Array, Field, Link, Struct, copy
from wholeprog.simulator.opcodes.addressing import mapping_at

_MOST_QMD_BYTES = 512
_PLACE_BITS = 10  # of the table of templates, in which a collision only loses one
_SLICE = 1 << 20  # modelled cycles, after which Python gets a turn
_LEAST_CYCLES = 256  # that a launch counts for, towards the slice
_WORTH_COMPILING = 200  # launches that could have been run here, before the native code is first loaded


class KnownTemplate(Struct):
    """A template, and the bits of a QMD that choose it."""

    key = Array(U8, _MOST_QMD_BYTES)
    launch = Link(lambda: LaunchState)
    epoch = Field(U64)
    bank0_size = Field(U64)
    bank0_needed = Field(U64)


class Series(Struct):
    """Launches to run in turn: a chain of dependent QMDs, or those of a pushbuffer that waits after each.

    Attributes:
        qmd: the address of the next.
        words: null for a chain. Otherwise `groups` groups of `group_words` words follow. Those that are the
            same as the first, but for their second word, each launch the QMD that it names.
        ended: how many have run to their end, and been added to the modelled time.
        before: the bytes from `qmd` on, as they were before its launch started.
    """

    templates = Link(lambda: KnownTemplate)
    epoch = Field(U64)
    clock = Link(lambda: ClockState)
    qmd = Field(U64)
    words = Field(POINTER)
    groups = Field(U32)
    group_words = Field(U32)
    ended = Field(U32)
    before = Array(U8, 2 * _MOST_QMD_BYTES)


class SeriesRunner:
    """The templates that native code may launch by itself, and the way to have it do so."""

    def __init__(self, host: Host, clock: ModelledClock) -> None:
        self._host, self._loader = host, host.loader
        self._table = reserve(KnownTemplate.size << _PLACE_BITS)
        self.state = Series.host(templates=host_address(self._table), clock=clock.address)
        self._known: set[Template] = set()
        self._taught: set[Template] = set()
        self._valid_for = (-1, -1, -1)
        self._slot_bytes = self._chances = 0
        self.promising = False  # the launch that ended last had the same template as an earlier one

    def note(self, launch: Scheduled, *, small: bool) -> None:
        """A launch has ended, and nothing counts or checks."""
        template = launch.template
        self.forget_if_outdated()
        self.promising = False
        if not small or template.releases or template.descriptor.cluster or not template.bank0_size:
            return
        if (template.code.doorbells, template.code.invalidations) != self._valid_for[:2]:
            return
        if template not in self._known:
            self._known.add(template)
            return
        self._chances += 1
        if self._chances > _WORTH_COMPILING and not launch.word & self._loader.invalidates:
            self.promising = True
            if template not in self._taught:
                self._teach(template, launch.word)

    def run(self, qmd: int, words: memoryview | None = None, group_words: int = 0) -> Core | None:
        """Afterwards `state` says how far it came. Gives the core of a launch that Python must see out."""
        self.forget_if_outdated()
        state, core = self.state, self._host.take_core(self._slot_bytes, 0, 0)
        state.qmd, state.words = qmd, 0 if words is None else host_address(words)
        state.groups, state.group_words = 0 if words is None else len(words) // group_words, group_words
        core.status = entry_point(_runner(self._loader.version))(core.address, ctypes.addressof(state))
        self.promising = False
        if core.status != Stop.CONTINUE:
            return core
        self._host.idle_cores.append(core)
        return None

    def forget_if_outdated(self) -> None:
        """Code may have changed with a doorbell or an invalidation, and templates keep mappings alive."""
        loader = self._loader
        if self._valid_for != (now := (loader.doorbells, loader.invalidations, loader.generation)):
            self._valid_for = now
            self.state.epoch += 1
            self._known.clear()
            self._taught.clear()

    def _teach(self, template: Template, word: int) -> None:
        version = self._loader.version
        known = KnownTemplate.host(
            launch=template.address,
            epoch=self.state.epoch,
            bank0_size=template.bank0_size,
            bank0_needed=max(template.bank0_needed, 1),
        )
        known.key[: version.size] = (word & template_mask(version)).to_bytes(version.size, "little")
        entry_point(_teacher(version))(ctypes.addressof(self.state), ctypes.addressof(known))
        self._taught.add(template)
        self._slot_bytes = max(self._slot_bytes, template.slot_bytes)


def _place_of(series: Series, key: Value) -> KnownTemplate:
    factors = ir.constant_vector(
        U32, [pow(0x9E37_79B1, 1 + place, 1 << 32) for place in range(key.type.lanes)]
    )
    return series.templates[ir.reduce("add", (key ^ (key >> 16)) * factors) >> (32 - _PLACE_BITS)]


def _decode(qmd: Value, field: PackedField) -> Value:
    byte, bit = divmod(field.low, 8)
    return ((ir.load(qmd + byte, U64) >> bit) & ((1 << field.width) - 1)) << field.shift


def _differ(first: Value, second: Value) -> Value:
    return ir.reduce("or", first ^ second) != 0


@cache
def _teacher(version: QmdVersion) -> ir.Routine:
    @ir.routine(None, Series, KnownTemplate, name=f"series.teach.{version.major}")
    def write(series: Series, known: KnownTemplate) -> None:
        key = ir.load(known.key.pointer, U32.vector(version.size // U32.size))
        copy(_place_of(series, key).pointer, known.pointer, KnownTemplate.size)

    return write


@cache
def _runner(version: QmdVersion) -> ir.Routine:
    """Gives CONTINUE, or the status of a launch that it has started and cannot see out."""
    whole = U32.vector(version.size // U32.size)
    mask = ir.constant_vector(U32, [template_mask(version) >> (32 * place) for place in range(whole.lanes)])
    held = version.slot + version.size  # as `QmdCache` holds them

    @ir.routine(U32, Worker, Series, name=f"series.run.{version.major}")
    def write(worker: Worker, series: Series) -> int:
        series.ended, cycles, is_chain = 0, ir.Variable(0, U64), series.words == 0
        with ir.forever() as launches:
            launches.leave_if(cycles > _SLICE)
            with ir.when(~is_chain):
                launches.leave_if(series.ended == series.groups)
                first = ir.Elements(series.words, U32)
                group = ir.Elements(first.at(series.ended * series.group_words), U32)
                for place in ir.counting(series.group_words):
                    launches.leave_if((place != 1) & (group[place] != first[place]))
                series.qmd = group[1].to(U64) << 8

            mapping = mapping_at(worker, series.qmd)
            offset = series.qmd - mapping.start
            launches.leave_if((offset >= mapping.length) | (offset + held > mapping.length))
            qmd = mapping.data + offset
            key = ir.load(qmd, whole) & mask
            known = _place_of(series, key)
            launches.leave_if((known.epoch != series.epoch) | _differ(key, ir.load(known.key.pointer, whole)))
            launches.leave_if((_decode(qmd, version["dependent0_enable"]) != 0) != is_chain)
            width, height, depth = grid = [_decode(qmd, version[f"grid_{axis}"]).to(U32) for axis in "xyz"]
            launches.leave_if((width - 1 >= MAX_GRID[0]) | (height == 0) | (depth == 0))
            bank0 = _decode(qmd, version["bank0_address"])
            banks = mapping_at(worker, bank0)
            start = bank0 - banks.start
            launches.leave_if((start >= banks.length) | (start + known.bank0_needed > banks.length))
            launches.leave_if(bank0 % BANK_ALIGNMENT != 0)

            copy(series.before.pointer, qmd, held)
            worker.start_cycle = counters.cycles_of(series.clock)
            size = ir.minimum(known.bank0_size, banks.length - start).to(U32)
            status = scheduler.begin(worker, known.launch, banks.data + start, size, *grid)
            unusual = (status != Stop.FINISHED) | (worker.hot != 0) | (worker.misses > TOLERATED_MISSES)
            copies = (ir.load(each, U32.vector(held // U32.size)) for each in (qmd, series.before.pointer))
            with ir.when(unusual | _differ(*copies)):
                ir.give(status)
            counters.charge(series.clock, worker, worker.spent, worker.global_bytes, worker.bank_conflicts)
            cycles.set(cycles + ir.maximum(worker.spent, _LEAST_CYCLES))
            series.ended += 1
            series.qmd = _decode(qmd, version["dependent0_address"])
        return Stop.CONTINUE

    return write
