"""The opcodes whose results depend on other lanes."""

import operator
from functools import reduce

import numpy as np

from tests.semantics.scalar.conversions import SMALL_FLOATS
from tests.semantics.scalar.thread import as_type, means, pack, saturate
from tests.support.ieee import F32, FORMATS


def mask_of(lanes):
    return sum(1 << lane for lane in lanes)


def values(t, bits=32):
    """Of `a` in each active lane. Fresh ones often repeat, and sometimes all do."""
    machine = t.machine
    first = t.other(machine.active[0]).raw("a", bits)
    if machine.cell("repeats", 0, 0, t.rng.random() < 0.4):
        for lane in machine.active:
            for part in range(bits // 32):
                t.other(lane).word("a", part, first >> 32 * part & 0xFFFF_FFFF)
    return {lane: t.other(lane).raw("a", bits, near=first) for lane in machine.active}


def voters(t):
    return [lane for lane in t.machine.active if t.other(lane).predicate("ps")]


@means("SHFL")
def shuffle(t):
    """As the PTX manual gives shfl.sync."""
    b, c = t.raw("b", 8) % 32, t.raw("c", 8)
    segment = c >> 8 & 31
    min_lane = t.lane & segment
    max_lane = min_lane | c % 32 & ~segment
    source = {"UP": t.lane - b, "DOWN": t.lane + b, "BFLY": t.lane ^ b, "IDX": min_lane | b & ~segment}[
        t["mode"]
    ]
    valid = source >= max_lane if t["mode"] == "UP" else source <= max_lane
    source = source if valid else t.lane
    return {"pd": valid, "d": t.other(source).raw("a") if source in t.machine.active else 0}


@means("VOTE VOTEU")
def vote(t):
    count, everyone = len(voters(t)), len(t.machine.active)
    outcome = {"ALL": count == everyone, "ANY": count > 0, "EQ": count in (0, everyone)}[t["mode"]]
    return {"d": mask_of(voters(t)), "pd": outcome}


@means("MATCH")
def match(t):
    held = values(t, int(t["type"][1:]))
    equals = [lane for lane, value in held.items() if value == held[t.lane]]
    same = equals == t.machine.active
    return {"d": mask_of(equals) * (same or t["mode"] == "ANY"), "pd": same}


@means("REDUX")
def reduce_lanes(t):
    functions = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor, "SUM": operator.add}
    function = (functions | {"MIN": min, "MAX": max})[t["op"]]
    return {"d": reduce(function, (as_type(value, t["type"]) for value in values(t).values()))}


@means("R2UR")
def make_uniform(t):
    held = list(values(t).values())
    return {"d": held[0], "pd": len(set(held)) > 1 or (t["accumulate"] and t.predicate("pd"))}


@means("ELECT")
def elect(t):
    leader = min(voters(t), default=32)
    return {"d": leader, "pd": t.lane == leader}


