"""Random SM86 programs, as .sass text.

R0-R31, UR0-UR31 and every predicate hold data that is loaded at the start and stored at the end, so a
temporary that is not really free shows in the output. Higher registers keep addresses and counters.
"""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
from hypothesis import strategies as st

import wholeprog as wp
from tests.semantics.scalar import MEANINGS
from tests.semantics.test_opcodes import random_instruction
from wholeprog.encoding import sass
from wholeprog.regions import Program, Refusal, lower
from wholeprog.simulator.jit.handlers import handler_for
from wholeprog.simulator.opcodes.emitter import Unsupported

THREADS, DATA, ROW = 64, 32, 256  # a thread has a row of words in each buffer
FIRST_FILLER, LAST_FILLER = 48, 248
TABLE = 0x170  # the third parameter
HEADER_WORDS = (0x0, 0x8, 0x10)  # the launch's sizes, in pairs
WHOLE_WARP = ("MMA", "SHFL", "MOVM", "MATCH", "REDUX")
SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "32": 4, "64": 8, "128": 16}

# R32 is the thread, R33 its 64 bytes of shared memory, and R34-35 its output. R40-43 count loops.
START = f"""
.target sm_86
.section .nv.constant3
.word {", ".join(str(0x9E37_79B9 * n % 2**32) for n in range(1, 65))}
.kernel random
.param in uint32*
.param out uint32*
.param table struct256
.shared {64 * THREADS}
.stack 64
ULDC.64 UR40, c[0x0][0x118]
S2R R32, SR_TID.X
IMAD.SHL.U32 R33, R32, 0x40, RZ
MOV R38, {4 * ROW}
IMAD.WIDE.U32 R36, R32, R38, c[0x0][0x160]
IMAD.WIDE.U32 R34, R32, R38, c[0x0][0x168]
MOV R46, c[0x0][0x28]
IADD3 R46, R46, -0x40, RZ
"""


@cache
def variants():
    """Of each opcode that only computes."""
    forms = [form for form in sass.forms("sm_86") if form.opcode in MEANINGS]
    return {form: list(form.every_variant()) for form in forms}


def computation(rng, variant):
    """The text of a random instruction whose constants exist, or None if the device does not execute it."""
    instruction = random_instruction(rng, "sm_86", variant)
    for role, operand in instruction.operands.items():
        if isinstance(operand, sass.Constant):
            bank, offset = rng.choice(
                [
                    (0, rng.choice(HEADER_WORDS)),
                    (3, 8 * rng.randrange(32)),
                    *[(0, TABLE + 8 * rng.randrange(32))] * 3,
                ]
            )
            offset += 4 * rng.randrange(2) * (sass.operand_width(instruction, role, "sm_86") == 1)
            instruction = instruction.with_operands(**{role: replace(operand, bank=bank, offset=offset)})
    with suppress(Unsupported):
        handler_for(instruction, "sm_86")
        return sass.format_instruction(instruction, "sm_86")
    return None


def refusal_of(line):
    found = lower(Program("one", [sass.parse_instruction(each, "sm_86") for each in (line, "EXIT")]))
    return found if isinstance(found, Refusal) else None


