"""Listings as people write and paste them, and what is said when they are wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wholeprog import PlanError, assemble, disassemble
from wholeprog.encoding.sass import (
    Control,
    Directive,
    Immediate,
    Label,
    decode_all,
    format_instruction,
    parse_instruction,
    parse_listing,
)
from wholeprog.encoding.sass.immediates import F16, F32

C = "[B------:R-:W-:-:S01]"

# As nvdisasm prints them. It hides LDG's descriptor, UR6, and all but the sign of the NaN.
PASTED = """\
        /*0100*/                   LDG.E R2, [R2.64+0x10] ;          /* 0x0000100602027981 */
                                                                     /* 0x000ea2000c1e1900 */
        /*0110*/                   FSEL R3, R2, +QNAN , P0 ;         /* 0x7ff8000002037808 */
                                                                     /* 0x004fc80000000000 */
        /*0120*/              @!P0 BRA 0x100 ;                       /* 0xffffffd000008947 */
                                                                     /* 0x000fea000383ffff */
"""
WRITTEN_OUT = """\
.L_x_0:
    /*0000*/ [B------:R-:W2:-:S01]       LDG.E R2, desc[UR6][R2.64+0x10] ;
    /*0010*/ [B--2---:R-:W-:Y:S04]       FSEL R3, R2, +QNAN(0x7ff80000), P0 ;
    /*0020*/ [B------:R-:W-:-:S05]  @!P0 BRA `(.L_x_0) ;
"""
CODE = b"".join(
    word.to_bytes(16, "little")
    for word in (
        0x000EA2000C1E1900_0000100602027981,
        0x004FC80000000000_7FF8000002037808,
        0x000FEA000383FFFF_FFFFFFD000008947,
    )
)


def test_what_nvdisasm_hides_is_written_out():
    assert disassemble(CODE, "sm_86") == WRITTEN_OUT
    assert assemble(WRITTEN_OUT, "sm_86") == CODE
    assert assemble(PASTED, "sm_86") == CODE


@pytest.mark.parametrize("text", [PASTED, WRITTEN_OUT])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda text: text.replace(", ", ",").replace(" ;", "").rstrip(),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: f"// a note: one\n# another\n/* over\n  two lines */\n{text}",
        lambda text: text.replace(";", "; /* why, not; how */"),
    ],
)
def test_text_as_people_save_it(text, save):
    assert assemble(save(text), "sm_86") == CODE


def test_cuobjdumps_headers_are_passed_over():
    header = "Fatbin elf code:\n================\narch = sm_86\ncode version = [1,8]\nhost = linux\n"
    header += 'compile_size = 64bit\n\n\tcode for sm_86\n\t\tFunction : k\n\t.headerflags\t@"EF_CUDA_SM86"\n'
    usage = "Resource usage:\n Common:\n  GLOBAL:4\n Function k:\n  REG:8 STACK:0 CONSTANT[0]:364\n"
    for space in (" ", "\t", "\N{NO-BREAK SPACE}"):
        dump = f"{header}{usage}{PASTED}\t\t..........\n".replace(" ", space)
        assert assemble(dump, "sm_86") == CODE
    with pytest.raises(PlanError, match="line 3, column 1: this listing is for sm_86, not sm_121"):
        assemble(header, "sm_121")


def test_an_edit_to_pasted_text_wins_and_the_hex_fills_in_the_rest():
    def edit(text):
        return text.replace("+0x10]", "+0x20]").replace("FSEL R3", "FSEL R9")

    assert assemble(edit(PASTED), "sm_86") == assemble(edit(WRITTEN_OUT), "sm_86") != CODE


def test_numbered_targets_follow_their_lines_when_lines_are_added():
    edited = PASTED.replace("        /*0120*/", f"{C} NOP ;\n        /*0120*/")
    assert decode_all(assemble(edited, "sm_86"), "sm_86")[-1].operands["target"].offset == 0


def test_a_target_outside_a_fragment_keeps_its_distance():
    assert assemble("\n".join(PASTED.splitlines()[-2:]), "sm_86") == CODE[32:]
    assert assemble("\n".join(PASTED.splitlines()[-2:]).replace("0x100 ", "`(.L_x_9)"), "sm_86") == CODE[32:]
    assert assemble(disassemble(CODE[32:], "sm_86"), "sm_86") == CODE[32:]


