import math
from fractions import Fraction

from tests.semantics.scalar.integers import ORDERINGS, combine
from tests.semantics.scalar.thread import Unknown, Within, flush, means, pack
from tests.support import ieee
from tests.support.ieee import BF16, F16, F32, F64, FORMATS

SCALES = {"": 1, "D2": 0.5, "D4": 0.25, "D8": 0.125, "M2": 2, "M4": 4, "M8": 8}


def format_of(t):
    """Of the sources."""
    if t.opcode[0] == "D":
        return F64
    name = t["format"] or t["type"]
    return BF16 if "BF16" in name else F16 if name else F32


def finish(t, exact, form):
    value = form.rounded(exact, t["round"] or "RN")
    value = flush(value, form) if t["ftz"] else value
    if t["sat"]:
        value = min(value, 1.0) if value > 0 else 0.0
    return form.bits(0.0 if t["relu"] and value <= 0 else value)


def exact_result(t, form, addend_form, side=0):
    a = t.number("a", form, side)
    if "ADD" in t.opcode:
        return ieee.fused(a, 1.0, t.number("b", addend_form, side), t["round"])
    b = t.number("b", form, side)
    if t["ftz"] == "FMZ" and 0 in (a, b):
        a = b = 0.0
    if "MUL" in t.opcode:
        return ieee.product(a * SCALES[t["scale"]], b)
    return ieee.fused(a, b, t.number("c", addend_form, side, near=-a * b), t["round"])


@means("FADD FMUL FFMA UFADD UFMUL UFFMA FHADD FHFMA UFHADD UFHFMA")
def single_arithmetic(t):
    return {"d": finish(t, exact_result(t, format_of(t), F32), F32)}


@means("HADD2 HMUL2 HFMA2")
def half_arithmetic(t):
    t.require(ps="PT")
    if t["ftz"] == "OOB":
        raise Unknown
    form = format_of(t)
    if t["format"] == "F32":
        return {"d": finish(t, exact_result(t, form, form), F32)}
    return {"d": pack([finish(t, exact_result(t, form, form, side), form) for side in (0, 1)], 16)}


@means("DADD DMUL DFMA")
def double_arithmetic(t):
    exact = exact_result(t, F64, F64)
    if exact == exact:
        return {"d": F64.bits(exact, t["round"])}
    operands = [t.raw(role, F64) for role in "bca" if role in t.operands]
    return {"d": next((bits for bits in operands if math.isnan(F64.value(bits))), 0xFFF << 52) | 1 << 51}


def in_total_order(number):
    return number, math.copysign(1, number)


@means("FMNMX UFMNMX HMNMX2")
def least_or_greatest(t):
    form, results = format_of(t), []
    for side in range(1 if form == F32 else 2):
        numbers = [x for role in "ab" if not math.isnan(x := t.number(role, form, side))]
        if len(numbers) < (2 if t["nan"] else 1):
            results.append(form.bits(math.nan))
            continue
        chosen = (min if t.predicate("ps") else max)(numbers, key=in_total_order)
        if t["xorsign"]:
            halves = [{"H0_H0": 0, "H1_H1": 1}.get(t.decoration(role, "swizzle"), side) for role in "ab"]
            differ = (t.raw("a") >> 16 * halves[0] ^ t.raw("b") >> 16 * halves[1]) & form.sign
            chosen = -abs(chosen) if differ else abs(chosen)
        results.append(form.bits(chosen))
    return {"d": pack(results, form.sign.bit_length())}


@means("FSEL UFSEL")
def choose(t):
    role = "a" if t.predicate("ps") else "b"
    number = t.number(role)
    magnitude = t.raw(role) % F32.sign if math.isnan(number) else F32.bits(abs(number))
    negative = bool(t.raw(role) >> 31 and not t.decoration(role, "absolute")) != bool(
        t.decoration(role, "negate")
    )
    return {"d": negative * F32.sign + magnitude}


def holds(t, side=0):
    test, a, b = t["compare"], t.number("a", format_of(t), side), t.number("b", format_of(t), side)
    if math.isnan(a) or math.isnan(b):
        return test in ("T", "NAN") or test.endswith("U")
    return ORDERINGS[test[:2]](a, b) if test[:2] in ORDERINGS else test in ("T", "NUM")


@means("FSETP UFSETP DSETP")
def compare(t):
    if t["compare"] not in ("MIN", "MAX"):
        return {"pd": combine(t, holds(t)), "pd2": combine(t, not holds(t))}
    numbers = [(x, role) for role in "ab" if not math.isnan(x := t.number(role, F64))]
    best = (min if t["compare"] == "MIN" else max)(
        numbers, key=lambda pair: in_total_order(pair[0]), default=(0, "")
    )
    return {"pd": combine(t, best[1] == "a"), "pd2": combine(t, not numbers)}


@means("FSET UFSET")
def compare_to_float(t):
    return {"d": F32.bits(float(combine(t, holds(t))))}


@means("HSETP2")
def compare_halves(t):
    low, high = holds(t, 0), holds(t, 1)
    first, second = (low and high, not (low and high)) if t["h_and"] else (low, high)
    return {"pd": combine(t, first), "pd2": combine(t, second)}


@means("HSET2")
def compare_halves_to_halves(t):
    truth = format_of(t).bits(1) if t["bf"] else 0xFFFF
    return {"d": pack([truth * combine(t, holds(t, side)) for side in (0, 1)], 16)}


@means("FCHK")
def check_division(t):
    a, b = abs(t.number("a")), abs(t.number("b"))
    in_range = 2**-102 <= a < math.inf and 2**-125 <= b < 2**125
    return {"pd": not (in_range and -125 < math.frexp(a)[1] - math.frexp(b)[1] < 127)}


def reciprocal(x):
    return 1 / x if x else math.copysign(math.inf, x)


def root(x):
    return math.sqrt(x) if x >= 0 else math.nan


def sine(turns):
    if not math.isfinite(turns) or turns == 0:
        return turns * 0
    return sine_of_fraction(Fraction(turns))


def sine_of_fraction(turns):
    halves = round(2 * turns)
    return (-1) ** halves * math.sin(math.tau * (turns - Fraction(halves, 2))) + 0.0


FUNCTIONS = {
    "RCP": reciprocal,
    "SQRT": root,
    "RSQ": lambda x: reciprocal(root(x)),
    "EX2": lambda x: 2.0 ** min(x, 999),
    "LG2": lambda x: math.log2(x) if x > 0 else -math.inf if x == 0 else math.nan,
    "SIN": sine,
    "COS": lambda x: sine_of_fraction(Fraction(x) + Fraction(1, 4)) if math.isfinite(x) else math.nan,
    "TANH": math.tanh,
}


@means("MUFU")
def approximate(t):
    name, form = t["function"], FORMATS[t["type"].lower()]
    if name.endswith("64H"):
        word = t.raw("a", ieee.Format(11, 20))
        x = flush(F64.value(word << 32), F64)
        x = abs(x) if t.decoration("a", "absolute") else x
        result = FUNCTIONS[name[:3]](-x if t.decoration("a", "negate") else x)
        return {"d": F64.bits(flush(result, F64)) >> 32}
    x = t.number("a", form)
    result = math.tanh(x) if name == "TANH" else flush(FUNCTIONS[name](flush(x)))
    is_exact = name in ("RCP", "SQRT") or not math.isfinite(result) or result == 0
    cut = name == "EX2" and form != F32 and result < 2.0 ** (1 << form.exponent_bits - 1)
    return {"d": Within(form.bits(result, "RZ" if cut else "RN"), 0 if is_exact else 1)}