class Writer:
    """Turns a tree of (kind, seed, children) into lines."""

    def __init__(self):
        self.labels = (f".L{number}" for number in count())
        self.tables, self.functions = [], []

    def lines(self, tree, depth=0):
        return [
            line
            for kind, seed, body in tree
            for line in getattr(self, kind)(random.Random(seed), body, depth)
        ]

    def compute(self, rng, body, depth):
        forms = [form for form in variants() if not (depth and form.opcode.endswith(WHOLE_WARP))]
        # The two chips round their tensor sums differently, so HMMA has tests of its own.
        forms = [form for form in forms if form.opcode != "HMMA"]
        lines = []
        while len(lines) < 3:
            line = computation(rng, rng.choice(variants()[rng.choice(forms)]))
            lines += [line] if line and not refusal_of(line) else []
        return lines

    def shared(self, rng, body, depth):
        offset = 16 * rng.randrange(4)
        places = [
            f"[R33+{offset}]",
            f"[R38.X4+{offset}]",
            f"[R39.X16+{offset}]",
            f"[R33+UR42+{offset - 0x7000}]",
        ]
        setup = ["SHF.R.U32.HI R38, RZ, 0x2, R33", "SHF.R.U32.HI R39, RZ, 0x4, R33", "UMOV UR42, 0x7000"]
        operation = rng.choice(("ADD", "MAX.S32", "EXCH"))
        atomics = [
            f"ATOMS.{operation} {_data(rng)}, {rng.choice(places)}, {_data(rng)}",
            f"ATOMS.{rng.choice(('CAS', 'CAST'))} {_data(rng)}, {places[0]}, R4, R5",
        ]
        moves = [_move(rng, "S", rng.choice(places)) for _ in range(2)]
        return [
            *setup,
            *moves,
            "IADD3 R38, R38, 0x4, RZ",
            _move(rng, "S", "[R38.X4]"),
            _guard(rng) + rng.choice(atomics),
        ]

    def generic(self, rng, body, depth):
        """Each lane's pointer is into shared, local or global memory, as its predicates say."""
        shared, local = (f"@P{number}" for number in rng.sample(range(7), 2))
        place = f"desc[UR40][R36.64+{16 * rng.randrange(4)}]"
        return [
            "MOV R36, R34",
            "MOV R37, R35",
            f"{shared} IADD3 R36, R33, c[0x0][0x18], RZ",
            f"{shared} MOV R37, c[0x0][0x1c]",
            f"{local} IADD3 R36, R46, c[0x0][0x20], RZ",
            f"{local} MOV R37, c[0x0][0x24]",
            *(_move(rng, ".E", place) for _ in range(2)),
            f"QSPC.E.{rng.choice('SLG')} P{rng.randrange(7)}, RZ, [R36]",
        ]

    def indexed(self, rng, body, depth):
        size = rng.choice(list(SIZES)[:-1])
        bank, start = rng.choice(((0, TABLE), (3, 0)))
        in_register = rng.choice((0, start))
        return [
            f"LOP3.LUT R38, {_data(rng)}, {256 - SIZES[size]}, RZ, 0xc0, !PT",
            f"IADD3 R38, R38, {in_register}, RZ",
            f"{_guard(rng)}LDC.{size} {_data(rng, 2)}, c[{bank}][R38+{start - in_register}]",
            f"ULDC.{size} U{_data(rng, 2)}, c[{bank}][{start + SIZES[size] * rng.randrange(32)}]",
        ]

    def branch(self, rng, body, depth):
        skip = next(self.labels)
        return self._converging(
            depth, [f"@P{rng.randrange(7)} BRA {skip}", *self.lines(body, depth + 1), f"{skip}:"]
        )

    def loop(self, rng, body, depth):
        head, counter, again = next(self.labels), f"R{40 + depth}", f"P{rng.randrange(7)}"
        lines = [
            f"LOP3.LUT {counter}, {_data(rng)}, 0x3, RZ, 0xc0, !PT",
            f"{head}:",
            *self.lines(body, depth + 1),
        ]
        lines += [f"IADD3 {counter}, {counter}, -0x1, RZ", f"ISETP.GT.AND {again}, PT, {counter}, RZ, PT"]
        return self._converging(depth, [*lines, f"@{again} BRA {head}"])

    def call(self, rng, body, depth):
        entry, back, kept = next(self.labels), next(self.labels), f"R{40 + depth}"
        lines = [f"{entry}:", *self.lines(body, depth + 1), f"MOV R44, {kept}", "MOV R45, RZ"]
        self.functions += [*lines, "RET.REL.NODEC R44 0x0"]
        return [f"MOV {kept}, {back}", f"CALL.REL.NOINC {entry}", f"{back}:"]

    def switch(self, rng, body, depth):
        jump, first, second, done = (next(self.labels) for _ in range(4))
        offset = 8 * len(self.tables)
        self.tables.append(f".jump_table {offset}, {first}, {second} jump={jump}")
        lines = [
            f"LOP3.LUT R44, {_data(rng)}, 0x4, RZ, 0xc0, !PT",
            f"LDC R44, c[0x2][R44+{offset}]",
            "MOV R45, RZ",
        ]
        lines += [f"{jump}:", "BRX R44 .Lstart", f"{first}:", *self.lines(body, depth + 1), f"BRA {done}"]
        lines += [f"{second}:", f"IADD3 {_data(rng)}, {_data(rng)}, c[0x0][{TABLE}], RZ", f"{done}:"]
        return self._converging(depth, lines)

    def _converging(self, depth, lines):
        after = next(self.labels)
        return [f"BSSY B{depth}, {after}", *lines, f"BSYNC B{depth}", f"{after}:"]