@means("MOVM")
def transpose(t):
    if t["layout"] == "M832":
        row = [nibble for lane in range(4) for nibble in t.other(t.lane // 4 * 4 + lane).pieces("a", "U4")]
        return {"d": pack(row[t.lane % 4 * 4 :][:4] + row[16 + t.lane % 4 * 4 :][:4], 8)}
    row, first_column = t.lane // 4, t.lane % 4 * 2
    sources = [t.other(column * 4 + row // 2) for column in (first_column, first_column + 1)]
    return {"d": pack([source.pieces("a", "U16")[row % 2] for source in sources], 16)}


BITS = {"B1": 1, "TF32": 32, "BF16": 16} | dict.fromkeys(SMALL_FLOATS, 8)


def width_of(name):
    return BITS.get(name) or int(name[1:])


def encoded(name, number):
    if name in SMALL_FLOATS:
        return int(np.float32(number).astype(SMALL_FLOATS[name]).view(np.uint8)) << 2 * (name == "E2M1")
    return (F32 if name == "TF32" else FORMATS[name.lower()]).bits(number)


def element(t, role, name, lane, index):
    """Element `index` of a lane's fragment. Fresh floats are small whole numbers, so sums are exact."""
    bits, owner = width_of(name), t.other(lane)
    first, count = index * bits // 32, max(bits // 32, 1)
    is_float = name[0] not in "SU" and name != "B1"
    if is_float:
        fresh = pack([encoded(name, t.rng.randrange(-4, 5)) for _ in range(max(32 // bits, 1))], bits)
        fresh += t.rng.getrandbits(13) * (name == "TF32")  # bits that must be ignored
    else:
        fresh = t.rng.choice((t.rng.getrandbits(32), 2**31 - t.rng.randrange(-99, 99)))
    words = [owner.word(role, first + part, fresh >> 32 * part & 0xFFFF_FFFF) for part in range(count)]
    raw = (pack(words, 32) >> index * bits % 32) % 2**bits
    if not is_float:
        return raw if name == "B1" else as_type(raw, name)
    if name in SMALL_FLOATS:
        number = float(np.uint8(raw >> 2 * (name == "E2M1")).view(SMALL_FLOATS[name]))
    else:
        number = F32.value(raw >> 13 << 13) if name == "TF32" else FORMATS[name.lower()].value(raw)
    number = abs(number) if t.decoration(role, "absolute") else number
    return -number if t.decoration(role, "negate") else number


def matrices(t, m, k):
    """A, the transpose of B, and C, from fragments as the PTX manual lays them out for mma.sync."""
    step = max(32 // width_of(t["atype"]), 1)

    def operand(role, name, rows, k):
        def at(row, depth):
            register = depth // (4 * step) * (rows // 8) + row // 8
            return element(t, role, name, row % 8 * 4 + depth // step % 4, register * step + depth % step)

        return [[at(row, depth) for depth in range(k)] for row in range(rows)]

    c = [
        [element(t, "c", t["dtype"], row % 8 * 4 + n // 2, row // 8 * 2 + n % 2) for n in range(8)]
        for row in range(m)
    ]
    a = operand("a", t["atype"], m, k // 2 if t["sparse"] else k)
    return a, operand("b", t["btype"] or t["atype"], 8, k), c


def depths(t, row, k):
    """The column of A in which each stored element of a row stands."""
    if not t["sparse"]:
        return range(k)
    # The columns that four bits of metadata describe, and their valid values.
    span = {"TF32": 2, "S4": 8, "U4": 8}.get(t["atype"], 4)
    codes = (0b0100, 0b1110) if span == 2 else (0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110)
    first = row % 8 * 4 + t.raw("selector") * (k // span // 4) % 4

    def nibbles(lane):
        word = t.other(lane).word("metadata", 0, pack([t.rng.choice(codes) for _ in range(8)], 4))
        return [word >> shift & 15 for shift in range(0, 32, 4)]

    threads = range(first, first + k // span // 4)
    if t.opcode != "HMMA":
        described = [code for lane in threads[row // 8 :: 2] for code in nibbles(lane)]
    else:
        described = [code for lane in threads for code in nibbles(lane)[row // 8 * 4 :][:4]]
    columns = []
    for chunk, code in enumerate(described):
        low, high = code % 4, code // 4
        within = {2: [low // 2], 4: [low, high], 8: [2 * low, 2 * low + 1, 2 * high, 2 * high + 1]}[span]
        columns += [span * chunk + place for place in within]
    return columns


@means("HMMA IMMA BMMA DMMA QMMA")
def multiply_matrices(t):
    shape = t["shape"].replace("x", "")
    m = 16 if shape.startswith("168") else 8
    k = int(shape.removeprefix(f"{m}8"))
    a, b, c = t.machine.cells.get("matrices") or t.machine.cells.setdefault("matrices", matrices(t, m, k))
    multiply = {"AND": operator.and_, "XOR": operator.xor, "": operator.mul}[t["op"]]
    results = []
    for row in range(t.lane // 4, m, 8):
        for column in (t.lane % 4 * 2, t.lane % 4 * 2 + 1):
            terms = [
                c[row][column],
                *map(multiply, a[row], (b[column][depth] for depth in depths(t, row, k))),
            ]
            if t["dtype"] == "S32":
                results.append(saturate(sum(terms), "S32") if t["sat"] else sum(terms))
                continue
            # An exact zero has the sign that IEEE 754 gives a sum: mixed signs make +0, or -0 under .RM.
            negative = (any if t["round"] == "RM" else all)(np.signbit(terms))
            negative &= t["dtype"] == "F64"  # narrower sums give only +0
            results.append(encoded(t["dtype"], sum(terms) or (-0.0 if negative else 0.0)))
    return {"d": pack(results, width_of(t["dtype"]))}