def test_labels_directives_and_unscheduled_lines_are_handed_over():
    statements = parse_listing('.kernel "a#b" // c\ntop: again: MOV R4, `(top)\n  BRA again', "sm_121")
    assert [(each.line, each.column) for each in statements] == [(1, 1), (2, 1), (2, 6), (2, 13), (3, 3)]
    directive, top, again, move, branch = (each.item for each in statements)
    assert (directive, top, again) == (Directive(".kernel", '"a#b"'), Label("top"), Label("again"))
    assert (move.operands["a"], move.control, branch.operands["target"]) == (top, None, again)


def test_a_label_can_be_an_immediate():
    code = assemble(f"{C} MOV R4, `(back) ;\n{C} NOP ;\nback:", "sm_86")
    assert decode_all(code, "sm_86")[0].operands["a"] == Immediate(0x20)


def test_no_code_is_no_text():
    assert disassemble(b"", "sm_86") == ""
    assert assemble("// nothing\n", "sm_86") == b""


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("FADD.RN R0, R1, 1e-1", "FADD R0, R1, 0.10000000149011611938"),
        ("FADD R0, R1, 0x3f800000", "FADD R0, R1, 1"),
        ("IADD3 R0, R1, 4294967295, RZ", "IADD3 R0, R1, -0x1, RZ"),
        ("IADD3 R0, PT, P1, R1, R2, R3", "IADD3 R0, PT, P1, R1, R2, R3"),
        ("MOV R0, -1", "MOV R0, 0xffffffff"),
        ("ISETP.GE.AND P0, R1, R2", "ISETP.GE.AND P0, PT, R1, R2, PT"),
        ("IMAD R0, R1, 4, RZ", "IMAD.SHL R0, R1, 0x4, RZ"),
        ("LDS.32 R0, [ R1.X4 - 8 ]", "LDS R0, [R1.X4+-0x8]"),
        ("LDC R0, c[3][0xfff0]", "LDC R0, c[0x3][-0x10]"),
        ("DEPBAR.LE SB0, 1, {1, 3}", "DEPBAR.LE SB0, 0x1, {3,1}"),
        ("HFMA2.MMA R0, -RZ, RZ, 1, -2.5", "HFMA2.MMA R0, -RZ, RZ, 1, -2.5"),
        ("RET.REL.NODEC R4 start", "RET.REL.NODEC R4 `(start)"),
    ],
)
def test_other_spellings(written, printed):
    assert format_instruction(parse_instruction(written, "sm_86"), "sm_86") == f"{printed} ;"


def test_control_fields_are_read():
    control = parse_instruction("[B0-2--5:R1:W3:Y:S12] LDS R0, [R1]", "sm_86").control
    assert control == Control(stall=12, yields=True, write=3, read=1, wait=0b100101)


