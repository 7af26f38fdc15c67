"""The functions that compiled code expects the CUDA driver to supply, and the code that stands in for them.

A call of one becomes a branch to a stub after the kernel's code. The stub calls a routine in the way that
whole-program code calls any function, so the hazard checker and the lowering need to know nothing more.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

from wholeprog.encoding.sass import Control, Instruction, Label, build, encode, parse_listing
from wholeprog.encoding.sass.codec import code_of
from wholeprog.encoding.sass.instruction import MAX_STALL, SCOREBOARDS
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.regions.cubin import routines
from wholeprog.regions.cubin.patching import PatchedCode
from wholeprog.regions.output import Failure

FUNCTION_ALIGNMENT = 128


class Import(IntEnum):
    """Where code loads such a function's address from bank 4, it finds this number."""

    PRINTF = 1
    ASSERT = 2
    FREE = 3
    REMOTE_COPY = 4


_BY_NAME = {
    "vprintf": Import.PRINTF,
    "__assertfail": Import.ASSERT,
    "__assert_fail": Import.ASSERT,  # the C library's wrapper of it, which -G does not inline
    "free": Import.FREE,
}
# sm_121 has no instruction for a bulk copy to another block, so code calls these for that case alone.
_REMOTE_COPIES = re.compile(r"__cuda_syscall_cp_\w*async_bulk")

# Their speed does not matter, so every instruction waits for all that came before it.
_UNHURRIED = Control(stall=MAX_STALL, yields=True, wait=(1 << SCOREBOARDS) - 1)
_CONTROLS = {
    **dict.fromkeys(("LD", "LDC", "ATOMG", "S2R"), replace(_UNHURRIED, write=0)),
    "STG": replace(_UNHURRIED, read=0),
}


def import_named(symbol: str) -> Import | None:
    return Import.REMOTE_COPY if _REMOTE_COPIES.match(symbol) else _BY_NAME.get(symbol)


@dataclass(frozen=True)
class ImportCall:
    """The offset of a call, and what it may reach. Of several, the register that it calls through tells."""

    at: int
    candidates: tuple[Import, ...]


@dataclass(frozen=True)
class Appended:
    """Where the added code starts: each call's stub, by the offset of the call, and each routine by name."""

    stubs: dict[int, int]
    routines: dict[str, int]


def supply_imports(code: PatchedCode, calls: Sequence[ImportCall]) -> Appended:
    """Append stubs and routines to the code, and send each of the calls to its stub."""
    target, reached = code.target, {each for call in calls for each in call.candidates}
    items = list(_parsed("".join(_stub_text(call, code[call.at]) for call in calls), target))
    if Import.PRINTF in reached:
        items += _parsed_routine(routines.printf_text(target), target)
    if reached - {Import.PRINTF}:
        items += _parsed_routine(routines.record_failure_text(target), target)

    labels: dict[str, int] = {}
    placed: dict[int, Instruction] = {}
    for item in items:
        at = len(code) + INSTRUCTION_BYTES * len(placed)
        if isinstance(item, Label):
            labels[item.name] = at
        else:
            placed[at] = item.with_control(_CONTROLS.get(item.opcode, _UNHURRIED))
    code.extend(code_of(encode(instruction, target, at, labels) for at, instruction in placed.items()))
    padding = -len(code) % FUNCTION_ALIGNMENT // INSTRUCTION_BYTES
    code.extend(code_of([encode(build("NOP", target, control=Control()), target)] * padding))

    stubs = {call.at: labels[f"stub_{call.at}"] for call in calls}
    for at, stub in stubs.items():
        code.jump_instead(at, stub)
    names = (routines.PRINTF, routines.RECORD_FAILURE)
    return Appended(stubs, {name: labels[name] for name in names if name in labels})


def _parsed(text: str, target: Target) -> Iterator[Instruction | Label]:
    """`text` has an instruction or a label on each line."""
    ended = re.sub(r"(?m)(?<=[^:\s])$", " ;", text)
    for statement in parse_listing(ended, target):
        assert isinstance(statement.item, Instruction | Label)
        yield statement.item


@cache
def _parsed_routine(text: str, target: Target) -> tuple[Instruction | Label, ...]:
    return tuple(_parsed(text, target))


def _stub_text(call: ImportCall, instruction: Instruction) -> str:
    text = f"\nstub_{call.at}:"
    for callee in call.candidates[:-1]:
        text += f"""
            ISETP.NE.AND P0, PT, {instruction.operands["a"]}, {callee.value}, PT
            @P0 BRA `(not_{callee.name}_{call.at})
            {_stand_in(callee, call.at)}
        not_{callee.name}_{call.at}:"""
    return text + _stand_in(call.candidates[-1], call.at)


def _stand_in(callee: Import, at: int) -> str:
    def calling(routine: str) -> str:
        return f"""
            MOV R20, `(after_{callee.name}_{at})
            MOV R21, RZ
            CALL.REL.NOINC `({routine})
        after_{callee.name}_{at}:"""

    back = f"BRA {at + INSTRUCTION_BYTES:#x}"
    if callee is Import.PRINTF:
        return f"{calling(routines.PRINTF)}\n{back}"
    failing = f"""
        MOV {routines.FAILURE_REGISTER}, {Failure[callee.name].value}
        {calling(routines.RECORD_FAILURE)}
        BPT.TRAP 0x1"""
    if callee is Import.FREE:  # With no malloc, only a null pointer can rightly be freed.
        return f"\nLOP3.LUT P0, RZ, R4, R5, RZ, 0xfc, !PT\n@!P0 {back}{failing}"
    return failing
