"""Small kernels that each try one PTX instruction or one line of C++, for comparing two devices.

Every probe has the same shape. Thread i reads its operands from row i of `in`, and writes its results to
row i of `out`. Each operand and result takes one 64-bit word, whatever its type.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from wholeprog.encoding.targets import Target

ROUNDINGS = ("rn", "rz", "rm", "rp")
INTEGERS = ("s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64")
# For each PTX type, the C++ type of a register that holds it, and its constraint in inline assembly.
REGISTERS = {
    **dict.fromkeys(("f16", "bf16", "s16", "u16", "e4m3x2", "e5m2x2"), ("unsigned short", "h")),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "e4m3x4", "e5m2x4"), ("unsigned", "r")),
    **dict.fromkeys(("s8", "u8", "s32", "u32", "b32", "small"), ("unsigned", "r")),
    **dict.fromkeys(("s64", "u64", "b64"), ("unsigned long long", "l")),
    "f32": ("float", "f"),
    "f64": ("double", "d"),
}
PRELUDE = """
typedef unsigned long long word;
template <class T> __device__ T from_word(word bits) { T x; memcpy(&x, &bits, sizeof x); return x; }
template <class T> __device__ word to_word(T x) { word bits = 0; memcpy(&bits, &x, sizeof x); return bits; }
"""
WARP = "0xffffffff"


@dataclass(frozen=True)
class Probe:
    """One kernel.

    Attributes:
        body: C++ that sets r0, r1, ... from a0, a1, ...
        results, operands: their PTX types. "small" is an integer from 0 to 71, for shifts and lanes.
        approximate: NVIDIA does not promise the last bits, so other bits are evidence and no failure.
        whole_warps: a warp's threads pool their operands, so each warp gets numbers of one kind.
    """

    name: str
    body: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    approximate: bool = False
    whole_warps: bool = False

    def source(self, symbol: str) -> str:
        lines = [f'extern "C" __global__ void {symbol}(const word* in, word* out) {{']
        lines.append("  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;")
        for n, kind in enumerate(self.operands):
            lines.append(
                f"  auto a{n} = from_word<{REGISTERS[kind][0]}>(in[i * {len(self.operands)} + {n}]);"
            )
        lines += [f"  {REGISTERS[kind][0]} r{n};" for n, kind in enumerate(self.results)]
        lines.append(f"  {self.body}")
        lines += [f"  out[i * {len(self.results)} + {n}] = to_word(r{n});" for n in range(len(self.results))]
        return "\n".join([*lines, "}\n"])


def assembly(text: str, results: tuple[str, ...], operands: tuple[str, ...]) -> str:
    outputs = ", ".join(f'"={REGISTERS[kind][1]}"(r{n})' for n, kind in enumerate(results))
    inputs = ", ".join(f'"{REGISTERS[kind][1]}"(a{n})' for n, kind in enumerate(operands))
    return f'asm volatile("{text};" : {outputs} : {inputs});'


def ptx(instruction: str, result: str, *operands: str, last: str = "", approximate: bool = False) -> Probe:
    """An instruction with one result. `last` is a constant operand that follows the others."""
    places = ", ".join([*(f"%{n}" for n in range(1 + len(operands))), *([last] if last else [])])
    body = assembly(f"{instruction} {places}", (result,), operands)
    return Probe(f"{instruction} {last}".strip(), body, (result,), operands, approximate)


def cxx(expression: str, result: str, *operands: str, approximate: bool = False) -> Probe:
    return Probe(expression, f"r0 = {expression};", (result,), operands, approximate)


def floats(target: Target) -> Iterator[Probe]:
    arities = {"add": 2, "mul": 2, "fma": 3, "div": 2, "sqrt": 1, "rcp": 1}
    for (name, arity), rounding, kind in product(arities.items(), ROUNDINGS, ("f32", "f64")):
        yield ptx(f"{name}.{rounding}.{kind}", kind, *[kind] * arity)
    for name, modifier in product(("add", "mul", "fma"), ("ftz", "sat")):
        yield ptx(f"{name}.rn.{modifier}.f32", "f32", *["f32"] * arities[name])
    for name, suffix in product(("min", "max"), ("f32", "f64", "NaN.f32", "ftz.f32", "xorsign.abs.f32")):
        yield ptx(f"{name}.{suffix}", suffix[-3:], suffix[-3:], suffix[-3:])
    for comparison, kind in product(("lt", "geu", "num"), ("f32", "f64")):
        yield ptx(f"set.{comparison}.u32.{kind}", "u32", kind, kind)
    for kind in ("f16", "f16x2", "bf16", "bf16x2"):
        for name in ("fma.rn", "fma.rn.relu"):
            yield ptx(f"{name}.{kind}", kind, kind, kind, kind)
        for name in ("min", "max.NaN", *(("add.rn", "mul.rn", "add.rn.ftz.sat") if kind[0] == "f" else ())):
            yield ptx(f"{name}.{kind}", kind, kind, kind)


def integers(target: Target) -> Iterator[Probe]:
    for name, kind in product(("mul.hi", "min", "mul.lo"), ("s32", "u32", "s64", "u64")):
        yield ptx(f"{name}.{kind}", kind, kind, kind)
    for kind, wide in (("s32", "s64"), ("u32", "u64")):
        yield ptx(f"mad.wide.{kind}", wide, kind, kind, wide)
        yield ptx(f"mul24.hi.{kind}", kind, kind, kind)
        yield ptx(f"sad.{kind}", kind, kind, kind, kind)
        yield ptx(f"bfe.{kind}", kind, kind, "small", "small")
        yield ptx(f"dp4a.{kind}.{kind}", kind, kind, kind, kind)
        yield ptx(f"dp2a.lo.{kind}.{kind}", kind, kind, kind, kind)
        for each in (kind, wide):
            yield ptx(f"shr.{each}", each, each, "small")
            yield ptx(f"bfind.{each}", "u32", each)
    for kind in ("b32", "b64"):
        yield from (ptx(f"{name}.{kind}", "u32", kind) for name in ("popc", "clz"))
        yield ptx(f"brev.{kind}", kind, kind)
        yield ptx(f"shl.{kind}", kind, kind, "small")
    for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl"):
        yield ptx(f"prmt.b32{mode}", "b32", "b32", "b32", "b32")
    for side, mode in product("lr", ("wrap", "clamp")):
        yield ptx(f"shf.{side}.{mode}.b32", "b32", "b32", "b32", "small")
    yield from (ptx("lop3.b32", "b32", "b32", "b32", "b32", last=table) for table in ("0x96", "0xe8", "0x1b"))
    yield ptx("add.sat.s32", "s32", "s32", "s32")
    yield ptx("bfi.b32", "b32", "b32", "b32", "small", "small")
    # The divisor is neither 0 nor -1, whose results are undefined.
    for operator, (kind, name) in product("/%", (("s32", "int"), ("s64", "long long"))):
        yield cxx(f"({name})a0 {operator} ({name})(a1 & ~2 | 1)", kind, kind, kind)
        yield cxx(f"(unsigned {name})a0 {operator} (a1 | 1)", kind, kind, kind)


def conversions(target: Target) -> Iterator[Probe]:
    for integer, source, rounding in product(INTEGERS, ("f16", "f32", "f64"), ("rni", "rzi")):
        yield ptx(f"cvt.{rounding}.{integer}.{source}", integer, source)
    for rounding, source in product(("rmi", "rpi"), ("f32", "f64")):
        yield ptx(f"cvt.{rounding}.s32.{source}", "s32", source)
    for rounding in ROUNDINGS:
        for result, source in (("f32", "s32"), ("f32", "u64"), ("f64", "s64"), ("f16", "s32")):
            yield ptx(f"cvt.{rounding}.{result}.{source}", result, source)
        for result, source in (("f32", "f64"), ("f16", "f32"), ("f16", "f64")):
            yield ptx(f"cvt.{rounding}.{result}.{source}", result, source)
        yield from (ptx(f"cvt.{rounding}i.{kind}.{kind}", kind, kind) for kind in ("f32", "f64"))
    for result, source in (("f64", "f32"), ("f32", "f16"), ("f64", "f16")):
        yield ptx(f"cvt.{result}.{source}", result, source)
    for modifiers in ("rn", "rz", "rn.relu"):
        yield ptx(f"cvt.{modifiers}.bf16.f32", "bf16", "f32")
        yield from (ptx(f"cvt.{modifiers}.{pair}.f32", pair, "f32", "f32") for pair in ("f16x2", "bf16x2"))
    yield ptx("cvt.rna.tf32.f32", "tf32", "f32")
    yield ptx("cvt.ftz.sat.f32.f32", "f32", "f32")
    yield from (ptx(f"cvt.sat.{kind}.s32", kind, "s32") for kind in ("s8", "u8", "s16", "u32"))
    yield from (ptx(f"cvt.pack.sat.{kind}.s32.b32", "b32", "s32", "s32", "b32") for kind in ("s8", "u8"))
    for pair in ("e4m3x2", "e5m2x2") if target.float8 else ():
        yield ptx(f"cvt.rn.satfinite.{pair}.f32", pair, "f32", "f32")
        yield ptx(f"cvt.rn.satfinite.relu.{pair}.f16x2", pair, "f16x2")
        yield ptx(f"cvt.rn.f16x2.{pair}", "f16x2", pair)


def warps_and_atomics(target: Target) -> Iterator[Probe]:
    for name, width in product(("", "_up", "_down", "_xor"), (32, 8)):
        yield cxx(f"__shfl{name}_sync({WARP}, a0, a1 % {width}, {width})", "u32", "u32", "small")
    yield from (cxx(f"__{name}_sync({WARP}, a0 < 70)", "u32", "small") for name in ("ballot", "all", "any"))
    yield cxx(f"__match_any_sync({WARP}, a0 % 8)", "u32", "small")
    for name in ("add.s32", "min.s32", "max.u32", "xor.b32"):
        yield ptx(f"redux.sync.{name}", "u32", "u32", last=WARP)
    yield ptx("movmatrix.sync.aligned.m8n8.trans.b16", "b32", "b32")
    # Each thread works on a word of its own, so that the order of the threads does not matter.
    words = {"global": "out + 2 * i", "shared": "shared + threadIdx.x"}
    operations = ("add.u64", "min.s32", "max.u64", "inc.u32", "dec.u32", "xor.b64", "exch.b32", "add.f32",
                  "add.f64", "add.noftz.f16x2")  # fmt: skip
    for (space, address), operation in product(words.items(), operations):
        kind = operation.rpartition(".")[2]
        held, constraint = REGISTERS[kind]
        body = (
            f"__shared__ word shared[1024]; volatile {held}* p = ({held}*)({address}); *p = a0; "
            f'asm volatile("atom.{operation} %0, [%1], %2;" : "={constraint}"(r0) : '
            f'"l"(p), "{constraint}"(a1) : "memory"); r1 = *p;'
        )
        yield Probe(f"atom.{space}.{operation}", body, (kind, kind), (kind, kind))


def tensor_cores(target: Target) -> Iterator[Probe]:
    # The shape and types, and the register type and count of the sums, of A and of B.
    rows = [
        ("m16n8k16.row.col.f32.f16.f16.f32", "f32", 4, "f16x2", 4, 2),
        ("m16n8k8.row.col.f32.f16.f16.f32", "f32", 4, "f16x2", 2, 1),
        ("m16n8k16.row.col.f16.f16.f16.f16", "f16x2", 2, "f16x2", 4, 2),
        ("m16n8k8.row.col.f16.f16.f16.f16", "f16x2", 2, "f16x2", 2, 1),
        ("m16n8k16.row.col.f32.bf16.bf16.f32", "f32", 4, "bf16x2", 4, 2),
        ("m16n8k8.row.col.f32.bf16.bf16.f32", "f32", 4, "bf16x2", 2, 1),
        ("m16n8k8.row.col.f32.tf32.tf32.f32", "f32", 4, "tf32", 4, 2),
        ("m16n8k4.row.col.f32.tf32.tf32.f32", "f32", 4, "tf32", 2, 1),
        ("m8n8k4.row.col.f64.f64.f64.f64", "f64", 2, "f64", 1, 1),
        ("m16n8k32.row.col.s32.s8.s8.s32", "s32", 4, "b32", 4, 2),
        ("m16n8k32.row.col.satfinite.s32.u8.s8.s32", "s32", 4, "b32", 4, 2),
        ("m16n8k16.row.col.s32.u8.u8.s32", "s32", 4, "b32", 2, 1),
        ("m8n8k16.row.col.satfinite.s32.s8.u8.s32", "s32", 2, "b32", 1, 1),
    ]
    for eighth in ("e4m3", "e5m2") if target.float8 else ():
        rows.append((f"m16n8k32.row.col.f32.{eighth}.{eighth}.f32", "f32", 4, f"{eighth}x4", 4, 2))
    for shape, total, sums, factor, a, b in rows:
        results, operands = (total,) * sums, (factor,) * (a + b) + (total,) * sums
        places = iter(range(len(results) + len(operands)))
        groups = ("{" + ", ".join(f"%{next(places)}" for _ in range(n)) + "}" for n in (sums, a, b, sums))
        body = assembly(f"mma.sync.aligned.{shape} {', '.join(groups)}", results, operands)
        yield Probe(f"mma.{shape}", body, results, operands, whole_warps=True)


def approximations(target: Target) -> Iterator[Probe]:
    for name in ("ex2", "lg2", "sin", "cos", "rcp", "rsqrt", "sqrt", "tanh"):
        yield ptx(f"{name}.approx.f32", "f32", "f32", approximate=True)
    yield from (ptx(f"{name}.approx.f16", "f16", "f16", approximate=True) for name in ("ex2", "tanh"))
    yield ptx("rcp.approx.ftz.f64", "f64", "f64", approximate=True)
    yield ptx("div.full.f32", "f32", "f32", "f32", approximate=True)
    for name, (suffix, kind) in product(
        ("exp", "log", "sin", "erf", "cbrt", "atan"), (("f", "f32"), ("", "f64"))
    ):
        yield cxx(f"{name}{suffix}(a0)", kind, kind, approximate=True)


FAMILIES: dict[str, Callable[[Target], Iterator[Probe]]] = {
    "floats": floats,
    "integers": integers,
    "conversions": conversions,
    "warps and atomics": warps_and_atomics,
    "tensor cores": tensor_cores,
    "approximations": approximations,
}
