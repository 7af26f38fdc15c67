import math

import ml_dtypes
import numpy as np

from tests.semantics.scalar.thread import Unknown, flush, means, pack, saturate
from tests.support import ieee
from tests.support.ieee import F32, F64, FORMATS, TF32

TO_WHOLE = {"ROUND": "RN", "FLOOR": "RM", "CEIL": "RP", "TRUNC": "RZ"}
SMALL_FLOATS = {
    "E5M2": ml_dtypes.float8_e5m2,
    "E4M3": ml_dtypes.float8_e4m3fn,
    "E3M2": ml_dtypes.float6_e3m2fn,
    "E2M3": ml_dtypes.float6_e2m3fn,
    "E8": ml_dtypes.float8_e8m0fnu,
    "E2M1": ml_dtypes.float4_e2m1fn,
}


def source(t, role="a"):
    form = FORMATS[t["atype"].lower()]
    return t.number(role, form, flushes=form == F32)


def to_integer(t, number):
    if math.isnan(number):
        top_bit = 1 << int(t["dtype"][1:]) - 1
        return 0 if t["ntz"] else -top_bit if t["dtype"][0] == "S" else top_bit
    number = max(number, 0) if t["relu"] else number
    return saturate(
        number if math.isinf(number) else ieee.to_integer(number, TO_WHOLE[t["round"]]), t["dtype"]
    )


@means("F2I UF2I")
def float_to_integer(t):
    return {"d": to_integer(t, source(t))}


@means("I2F UI2F I2FP UI2FP")
def integer_to_float(t):
    if t["atype"].endswith("64"):
        number = t.integer("a", t["atype"])
    else:
        number = t.pieces("a", t["atype"])[int((t.decoration("a", "swizzle") or "0")[-1])]
    return {"d": FORMATS[t["dtype"].lower()].bits(number, t["round"])}


def widened_nan(t):
    """A NaN in f64 keeps its payload, and its sign whatever the operand's modifiers, and is quiet."""
    form = FORMATS[t["atype"].lower()]
    bits = t.raw("a", form) >> (16 if t.decoration("a", "swizzle") else 0)
    negative = bool(bits & form.sign)
    return negative << 63 | 0xFFF << 51 | bits % 2**form.fraction_bits << 52 - form.fraction_bits


@means("F2F UF2F FRND UFRND")
def float_to_float(t):
    number, form, mode = source(t), FORMATS[t["dtype"].lower()], t["round"]
    if form == F64 and math.isnan(number):
        return {"d": widened_nan(t)}
    if t["atype"] == "F64" and math.isnan(number):
        return {"d": (t.raw("a", F64) >> 63) * form.sign | form.infinity | 1 << form.fraction_bits - 1}
    if mode in TO_WHOLE and math.isfinite(number):
        number = math.copysign(ieee.to_integer(number, TO_WHOLE[mode]), number)
    number = form.rounded(number, TO_WHOLE.get(mode, mode))
    return {"d": form.bits(flush(number) if t["ftz"] and form == F32 else number)}


def merged(t, parts, bits):
    kept = t.raw("c") >> (16 if t.decoration("c", "swizzle") == "H1" else 0) if "c" in t.operands else 0
    return {"d": pack(parts, bits) + (kept << bits * len(parts))}


@means("I2I UI2I")
def narrow(t):
    return {"d": saturate(t.integer("a", "S32"), t["dtype"])}


@means("I2IP UI2IP")
def pack_integers(t):
    if not t["sat"]:
        raise Unknown
    numbers = [saturate(t.integer(role, "S32"), t["dtype"]) for role in "ba"]
    return merged(t, [max(x, 0) if t["sat"] == "SATRELU" else x for x in numbers], int(t["dtype"][1:]))


@means("F2IP UF2IP")
def pack_floats_as_integers(t):
    return merged(t, [to_integer(t, source(t, role)) for role in "ba"], 8)


def scale(t, number):
    if math.isnan(number):
        return 255
    below = [code for code in range(256) if 2.0 ** (code - 127) <= abs(number)] or [0]
    code = min(below[-1] + (t["round"] == "RP" and 2.0 ** (below[-1] - 127) < abs(number)), 255)
    return min(code, 254) if t["satfinite"] else code


def narrowed(t, number):
    if t["dtype"] == "E8":
        return scale(t, number)
    number = 0.0 if t["relu"] and number <= 0 else number
    if dtype := SMALL_FLOATS.get(t["dtype"]):
        limits = ml_dtypes.finfo(dtype)
        if math.isnan(number):
            return 2 ** (limits.bits - 1) - 1
        return int(
            np.float32(np.clip(number, -float(limits.max), float(limits.max))).astype(dtype).view(np.uint8)
        )
    form = TF32 if t["dtype"] == "TF32" else FORMATS[t["dtype"].lower()]
    bits = form.bits(number, t["round"])
    return bits - (bool(t["satfinite"]) and math.isinf(form.value(bits)))


@means("F2FP UF2FP")
def pack_floats(t):
    if t["dtype"] in SMALL_FLOATS.keys() - {"E8"} and not t["satfinite"]:
        raise Unknown
    if dtype := SMALL_FLOATS.get(t["atype"]):
        bits = ml_dtypes.finfo(dtype).bits
        pair = t.pieces("b", "U8" if bits == 4 else "U16")[int((t.decoration("b", "swizzle") or "0")[-1])]
        numbers = [
            float(np.uint8((pair >> shift) % 2**bits).view(dtype)) for shift in (0, 4 if bits == 4 else 8)
        ]
    elif t["atype"] in ("F16", "BF16"):
        numbers = [t.number("b", FORMATS[t["atype"].lower()], side) for side in (0, 1)]
    else:
        numbers = [t.number(role) for role in "ba" if role in t.operands]
    if "scale" in t.operands:
        scales = t.pieces("scale", "U8")[2 * (t.decoration("scale", "swizzle") == "H1") :]
        numbers = [
            n * (math.nan if e == 255 else 2.0 ** (e - 127)) for n, e in zip(numbers, scales, strict=False)
        ]
    parts = [narrowed(t, number) for number in numbers]
    if t["dtype"] == "TF32":
        return {"d": parts[0] << 13}
    return merged(t, parts, 4 if t["dtype"] == "E2M1" else 8 if t["dtype"] in SMALL_FLOATS else 16)
