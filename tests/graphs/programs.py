"""Random programs with every kind of step. Each step can be planned, and can be interpreted in plain order.

An expression is a function of an environment, which holds Python's integers for the interpreter and
wholeprog's expressions for the planner.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import wholeprog as wp
from tests.graphs.kit import WORDS, kernels

ROWS = 6
FLAG_TYPES = (np.bool_, np.int8, np.uint16, np.int32, np.uint64)


class Step(NamedTuple):
    plan: Callable
    run: Callable


@dataclass(frozen=True)
class Scope:
    """`buffers` may be written here, and `shared` only read. `passes` bounds how often a step may run."""

    buffers: tuple
    shared: tuple = ()
    indices: int = 0
    passes: int = 1
    forked: bool = False


def inner(environment, **changes):
    return SimpleNamespace(**vars(environment) | changes)


def entered(environment, index):
    return inner(environment, indices=(*environment.indices, index))


def in_order(steps):
    def run(environment):
        for step in steps:
            step.run(environment)

    return Step(lambda environment: wp.sequence([step.plan(environment) for step in steps]), run)


class Maker:
    def __init__(self, random):
        self.random = random
        self.declared = {f"b{number}": (np.uint32, (ROWS, WORDS)) for number in range(6)}

    def declare(self, dtype, size=1):
        name = f"own{len(self.declared)}"
        self.declared[name] = (dtype, (size,))
        return name

    def expression(self, scope, depth=2):
        """Never negative, and never large."""
        choose = self.random.choice
        if not depth or self.random.random() < 0.3:
            constant, number = self.random.randrange(7), self.random.randrange(max(scope.indices, 1))
            leaves = [lambda e: constant, lambda e: e.n + 0, lambda e: e.m + 0]
            return choose(leaves + [lambda e: e.indices[number]] * 4 * bool(scope.indices))
        left, right = self.expression(scope, depth - 1), self.expression(scope, depth - 1)
        if (name := choose(["add", "add", "mul", "floordiv", "mod", "minimum", "maximum"])) in ("add", "mul"):
            return lambda e: getattr(operator, name)(left(e), right(e))
        if name in ("floordiv", "mod"):
            return lambda e: getattr(operator, name)(left(e), right(e) + 1)
        return lambda e: getattr(e, name)(left(e), right(e))

    def row(self, scope, *, written=False):
        name = self.random.choice(scope.buffers + (() if written else scope.shared))
        position = self.expression(scope, self.random.choice([0, 0, 1]))
        return lambda e: e.buffers[name][position(e) % ROWS]

    def promising(self, promise):
        return self.random.choice([promise, promise, lambda view: view])

    def launch(self, scope, row=None, other=None, name=None, sized=True):
        row, other = row or self.row(scope, written=True), other or self.row(scope)
        name, key = name or self.random.choice(["mix", "mix", "put"]), self.expression(scope)
        size = self.expression(scope, 1) if sized and self.random.random() < 0.2 else None
        to_row = self.promising(wp.updates if name == "mix" else wp.writes)
        to_other = self.promising(wp.reads)

        def plan(e, grid=None):
            blocks = 2 if size is None else size(e) % 3
            blocks = e.n * 0 if isinstance(blocks, int) and not blocks else blocks  # only an expression is 0
            return kernels()[name].launch(
                to_row(row(e)), to_other(other(e)), key(e), grid=grid or blocks, block=4
            )

        def run(e, grid=None):
            blocks = (2 if size is None else size(e) % 3) if grid is None else grid
            words, source = row(e)[: 4 * blocks], other(e)[: 4 * blocks]
            words[:] = words * 3 + source + (key(e) + blocks) if name == "mix" else source ^ key(e)

        return Step(plan, run)

    def copy(self, scope):
        source, destination = self.row(scope), self.row(scope, written=True)
        start = self.random.choice([0, 0, 1, 2, 4, 8])
        part = slice(start, self.random.choice([32, 32, 31, 30, 12]))

        def run(e):
            destination(e).view(np.uint8)[part] = source(e).view(np.uint8)[part]

        return Step(
            lambda e: wp.copy(source(e).view(np.uint8)[part], destination(e).view(np.uint8)[part]), run
        )

    def fill(self, scope):
        row, value = self.row(scope, written=True), self.expression(scope, 1)
        dtype, start = self.random.choice([np.uint16, np.uint32, np.int64]), self.random.randrange(3)
        return Step(
            lambda e: wp.fill(row(e).view(dtype)[start:], value(e)),
            lambda e: row(e).view(dtype)[start:].fill(value(e)),
        )

    def deciding(self, scope):
        """A step that sets a flag from a row, and the flag."""
        dtype, row = self.random.choice(FLAG_TYPES), self.row(scope)
        name, size = self.declare(dtype), np.dtype(dtype).itemsize
        step = Step(
            lambda e: kernels()["decide"].launch(
                e.buffers[name].view(np.uint8), row(e), size, grid=1, block=1
            ),
            lambda e: e.buffers[name].fill(int(row(e)[0] % 3 == 0) << 8 * size - 8),
        )
        return step, lambda e: e.buffers[name]

    def when(self, scope):
        (decide, flag), body = self.deciding(scope), self.block(scope, self.random.randrange(3))
        otherwise = self.block(scope, self.random.randrange(2))
        choice = Step(
            lambda e: wp.when(flag(e), body.plan(e), otherwise.plan(e)),
            lambda e: (body if flag(e)[0] else otherwise).run(e),
        )
        return in_order([decide, choice])

    def repeat(self, scope, most=None, fixed=False):
        most = most or self.random.choice([1, 2, 3, 5, 40 if scope.passes < 3 else 2])
        size = self.expression(scope, 1) if not fixed and self.random.random() < 0.35 else None
        indexed = fixed or self.random.random() < 0.7
        within = Scope(
            scope.buffers, scope.shared, scope.indices + indexed, scope.passes * most + 1, scope.forked
        )
        steps, flag = [self.block(within, self.random.randint(1, 3))], None
        if not fixed and self.random.random() < 0.3:
            decide, flag = self.deciding(within)
            steps.append(decide)
        body = in_order(steps)

        def count(e):
            return most if size is None else size(e) % (most + 1)

        def run(e, passes=None):
            for index in range(count(e)) if passes is None else passes:
                if flag and flag(e)[0]:
                    break
                body.run(entered(e, index) if indexed else e)

        return Step(
            lambda e: wp.repeat(
                count(e), lambda i: body.plan(entered(e, i) if indexed else e), most, flag and flag(e)
            ),
            run,
        )

    def indirect(self, scope):
        name, row, launch = self.declare(np.int32), self.row(scope), self.launch(scope)

        def plan(e):
            measure = kernels()["measure"].launch(e.buffers[name], row(e), grid=1, block=1)
            return measure + launch.plan(e, wp.indirect(e.buffers[name], most=2))

        def run(e):
            e.buffers[name][0] = int(row(e)[0] % 5) - 1
            launch.run(e, int(np.clip(e.buffers[name][0], 0, 2)))

        return Step(plan, run)

    def concurrent(self, scope):
        if len(scope.buffers) < 2:
            return self.launch(scope)
        names = self.random.sample(scope.buffers, len(scope.buffers))
        shared = (*scope.shared, names.pop()) if len(names) > 2 else scope.shared
        count = self.random.randint(2, min(3, len(names)))
        scopes = [
            Scope(tuple(names[at::count]), shared, scope.indices, scope.passes + 1, True)
            for at in range(count)
        ]
        branches = [self.block(each, self.random.randint(1, 3)) for each in scopes]
        return Step(lambda e: wp.concurrent([each.plan(e) for each in branches]), in_order(branches).run)

    def temporary(self, scope):
        name, size = object(), self.random.choice([1, 1, 9, 20])
        steps = [
            self.launch(scope, row=lambda e: e.buffers[name][-1], name="put", sized=False),
            self.block(scope, self.random.randrange(3)),
            self.launch(scope, other=lambda e: e.buffers[name][-1]),
        ]
        if self.random.random() < 0.3:
            last = steps[-1]
            steps[-1] = Step(lambda e: wp.repeat(2, lambda _: last.plan(e)), in_order([last, last]).run)
        body = in_order(steps)
        return Step(
            lambda e: body.plan(inner(e, buffers=e.buffers | {name: wp.temporary(np.uint32, (size, WORDS))})),
            lambda e: body.run(inner(e, buffers=e.buffers | {name: np.zeros((size, WORDS), np.uint32)})),
        )

    def chase(self, scope):
        row, key = self.row(scope, written=True), self.expression(scope, 1)

        def plan(e):
            pointer = wp.scratch(np.uint64, 1)
            remember = kernels()["remember"].launch(pointer, row(e), grid=1, block=1)
            return remember + kernels()["follow"].launch(pointer, key(e), grid=1, block=4, touches=[row(e)])

        return Step(plan, lambda e: np.add(row(e)[:4], key(e), out=row(e)[:4]))

    def tally(self, scope):
        if scope.forked:
            return self.launch(scope)
        row = self.row(scope, written=True)

        def run(e):
            row(e)[:1] = e.total[:] = e.total * 5 + row(e)[:1]

        return Step(lambda e: kernels(True)["tally"].launch(wp.updates(row(e)), grid=1, block=1), run)

    def step(self, scope):
        plain = [self.launch] * 5 + [self.copy, self.fill, self.indirect, self.chase, self.tally]
        nested = [self.repeat] * 3 + [
            self.when,
            self.concurrent,
            self.concurrent,
            self.temporary,
            self.temporary,
        ]
        self.budget -= 1
        return self.random.choice(plain + nested * (self.budget > 0 and scope.passes < 100))(scope)

    def block(self, scope, length):
        return in_order([self.step(scope) for _ in range(length)])


class RandomProgram:
    """Top-level steps, and batches that submit them in some order."""

    def __init__(self, random):
        maker, self._random = Maker(random), random
        maker.budget, scope = 14, Scope(tuple(maker.declared))
        self._steps = [maker.step(scope) for _ in range(random.randint(1, 5))]
        self._passes = random.choice([4, 6, 72])
        self._swept = maker.repeat(scope, self._passes, fixed=True) if random.random() < 0.4 else None
        self._declared = maker.declared
        self._whole = random.random() < 0.6

    def plan(self):
        """The plan, and a function that interprets what it submits."""
        random = self._random
        buffers = {name: wp.Buffer(name, *declared) for name, declared in self._declared.items()}
        n, m = wp.Scalar("n", np.int32), wp.Scalar("m", np.uint8, least=1)
        planning = SimpleNamespace(
            buffers=buffers, n=n, m=m, indices=(), minimum=wp.minimum, maximum=wp.maximum
        )
        steps = self._steps + ([self._swept] if self._swept else [])
        schedules = [step.plan(planning) for step in steps]
        schedule = (
            wp.declare(*buffers.values()) + wp.sequence(schedules) + wp.fill(wp.scratch("i8", 2), n * 1)
        )
        if self._whole:
            return wp.Plan(schedule), in_order(steps).run
        edges, batches, runs = np.cumsum([0, *(each.launch_count for each in schedules)]).tolist(), [], []
        for number in range(random.randint(1, 3)):
            spans = [sorted(random.choices(range(len(steps) + 1), k=2)) for _ in range(random.randint(1, 2))]
            times = random.randint(1, 2)
            batches.append(
                wp.batch(f"batch{number}", *(range(edges[a], edges[b]) for a, b in spans)).repeat(times)
            )
            runs += [step for a, b in spans for step in steps[a:b]] * times
        if self._swept:
            each = random.choice([1, 2, self._passes // 2])
            stride, count = schedules[-1].launch_count // self._passes * each, self._passes // each
            order = random.choice([range(count), range(count)[::-1]])
            start = edges[-2] + order[0] * stride
            batches.append(wp.batch("swept", range(start, start + stride)).repeat(count, stride * order.step))
            passes = [number * each + within for number in order for within in range(each)]
            runs.append(Step(None, lambda e: self._swept.run(e, passes)))
        return wp.Plan(schedule, sum(batches), allow_unsubmitted=True), in_order(runs).run

    def memory(self, generator):
        """An environment for the interpreter, with random rows and clear flags."""
        buffers = {
            name: generator.integers(1 << 32, size=shape, dtype=dtype)
            if len(shape) == 2
            else np.zeros(shape, dtype)
            for name, (dtype, shape) in self._declared.items()
        }
        return SimpleNamespace(
            buffers=buffers, total=np.zeros(1, np.uint32), indices=(), minimum=min, maximum=max
        )