@pytest.mark.parametrize(
    ("line", "blamed", "message"),
    [
        (f"{C} FMAD R0, R1, R2, R3", "FMAD", "unknown opcode FMAD; did you mean"),
        (f"{C} TEX.LL R0, R1", "TEX", "TEX is not supported: it is for textures"),
        (f"{C} HGMMA R0", "HGMMA", "it is for Hopper's warpgroup matrices"),
        (f"{C} LDCU UR4, c[0x0][0x0]", "LDCU", "sm_86 has no LDCU; it is in sm_121"),
        (f"{C} FADD.SAT.FTZ R0, R1, R2", "FADD", r"in order, its suffixes are \[.FTZ\]\[.RN\|RM"),
        (f"{C} FADD R0, 1, R2", "FADD", "no form of FADD on sm_86 takes R, number, R; it has\n    FADD d:R"),
        (f"{C} FADD R0, R1, R255", "R255", "there is no R255"),
        (f"{C} FADD R0, R1 R2, R3", "R1 R2", "a comma is missing"),
        (f"{C} FADD R0, R1, ~R2", "~R2", "~R2 cannot be inverted here"),
        (f"{C} FADD R0, R1, 1e39", "1e39", "too large for f32"),
        (f"{C} FADD R0, R1, +QNAN", "+QNAN", r"the bits of the \+QNAN are missing.*-hex"),
        (f"{C} FADD R0, R1, +QNAN(0x1)", "+QNAN", "are those of 1.4"),
        (f"{C} HFMA2 R0, R1, 1, 2, R3.H1", "R3.H1", "wrong suffix"),
        (f"{C} DADD R0, R2, 0.1", "0.1", "needs more bits than the upper half of an f64 holds"),
        (f"{C} DADD R0, R3, R4", "R3", "R3 is misaligned"),
        (f"{C} DADD R254, R2, R4", "R254", "R254 to R255 is out of range"),
        (f"{C} MOV R0, 0x100000000", "0x1", "does not fit in 32 bits"),
        (f"{C} MOV R0, 1.5", "1.5", "1.5 is not an integer"),
        (f"{C} MOV R0, 010", "010", "010 is not an integer"),
        (f"{C} MOV R0, UR63", "UR63", "the last register is UR62"),
        (f"{C} MOV R0, c[0x0][0x162]", "c[", "is not a multiple of 4"),
        (f"{C} MOV R0, 32@lo(f)", "32@", "a linker fills them in"),
        (f"{C} S2R R0, SR_NOTHING", "SR_", "SR_NOTHING is not among"),
        (f"{C} LDS R0, [R1+0x800000]", "[R1", "0x800000, is outside -0x800000 to 0x7fffff"),
        (f"{C} LDG.E R0, [R2.64]", "[R2", r"descriptor register of \[R2.64\] is missing"),
        (f"{C} LDGSTS.E [R0], [R2.64]", "[R2", r"descriptor register of \[R2.64\] is missing"),
        (f"{C} IADD3 R0, -R1, -R2, RZ", "IADD3", "cannot negate or invert both"),
        (f"{C} @UP0 MOV R0, R1", "UP0", "UP0 cannot guard MOV"),
        (f"{C} @P7 MOV R0, R1", "P7", "there is no P7"),
        (f"{C} NOP ; EXIT ;", "EXIT", "a line holds one instruction"),
        (f"{C} BRA `(nowhere)", "[B", "the label nowhere is not defined"),
        ("[B------:R-:W-:-:S12] NOP", "[B", "a stall of 12 must yield"),
        ("[B------:R-:W6:-:S01] NOP", "[B", "there is no scoreboard 6"),
        ("[B------:R-:W0:-:S01] STS [R0], R1", "[B", "STS cannot set a write scoreboard"),
        ("[B------:R-:W-:Y:S01] MOV R0, R1.reuse", "[B", "yields cannot have .reuse"),
        ("[stall 4] NOP", "[stall", "cannot read the control fields"),
        ("  NOP ;", "NOP", r"control fields \(bits 105-121\) are missing"),
        ("  NOP ; /* 0x0000000000007918 */", "NOP", "bits 64-127, is missing"),
        ("  .word 0x12345678", ".word", "has no meaning in raw code"),
        ("  first:", "first", "the label first is defined twice"),
        ("  /* never", "/*", "this comment never ends"),
    ],
)
def test_a_bad_line_is_refused_with_its_place(line, blamed, message):
    with pytest.raises(PlanError, match=f"^line 2, column {line.index(blamed) + 1}: .*{message}"):
        assemble(f"first: {C} NOP ;\n{line}\n", "sm_86")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (CODE[:-1], "47 bytes are not a whole number of 16-byte instructions"),
        (CODE + bytes(16), "at offset 0x30: unknown opcode 0x000"),
        (CODE + (0x000FE200_00000000_00000000_00007361).to_bytes(16, "little"), "TEX is not supported"),
        (
            CODE[:16] + CODE[16:28] + b"\x01" + CODE[29:],
            "at offset 0x10: no known form of FSEL .* in bits 96",
        ),
        (b"\x7fELF" + bytes(12), "a whole cubin"),
        ("text", "must be bytes, not str"),
    ],
)
def test_bad_code_is_refused_with_its_offset(code, message):
    with pytest.raises(PlanError, match=message):
        disassemble(code, "sm_86")


@settings(max_examples=400)
@given(st.sampled_from([PASTED, WRITTEN_OUT]), st.integers(0, 500), st.integers(0, 6), st.data())
def test_damaged_text_assembles_or_is_refused(text, start, length, data):
    start %= len(text)
    inserted = data.draw(st.text('RUPZ019x.,;:-+!~|@[]{}()`/*"# \n\N{ARABIC-INDIC DIGIT ONE}', max_size=4))
    try:
        code = assemble(text[:start] + inserted + text[start + length :], "sm_86")
    except PlanError as error:
        assert str(error).startswith("line ")
    else:
        assert assemble(disassemble(code, "sm_86"), "sm_86") == code


@pytest.mark.parametrize(("format", "dtype"), [(F16, np.float16), (F32, np.float32)])
def test_floats_round_as_numpys_do(format, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    values = rng.uniform(-1.99, 1.99, 2000) * 2.0 ** rng.integers(limits.minexp - 30, limits.maxexp, 2000)
    ties = [1 + float(limits.eps) * steps for steps in (0.5, 1.5)] + [float(limits.smallest_subnormal) / 2]
    for value in [*values.tolist(), *ties]:
        assert format.round(value) == int.from_bytes(dtype(value).tobytes(), "little")
