"""The device's half of printf and of failed asserts, in SASS that every target has.

regions/output.py gives the records that these routines write. They keep to what the calling convention lets
a callee change, which is R0, R3 to R15 and the predicates, and they use no stack, no uniform register and no
convergence barrier. Every branch is taken by all the threads that came in or by none, so a partial warp may
call them, and leaves as it came.
"""

from __future__ import annotations

from string import ascii_lowercase

from wholeprog.dtypes import DType
from wholeprog.encoding.targets import Target
from wholeprog.regions import output

PRINTF, RECORD_FAILURE = "printf", "record_failure"
FAILURE_REGISTER = "R9"  # It is free in a call of `__assertfail`, whose line number takes only R8.
ROUTINE_REGISTERS = 24  # what any caller has, with the return address in R20 and R21

_STAR = 1 << len(ascii_lowercase)


def _offsets(record: DType) -> dict[str, int]:
    return {name: place[1] for name, place in dict(record.fields or {}).items()}


def _letters(letters: str) -> int:
    """A mask with bit 0 for a, bit 1 for b, and so on."""
    return sum(1 << ascii_lowercase.index(letter) for letter in set(letters))


def _is_among(predicate: str, mask: int) -> str:
    return f"LOP3.LUT {predicate}, RZ, R12, {mask:#x}, RZ, 0xc0, !PT"


def _set(predicate: str, value: bool) -> str:
    return f"ISETP.{'EQ' if value else 'NE'}.AND {predicate}, PT, RZ, RZ, PT"


def _is_not_null(predicate: str, pointer: int) -> str:
    return f"LOP3.LUT {predicate}, RZ, R{pointer}, R{pointer + 1}, RZ, 0xfc, !PT"


def _advance(guard: str, pointer: int, step: int | str) -> str:
    """Add to a 64-bit pointer, with P0 for the carry."""
    return f"""
        @{guard} IADD3 R{pointer}, P0, R{pointer}, {step}, RZ
        @{guard} IADD3.X R{pointer + 1}, RZ, R{pointer + 1}, RZ, P0, !PT"""


def _append(guard: str, size: int, register: str) -> str:
    """Count 1 or 8 more bytes of the record, and store them if it has room. This changes P0 and P1."""
    return f"""
        ISETP.LT.U32.AND P1, PT, R3, R0, {guard}
        @P1 STG.E.{"U8" if size == 1 else "64"} [R8], {register}
        {_advance("P1", 8, size)}
        @{guard} IADD3 R3, R3, {size}, RZ"""


def _unless_any(predicate: str, label: str) -> str:
    return f"""
        VOTE.ANY P0, {predicate}
        @!P0 BRA `({label})"""


