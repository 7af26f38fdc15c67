"""Decides what is sent when: from a stretch of a plan's launches to commands, and to links between QMDs.

Straight launches and small repeats are chained together as one run. A large repeat is chained for a block
of its passes, with the block's number left symbolic, and that one answer serves every block.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from wholeprog.encoding.targets import MAX_CHAIN
from wholeprog.errors import PlanError
from wholeprog.image.effects import Effects
from wholeprog.image.sites import Dims
from wholeprog.plan.algebra import Index, Sum
from wholeprog.realize.chains import Chains, Shape
from wholeprog.realize.commands import Again, Command, Decided, GuardSwitch, Heads, Links, Pause, Serial
from wholeprog.realize.launches import Launches
from wholeprog.realize.own_launches import NO_GUARD
from wholeprog.realize.reach import Bindings, Reach, bound
from wholeprog.realize.structure import Body, Decision, Fork, Part, Passes, Resized, Run, is_control

# The most launches of a repeat that are chained one by one. Planning time grows with it, and a block's end
# costs a wait.
WINDOW = 1024


@dataclass(frozen=True)
class _Place:
    """Where in the expanded schedule a part stands.

    Attributes:
        shift: what is added to its ordinals. It stands again at each step along `dims`.
        bindings: the pass of each repeat round it.
        guard: the innermost one that it runs under.
    """

    shift: int = 0
    dims: Dims = ()
    bindings: Bindings = field(default_factory=dict)
    guard: int = NO_GUARD

    def on_pass(self, part: Passes, number: Sum) -> _Place:
        shift = self.shift + number.constant * part.stride
        return _Place(shift, self.dims, {**self.bindings, part.index: number}, self.guard)

    def repeated(self, passes: int, stride: int) -> _Place:
        return replace(self, dims=(*self.dims, (passes, stride))) if stride and passes > 1 else self


class Commands:
    """Commands in the making. Launches gather in a run, which is chained when something else follows it.

    Attributes:
        reach: what all of its launches touch; `in_flight` covers those since the last wait.
    """

    def __init__(self, dims: Dims, links: list[Links]) -> None:
        self.commands: list[Command] = []
        self.reach, self.in_flight = Reach(), Reach()
        self._dims, self._links = dims, links
        self._start_run()

    def _start_run(self) -> None:
        self.ordinals: list[int] = []
        self.effects: list[Effects] = []
        self.alone: set[int] = set()
        self.shape: Shape = []

    def end_run(self) -> None:
        if not self.ordinals:
            return
        chains, ordinals = Chains(self.effects, self.shape, self.alone), np.array(self.ordinals)
        reach = Reach(self.effects)
        self._start_run()
        self._links.append(
            Links(
                ordinals[chains.heads],
                ordinals[chains.parents],
                ordinals[chains.children],
                ordinals[chains.tails],
                self._dims,
            )
        )
        stages = np.array(chains.stages)
        order = np.argsort(stages, kind="stable")
        self.add(
            [Heads(ordinals[chains.heads][order], np.diff(stages[order], append=stages.max()) > 0)], reach
        )

    def add(self, commands: list[Command], reach: Reach, *, ends_idle: bool = False) -> None:
        """Go on with commands whose launches touch `reach`, after a wait if need be."""
        self.end_run()
        if self.in_flight.meets(reach):
            self.wait()
        self.commands += commands
        self.reach.add(reach)
        if ends_idle:
            self.in_flight = Reach()
        else:
            self.in_flight.add(reach)

    def wait(self, pause: Pause = Pause.IDLE) -> None:
        self.end_run()
        if pause is Pause.PATCHED or not self.in_flight.empty:
            self.commands.append(pause)
        self.in_flight = Reach()


class Orderer:
    """Orders stretches of one plan.

    Args:
        effects: each leaf's. With None, every launch is sent and waited for in turn.
        forks: whether the branches of a Concurrent may overlap whatever their effects.
    """

    def __init__(self, launches: Launches, effects: list[Effects] | None, *, forks: bool = True) -> None:
        self.links: list[Links] = []
        self._launches, self._serial, self._effects, self._forks = (
            launches,
            effects is None,
            effects or [],
            forks,
        )
        self._symbolic = any(each.indices for each in dict.fromkeys(self._effects))
        self._is_straight = cache(self._straight)
        self._drift: Mapping[Passes, Sum] = {}

    def stretch(self, ordinals: range, dims: Dims = ()) -> Commands:
        """The commands for these launches. `dims` moves the stretch along a repeat, as `sliding` allows."""
        sliding = self.sliding(ordinals, dims) if dims else None
        self._drift = (
            {}
            if sliding is None
            else {sliding: Sum(0, {Index(count): step // sliding.stride for count, step in dims})}
        )
        into = Commands(dims, self.links)
        self._some(into, self._launches.structure.body, _Place(dims=dims), ordinals)
        into.end_run()
        return into

    def sliding(self, ordinals: range, dims: Dims) -> Passes | None:
        """The repeat along which a stretch moves by whole passes at each step of `dims`, if there is one."""
        body, first = self._launches.structure.body, ordinals.start
        length = len(ordinals) + sum((count - 1) * step for count, step in dims)
        while True:
            part = next(_touched(body, range(first, first + 1)))
            if not (isinstance(part, Passes) and part.fixed and first + length <= part.ordinals.stop):
                return None
            if all(step % part.stride == 0 for _, step in dims):
                return part
            body, first = part.body, part.ordinals.start + (first - part.ordinals.start) % part.stride
            if first + length > part.ordinals.start + part.stride:
                return None

    def _some(self, into: Commands, body: Body, place: _Place, window: range) -> None:
        """The launches of a body whose ordinals, once shifted, lie in a window."""
        wanted = range(window.start - place.shift, window.stop - place.shift)
        for part in _touched(body, wanted):
            inside = range(max(wanted.start, part.ordinals.start), min(wanted.stop, part.ordinals.stop))
            if inside == part.ordinals and part not in self._drift:
                self._whole(into, part, place)
            elif is_control(part):
                source = self._launches.templates[part.leaves.start].source
                raise PlanError(
                    f"a batch holds launches {window.start} to {window.stop - 1}, and so only part of the "
                    f"step that starts with {source!r}, launches {part.ordinals.start + place.shift} to "
                    f"{part.ordinals.stop + place.shift - 1}; what is decided at run time is submitted whole"
                )
            elif self._serial and self._is_straight(part):
                _send_in_turn(into, inside, place)
            elif isinstance(part, Run):
                skipped = inside.start - part.ordinals.start
                self._whole(into, Run(inside, part.leaves[skipped : skipped + len(inside)]), place)
            elif isinstance(part, Passes):
                self._some_passes(into, part, place, window, inside)
            elif isinstance(part, Fork):
                self._some(into, [each for branch in part.branches for each in branch], place, window)

    def _some_passes(self, into: Commands, part: Passes, place: _Place, window: range, inside: range) -> None:
        low, high = inside.start - part.ordinals.start, inside.stop - part.ordinals.start
        touched = range(low // part.stride, -(-high // part.stride))
        whole = range(-(-low // part.stride), high // part.stride)
        drift = self._drift.get(part, Sum())
        if touched[0] not in whole:
            self._some(into, part.body, place.on_pass(part, drift.plus(Sum(touched[0]))), window)
        if whole:
            self._fixed_passes(into, part, place, drift.plus(Sum(whole.start)), len(whole))
        if len(touched) > 1 and touched[-1] not in whole:
            self._some(into, part.body, place.on_pass(part, drift.plus(Sum(touched[-1]))), window)

    def _straight(self, part: Part) -> bool:
        """Whether its launches can all be put in one run."""
        if is_control(part):
            return False
        if isinstance(part, Passes):
            return (self._serial or len(part.ordinals) <= WINDOW) and all(map(self._is_straight, part.body))
        return not isinstance(part, Fork) or all(
            self._is_straight(each) for branch in part.branches for each in branch
        )

    def _all(self, into: Commands, body: Body, place: _Place) -> None:
        for part in body:
            self._whole(into, part, place)

    def _whole(self, into: Commands, part: Part, place: _Place) -> None:
        if self._serial and self._is_straight(part):
            _send_in_turn(into, part.ordinals, place)
            return
        match part:
            case Run():
                self._run(into, part, place)
            case Fork():
                self._fork(into, part, place)
            case Passes() if part.fixed:
                self._fixed_passes(into, part, place, Sum(), part.index.count)
            case Passes():
                self._decided_passes(into, part, place)
            case Decision():
                self._choice(into, part, place)
            case Resized():
                self._whole(into, part.gate, place)
                into.wait(Pause.PATCHED)
                self._whole(into, part.launch, place)

    def _run(self, into: Commands, run: Run, place: _Place) -> None:
        first, leaves = len(into.ordinals), run.leaves
        effects = self._effects[leaves.start : leaves.stop]
        into.effects += [bound(each, place.bindings) for each in effects] if self._symbolic else effects
        into.ordinals += range(run.ordinals.start + place.shift, run.ordinals.stop + place.shift)
        into.alone.update(first + leaf - leaves.start for leaf in _among(self._launches.may_be_empty, leaves))
        into.shape.append(range(first, len(into.ordinals)))

    def _fork(self, into: Commands, fork: Fork, place: _Place) -> None:
        if not (self._forks and self._is_straight(fork)) or _among(self._launches.exclusive, fork.leaves):
            self._all(into, [part for branch in fork.branches for part in branch], place)
            return
        outer, shapes = into.shape, list[Shape]()
        for branch in fork.branches:
            into.shape = []
            self._all(into, branch, place)
            shapes.append(into.shape)
        outer.append(shapes)
        into.shape = outer

    def _fixed_passes(self, into: Commands, part: Passes, place: _Place, first: Sum, count: int) -> None:
        """A block has as many passes as a chain has launches, so a line of dependent passes fills it."""
        straight = all(map(self._is_straight, part.body))
        per_block = max(min(MAX_CHAIN, WINDOW // part.stride), 1) if straight else 1
        blocks = 0 if straight and count * part.stride <= WINDOW else count // per_block
        if blocks > 1:
            inner = place.repeated(blocks, per_block * part.stride)
            block, start = Commands(inner.dims, self.links), first.plus(Sum(0, {Index(blocks): per_block}))
            for number in range(per_block):
                self._all(block, part.body, inner.on_pass(part, start.plus(Sum(number))))
            block.end_run()
            own_pass = {**place.bindings, part.index: Sum(0, {part.index: 1})}
            if not (straight and self._reach(part, own_pass).differs_by_pass(part.index)):
                block.wait()
            again = Again(blocks, per_block * part.stride, block.commands)
            into.add([again], self._reach(part, place.bindings), ends_idle=block.in_flight.empty)
        for number in range(blocks * per_block if blocks > 1 else 0, count):
            self._all(into, part.body, place.on_pass(part, first.plus(Sum(number))))

    def _decided_passes(self, into: Commands, part: Passes, place: _Place) -> None:
        inner = place.repeated(part.index.count, part.stride).on_pass(part, Sum(0, {part.index: 1}))
        block = Commands(inner.dims, self.links)
        if part.gate:
            self._whole(block, part.gate, inner)
            block.wait(Pause.PATCHED)
            block.commands.append(GuardSwitch(part.guard, fresh=True))
            inner = replace(inner, guard=part.guard)
        self._all(block, part.body, inner)
        block.wait()
        repeats = self._launches.repeats_of(part.loop.parent)
        decided = Decided(part.index, part.ordinals.start + place.shift, repeats, part.guard)
        into.wait()
        into.add(
            [Again(part.index.count, part.stride, block.commands, decided)],
            self._reach(part, place.bindings),
            ends_idle=True,
        )
        into.commands += [GuardSwitch(place.guard)] if part.gate else []

    def _choice(self, into: Commands, part: Decision, place: _Place) -> None:
        self._whole(into, part.gate, place)
        into.wait(Pause.PATCHED)
        guarded = [(guard, branch) for guard, branch in enumerate(part.branches, part.guard) if branch]
        for guard, branch in guarded:
            into.commands.append(GuardSwitch(guard, fresh=guard == guarded[0][0]))
            self._all(into, branch, replace(place, guard=guard))
            into.wait()
        into.commands.append(GuardSwitch(place.guard))

    def _reach(self, part: Part, bindings: Bindings) -> Reach:
        effects = dict.fromkeys(self._effects[part.leaves.start : part.leaves.stop])
        return Reach(bound(each, bindings) for each in effects)


def _send_in_turn(into: Commands, ordinals: range, place: _Place) -> None:
    start, commands = ordinals.start + place.shift, into.commands
    if commands and isinstance(last := commands[-1], Serial) and last.ordinals.stop == start:
        start = last.ordinals.start
        commands.pop()
    commands.append(Serial(range(start, ordinals.stop + place.shift)))


def _touched(body: Body, ordinals: range) -> Iterator[Part]:
    first = bisect_right(body, ordinals.start, key=lambda part: part.ordinals.stop)
    return iter(body[first : bisect_left(body, ordinals.stop, key=lambda part: part.ordinals.start)])


def _among(rising: list[int], leaves: range) -> list[int]:
    return rising[bisect_left(rising, leaves.start) : bisect_left(rising, leaves.stop)]
