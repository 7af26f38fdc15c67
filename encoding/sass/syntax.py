"""The text of one operand, read without knowing the instruction, and the kinds that tell forms apart."""

from __future__ import annotations

import re

from wholeprog.encoding.sass.operands import (
    RZ,
    TRUE_PREDICATE,
    ZERO_REGISTER,
    Address,
    CachePolicy,
    CodeOffset,
    Constant,
    ConvergenceBarrier,
    Immediate,
    Label,
    Operand,
    Predicate,
    Register,
    Scoreboard,
    SpecialRegister,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.errors import SassError

NUMBER = "number"
LABEL_NAME = r"[A-Za-z_.$][\w.$]*"

_KINDS: dict[type, str] = {
    Register: "R",
    UniformRegister: "UR",
    Predicate: "P",
    UniformPredicate: "UP",
    CachePolicy: "desc[UR]",
    SpecialRegister: "SR",
    ConvergenceBarrier: "B",
    Scoreboard: "SB",
    CodeOffset: "offset",
    Label: "label",
    **dict.fromkeys((Immediate, int, float, tuple), NUMBER),
}

_NUMBER = re.compile(r"[-+]?(?:\.?\d.*|INF|[QS]NAN.*)|\{.*\}")
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|0|[1-9][0-9]{0,31})")
_PREDICATE = re.compile(r"(!?)(U?)P([0-9]{1,9}|T)")
_REGISTER = re.compile(r"(U?)R([0-9]{1,9}|Z)")
_SOURCE = re.compile(
    r"""(?P<sign>[-~]?) (?P<bar>\|?)
    (?: (?P<register>U?R(?:[0-9]{1,9}|Z)) | c\[(?P<bank>[^]]*)\]\[(?P<sum>[^]]*)\] )
    (?P<inner>(?:\.\w+)*) (?P=bar) (?P<outer>(?:\.\w+)*)""",
    re.VERBOSE,
)
_ADDRESS = re.compile(
    r"(?:desc(?P<explicit>\.explicit)?\[(?P<descriptor>UR(?:[0-9]{1,9}|Z))\])?\[(?P<sum>[^]]*)\]"
)
_POLICY = re.compile(r"desc\[(UR(?:[0-9]{1,9}|Z))\]")
_BASE_SUFFIX = re.compile(r"(?:\.(?P<size>64|U32))?(?:\.X(?P<scale>[0-9]{1,2}))?")
_NUMBERED = re.compile(r"(S?B)([0-9]{1,9})")
_SPECIAL = re.compile(r"S[RM][\w.]+|U?PR|Rpc\.\w+|M[A-Z]+")
_LABEL = re.compile(rf"`\(({LABEL_NAME})\)|({LABEL_NAME})")


def kind_of(operand: object) -> str:
    """What a form must accept to take this operand. A Python number has the kind of an immediate."""
    if kind := _KINDS.get(type(operand)):
        return kind
    if isinstance(operand, Address):
        return "desc[UR]" * bool(operand.descriptor) + ("[R+UR]" if operand.uniform else "[R]")
    if isinstance(operand, Constant):
        return f"c[][{kind_of(operand.index) if operand.index else ''}]"
    return type(operand).__name__


def is_number(token: str) -> bool:
    """Only a slot can read a number, since `1` is other bits in FADD than in IADD3."""
    return _NUMBER.fullmatch(token) is not None


def parse_integer(token: str) -> int:
    if not _INTEGER.fullmatch(token):
        raise SassError(f"{token} is not an integer")
    return int(token, 0)


def parse_operand(token: str) -> Operand:
    """Any operand but a number. `token` holds no spaces."""
    if match := _SOURCE.fullmatch(token):
        return _source(match)
    if match := _PREDICATE.fullmatch(token):
        negate, uniform, number = match.groups()
        if number != "T" and int(number) >= TRUE_PREDICATE:
            raise SassError(f"there is no {uniform}P{number}; the last is {uniform}P{TRUE_PREDICATE - 1}")
        index = TRUE_PREDICATE if number == "T" else int(number)
        return (UniformPredicate if uniform else Predicate)(index, bool(negate))
    if match := _ADDRESS.fullmatch(token):
        return _address(match)
    if match := _POLICY.fullmatch(token):
        return CachePolicy(UniformRegister(_register(match[1]).index))
    if match := _NUMBERED.fullmatch(token):
        return (Scoreboard if match[1] == "SB" else ConvergenceBarrier)(int(match[2]))
    if _SPECIAL.fullmatch(token):
        return SpecialRegister(token)
    if match := _LABEL.fullmatch(token):
        return Label(match[1] or match[2])
    raise SassError(f"cannot read the operand {token!r}" if token else "an operand is missing")


def _register(name: str) -> Register | UniformRegister:
    match = _REGISTER.fullmatch(name)
    if not match:
        raise SassError(f"{name!r} is not a register")
    uniform, number = match.groups()
    if number != "Z" and int(number) >= ZERO_REGISTER:
        raise SassError(f"there is no {name}; register numbers are below {ZERO_REGISTER}")
    return (UniformRegister if uniform else Register)(ZERO_REGISTER if number == "Z" else int(number))


def _source(match: re.Match[str]) -> Operand:
    suffixes = (match["inner"] + match["outer"]).split(".")[1:]
    register = _register(match["register"]) if match["register"] else None
    reuse = isinstance(register, Register) and "reuse" in suffixes
    if reuse:
        suffixes.remove("reuse")
    negate, invert, absolute = match["sign"] == "-", match["sign"] == "~", bool(match["bar"])
    swizzle = ".".join(suffixes)
    if isinstance(register, Register):
        return Register(
            register.index, reuse, negate=negate, absolute=absolute, invert=invert, swizzle=swizzle
        )
    if register:
        return UniformRegister(
            register.index, negate=negate, absolute=absolute, invert=invert, swizzle=swizzle
        )
    names, offset = _terms(match["sum"])
    if len(names) > 1:
        raise SassError(f"{match[0]} has more than one index register")
    index = _register(names[0]) if names else None
    if index and index.index == ZERO_REGISTER:
        index = None
    bank = parse_integer(match["bank"])
    return Constant(bank, offset, index, negate=negate, absolute=absolute, invert=invert, swizzle=swizzle)


def _address(match: re.Match[str]) -> Address:
    names, offset = _terms(match["sum"])
    base, wide, scale, uniform = None, False, 1, None
    for name in names:
        stem, dot, rest = name.partition(".")
        register = _register(stem)
        suffix = _BASE_SUFFIX.fullmatch(dot + rest)
        if isinstance(register, Register) and suffix and not base:
            base, wide, scale = register, suffix["size"] == "64", int(suffix["scale"] or 1)
        elif isinstance(register, UniformRegister) and not dot and not uniform:
            uniform = register
        else:
            raise SassError(f"cannot read {name!r} in the address {match[0]}")
    descriptor = UniformRegister(_register(match["descriptor"]).index) if match["descriptor"] else None
    return Address(base or RZ, offset, wide, scale, uniform, descriptor, bool(match["explicit"]))


def _terms(text: str) -> tuple[list[str], int]:
    """The registers of `R2+UR4+-0x10`, and the sum of its numbers."""
    terms = re.split(r"\+|(?<=\w)(?=-)", text)
    names = [term for term in terms if not is_number(term)]
    return names, sum(parse_integer(term) for term in terms if is_number(term))