def printf_text(target: Target) -> str:
    """`vprintf`: R4 and R5 point to the format, and R6 and R7 to the arguments. R4 returns how many it took.

    No length is passed, so it reads the format twice: to measure the record, and then to write it.

    R0 is the room in the record, which is 0 on the first pass and where the ring is full. R3 is the bytes
    so far, R8 and R9 point to the next, R12 is the character, and R13 is the precision or -1. P6 is set on
    the second pass, P5 until the format ends, P4 inside a conversion and P3 after a wide length.
    """
    header, dropped = output.RING_HEADER.itemsize, _offsets(output.RING_HEADER)["dropped"]
    return f"""
    {PRINTF}:
        MOV R8, R4
        MOV R9, R5
        MOV R14, R6
        MOV R15, R7
        MOV R0, RZ
        {_set("P6", False)}
    printf_pass:
        MOV R3, RZ
        {_set("P4", False)}
        {_is_not_null("P5", 4)}
    printf_character:
        MOV R12, RZ
        @P5 LD.E.U8 R12, [R4]
        {_advance("P5", 4, 1)}
        {_append("P5", 1, "R12")}
        ISETP.NE.AND P5, PT, R12, RZ, PT
        ISETP.NE.AND P2, PT, R12, RZ, P4
        ISETP.EQ.AND P1, PT, R12, {ord("%")}, !P4
        @P1 MOV R13, 0xffffffff
        @P1 {_set("P3", False)}
        @P1 {_set("P4", True)}
        {_unless_any("P2", "printf_next")}

        // The threads with P2 are at a character inside a conversion.
        ISETP.EQ.AND P0, PT, R12, {ord("%")}, P2
        @P0 {_set("P4", False)}
        ISETP.EQ.AND P0, PT, R12, {ord(".")}, P2
        @P0 MOV R13, RZ
        IADD3 R10, R12, {-ord("0")}, RZ
        ISETP.LT.U32.AND P0, PT, R10, 10, P2
        ISETP.NE.AND P0, PT, R13, -1, P0
        @P0 IMAD R13, R13, 10, R10

        // R12 becomes the bit of its letter or of a star, and 0 in every other thread.
        ISETP.EQ.AND P1, PT, R12, {ord("*")}, P2
        LOP3.LUT R10, R12, {ord("a") - ord("A")}, RZ, 0xfc, !PT
        IADD3 R10, R10, {-ord("a")}, RZ
        ISETP.LT.U32.AND P0, PT, R10, {len(ascii_lowercase)}, P2
        SEL R12, RZ, {_STAR:#x}, !P1
        @P0 MOV R12, 1
        @P0 SHF.L.U32 R12, R12, R10, RZ
        {_is_among("P0", _letters(output.WIDE_LENGTHS + output.ALWAYS_WIDE))}
        @P0 {_set("P3", True)}
        {_is_among("P0", _letters("c") | _STAR)}
        @P0 {_set("P3", False)}
        {_is_among("P0", _letters(ascii_lowercase) & ~_letters(output.LENGTHS))}
        @P0 {_set("P4", False)}
        {_is_among("P2", _letters(output.TAKE_ARGUMENTS) | _STAR)}
        {_unless_any("P2", "printf_next")}

        // Those with P2 take an argument, which has 8 bytes if they have P3. With no arguments it is 0.
        ISETP.EQ.AND P1, PT, RZ, RZ, P6
        @!P2 {_set("P1", False)}
        @P1 IADD3 R14, R14, 1, RZ
        IADD3 R10, RZ, -R3, RZ
        LOP3.LUT R10, R10, {output.RECORD_ALIGNMENT - 1}, RZ, 0xc0, !PT
        ISETP.LT.U32.AND P1, PT, R3, R0, P2
        {_advance("P1", 8, "R10")}
        @P2 IADD3 R3, R3, R10, RZ
        {_is_not_null("P1", 6)}
        @!P2 {_set("P1", False)}
        LOP3.LUT R10, R6, 4, RZ, 0xc0, !PT
        SEL R10, R10, RZ, P3
        {_advance("P1", 6, "R10")}
        MOV R10, RZ
        MOV R11, RZ
        @P1 LD.E R10, [R6]
        {_advance("P1", 6, 4)}
        @!P3 {_set("P1", False)}
        @P1 LD.E R11, [R6]
        {_advance("P1", 6, 4)}
        {_append("P2", 8, "R10")}
        {_is_among("P0", _STAR)}
        ISETP.NE.AND P0, PT, R13, -1, P0
        @P0 MOV R13, R10
        {_is_not_null("P0", 10)}
        {_is_among("P2", _letters("s"))}
        @!P0 {_set("P2", False)}

        // Those with P2 copy a string, up to its NUL or its precision.
    printf_string:
        {_unless_any("P2", "printf_next")}
        MOV R12, RZ
        ISETP.NE.AND P1, PT, R13, RZ, P2
        @P1 LD.E.U8 R12, [R10]
        {_advance("P2", 10, 1)}
        @P2 IADD3 R13, R13, -1, RZ
        {_append("P2", 1, "R12")}
        ISETP.NE.AND P2, PT, R12, RZ, PT
        BRA `(printf_string)

    printf_next:
        VOTE.ANY P0, P5
        @P0 BRA `(printf_character)
        MOV R12, {output.RECORD_END:#x}
        {_append("PT", 1, "R12")}
        @P6 BRA `(printf_done)

        // Reserve the record. A null format, which leaves P5 unset, has none and returns -1.
        MOV R4, R8
        MOV R5, R9
        MOV R6, R14
        MOV R7, R15
        {_is_not_null("P5", 4)}
        IADD3 R0, R3, {output.RECORD_ALIGNMENT - 1}, RZ
        LOP3.LUT R0, R0, {-output.RECORD_ALIGNMENT & 0xFFFF_FFFF:#x}, RZ, 0xc0, !PT
        IADD3 R10, R0, {output.RECORD_ALIGNMENT}, RZ
        MOV R11, RZ
        LDC.64 R8, c[0x0][{target.bank0.printf_ring:#x}]
        @P5 ATOMG.E.ADD.64.STRONG.GPU PT, R12, [R8], R10
        IADD3 R14, P0, R12, R10, RZ
        IADD3.X R15, RZ, R13, RZ, P0, !PT
        ISETP.LE.U32.AND P2, PT, R14, {output.RING_CAPACITY:#x}, P5
        ISETP.EQ.AND P2, PT, R15, RZ, P2
        ISETP.EQ.AND P1, PT, RZ, RZ, P5
        @P2 {_set("P1", False)}
        MOV R10, 1
        @P1 ATOMG.E.ADD.64.STRONG.GPU PT, R10, [R8+{dropped:#x}], R10
        @!P2 MOV R0, RZ
        {_advance("P2", 8, "R12")}
        @P2 STG.E [R8+{header:#x}], R0
        {_advance("P2", 8, header + output.RECORD_ALIGNMENT)}
        SEL R14, RZ, 0xffffffff, P5
        {_set("P6", True)}
        BRA `(printf_pass)
    printf_done:
        MOV R4, R14
        RET.REL.NODEC R20 0x0"""


def record_failure_text(target: Target) -> str:
    """Logs `__assertfail`'s arguments, the thread's place, and the `Failure` that is in R9."""
    size = output.FAILURE_RECORD.itemsize
    at = {name: size + offset for name, offset in _offsets(output.FAILURE_RECORD).items()}
    places = "".join(
        f"""
        S2R R0, SR_{register}.{axis}
        @P1 STG.E [R14+{at[field] + 4 * number:#x}], R0"""
        for field, register in (("block", "CTAID"), ("thread", "TID"))
        for number, axis in enumerate("XYZ")
    )
    return f"""
    {RECORD_FAILURE}:
        LDC.64 R14, c[0x0][{target.bank0.failure_log:#x}]
        MOV R0, 1
        ATOMG.E.ADD.STRONG.GPU PT, R0, [R14], R0
        ISETP.LT.U32.AND P1, PT, R0, {output.MOST_FAILURES}, PT
        IMAD.WIDE.U32 R14, R0, {size}, R14
        @P1 STG.E.64 [R14+{at["message"]:#x}], R4
        @P1 STG.E.64 [R14+{at["file"]:#x}], R6
        @P1 STG.E [R14+{at["line"]:#x}], R8
        @P1 STG.E.64 [R14+{at["function"]:#x}], R10
        {places}
        @P1 STG.E [R14+{at["failure"]:#x}], {FAILURE_REGISTER}
        MEMBAR.SC.SYS
        RET.REL.NODEC R20 0x0"""