def _data(rng, width=1):
    return f"R{rng.randrange(0, DATA, width)}"


def _guard(rng):
    return rng.choice(("", f"@P{rng.randrange(7)} ", f"@!P{rng.randrange(7)} "))


def _move(rng, space, place):
    size, data = rng.choice(list(SIZES)), _data(rng, 4)
    return _guard(rng) + rng.choice(
        (f"LD{space}.{size} {data}, {place}", f"ST{space}.{size} {place}, {data}")
    )


def trees(depth=3):
    seeds = st.integers(0, 2**32)
    steps = st.tuples(
        st.sampled_from(["compute", "shared", "generic", "indexed", "compute"]), seeds, st.just([])
    )
    if depth:
        steps |= st.tuples(st.sampled_from(["branch", "loop", "call", "switch"]), seeds, trees(depth - 1))
    return st.lists(steps, min_size=1, max_size=2 + depth)


def text_of(body, crowded=False, tables=(), functions=()):
    """With `crowded`, every other register is live as well, and temporaries have to be spilled for."""
    quads = [*range(0, DATA, 4), *range(FIRST_FILLER, LAST_FILLER + 4, 4)[: None if crowded else 0]]
    uniforms = range(0, DATA, 2)
    before = [f"LDG.E.128 R{at}, desc[UR40][R36.64+{4 * at}]" for at in quads]
    before += [f"ULDC.64 UR{at}, c[0x0][{TABLE + 4 * at}]" for at in uniforms]
    before += [
        f"ST{space}.128 [{base}+{4 * at}], R{at}"
        for space, base in (("S", "R33"), ("L", "R46"))
        for at in range(0, 16, 4)
    ]
    before += ["R2P PR, R0, 0x7f", "UR2UP UPR, UR0, 0x7f"]
    after = [f"STG.E.128 desc[UR40][R34.64+{4 * (at + 16 * (at < DATA))}], R{at}" for at in quads]
    after += ["P2R R0, PR, RZ, 0x7f", "UP2UR UR42, UPR, URZ, 0x7f", "LOP3.LUT R0, R0, UR42, RZ, 0x3c, !PT"]
    after += [
        line for at in range(DATA) for line in ("IMAD R0, R0, 0x10dcd, RZ", f"IADD3 R0, R0, UR{at}, RZ")
    ]
    for load, base in (("LDS", "R33"), ("LDL", "R46")):
        for at in range(0, 64, 8):
            after += [f"{load}.64 R2, [{base}+{at}]", "IMAD R0, R0, 0x10dcd, R2", "IMAD R0, R0, 0x10dcd, R3"]
    after += [f"STG.E desc[UR40][R34.64+{4 * (ROW - 1)}], R0", "EXIT"]
    start = START.replace("ULDC.64 UR40", "\n".join([*tables, ".Lstart:", "ULDC.64 UR40"]))
    return "\n".join([start, *before, *body, *after, *functions])


def text_of_tree(tree, crowded):
    writer = Writer()
    return text_of(writer.lines(tree), crowded, writer.tables, writer.functions)


def output(module, target):
    rng = np.random.default_rng(0)
    words = rng.integers(0, 2**32, (THREADS, ROW), np.uint32)
    words[::3] = rng.standard_normal(words[::3].shape, np.float32).view(np.uint32)
    buffers = wp.Buffer("in", np.uint32, words.shape, init=words), wp.Buffer("out", np.uint32, words.shape)
    launch = module["random"].launch(*buffers, rng.bytes(256), grid=1, block=THREADS)
    return wp.run(wp.Plan(launch).realize(target))["out"]
