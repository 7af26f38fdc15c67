"""The planner's own kernels, in SASS, so that copies, fills and conditions need no compiler.

They use only instructions that every target has. Argument N stands in the 8-byte slot N.
"""

from __future__ import annotations

from functools import cache

from wholeprog.encoding import methods
from wholeprog.encoding.bank0 import header_offsets
from wholeprog.encoding.sass.table import table_of
from wholeprog.encoding.targets import ADDRESS_LIMIT, Target
from wholeprog.plan.parameters import WORD_BYTES, argument_offset
from wholeprog.qmd.versions import qmd_version
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.listing.reader import read_sass

THREADS = 256
UNITS = (16, 8, 4, 2, 1)  # the bytes that one thread can move
_WIDTHS = {1: ".U8", 2: ".U16", 4: "", 8: ".64", 16: ".128"}

# Thread R0 of block R6 leaves if it is past the end: the last block has `tail` threads with work to do.
_LEAVE_PAST_THE_END = """
    S2R R6, SR_CTAID.X
    LDC R7, {last}
    LDC R8, {tail}
    ISETP.GE.U32.AND P0, PT, R0, R8, PT
    ISETP.EQ.U32.AND P0, PT, R6, R7, P0
    @P0 EXIT
"""

_COPY = f"""
    S2R R0, SR_TID.X
    {_LEAVE_PAST_THE_END}
    LDC.64 R2, {{source}}
    LDC.64 R4, {{destination}}
    IMAD.WIDE.U32 R2, R6, {{block_bytes}}, R2
    IMAD.WIDE.U32 R4, R6, {{block_bytes}}, R4
    IMAD.WIDE.U32 R2, R0, {{unit}}, R2
    IMAD.WIDE.U32 R4, R0, {{unit}}, R4
    LDG.E{{width}} R8, desc[UR4][R2.64]
    STG.E{{width}} desc[UR4][R4.64], R8
"""

# A row of the block writes one element, each thread a unit of it.
_FILL = f"""
    S2R R2, SR_TID.X
    S2R R3, SR_TID.Y
    LDC R4, {{block_x}}
    IMAD R0, R3, R4, R2
    {_LEAVE_PAST_THE_END}
    IMAD R2, R2, {{unit}}, RZ
    {{load_unit}}
    LDC R3, {{block_bytes}}
    LDC.64 R4, {{destination}}
    IMAD.WIDE.U32 R4, R6, R3, R4
    IMAD.WIDE.U32 R4, R0, {{unit}}, R4
    STG.E{{width}} desc[UR4][R4.64], R8
"""

# Thread n writes guard n: four words that turn launches on if the flag chooses that guard, and off if not.
_GATE = f"""
    S2R R0, SR_TID.X
    {_LEAVE_PAST_THE_END}
    IMAD R0, R6, {THREADS}, R0
    LDC.64 R2, {{flag}}
    MOV R11, RZ
    LDG.E{{width}} R10, desc[UR4][R2.64]
    LDC R6, {{if_set}}
    LDC R7, {{if_clear}}
    LOP3.LUT R10, R10, R11, RZ, 0xfc, !PT
    ISETP.NE.U32.AND P0, PT, R10, RZ, PT
    SEL R6, R6, R7, P0
    ISETP.NE.U32.AND P0, PT, R0, R6, PT
    MOV R8, {{header}}
    MOV R9, RZ
    MOV R10, RZ
    SEL R11, RZ, 0x1, P0
    LDC.64 R4, {{guards}}
    IMAD.WIDE.U32 R4, R0, 0x10, R4
    STG.E.128 desc[UR4][R4.64], R8
"""

# Thread n sets size n of the next launch's grid, in its QMD and its bank 0. A launch's grid id is its
# ordinal + 1, which is the next one's ordinal.
_RESIZE = """
    S2R R0, SR_TID.X
    LDC.64 R2, {grid}
    LDC R4, {sizes}
    MOV R8, 0x1
    IMAD.WIDE.U32 R2, R0, 0x4, R2
    ISETP.LT.U32.AND P0, PT, R0, R4, PT
    @P0 LDG.E R8, desc[UR4][R2.64]
    LDC R4, {least}
    ISETP.GE.AND P0, PT, R8, R4, PT
    SEL R8, R8, RZ, P0
    IMAD R4, R0, 0x8, RZ
    LDC R9, c[0x0][R4+{most_offset:#x}]
    ISETP.LT.U32.AND P0, PT, R8, R9, PT
    SEL R8, R8, R9, P0
    LDC R6, {grid_id}
    LDC.64 R2, {qmds}
    IMAD.WIDE.U32 R2, R6, {slot:#x}, R2
    LDG.E R6, desc[UR4][R2.64+{bank_field:#x}]
    LDG.E R5, desc[UR4][R2.64+{bank_field_upper:#x}]
    IMAD.WIDE.U32 R2, R0, 0x4, R2
    STG.E desc[UR4][R2.64+{grid_field:#x}], R8
    LOP3.LUT R5, R5, {upper_bits:#x}, RZ, 0xc0, !PT
    IMAD R5, R5, {bank_scale:#x}, RZ
    IMAD R4, R0, 0x4, RZ
    IMAD.WIDE.U32 R4, R6, {bank_scale:#x}, R4
    {stores}
"""


def _bank0(offset: int) -> str:
    return f"c[0x0][{offset:#x}]"


def _assembled(name: str, target: Target, body: str, arguments: str, **facts: object) -> KernelImage:
    """`arguments` are names with their types, in the order of their slots."""
    pairs = [argument.split(":") for argument in arguments.split()]
    slots = {each: _bank0(argument_offset(target, slot)) for slot, (each, _) in enumerate(pairs)}
    load_uniform = "LDCU" if "LDCU" in table_of(target).opcodes else "ULDC"
    instructions = [
        f"{load_uniform}.64 UR4, {_bank0(target.bank0.memory_descriptor)}",
        *filter(None, map(str.strip, body.format(**slots, **facts).splitlines())),
        "EXIT",
    ]
    header = [f".target {target}", f".kernel {name}", *(f".param {each} {kind}" for each, kind in pairs)]
    (program,) = read_sass("\n".join([*header, *(f"{line} ;" for line in instructions)]), f"<{name}>")
    return program.image(target)


@cache
def copy_kernel(target: Target, unit: int) -> KernelImage:
    arguments = "source:void* destination:void* last:uint32 tail:uint32"
    facts = {"unit": hex(unit), "block_bytes": hex(unit * THREADS), "width": _WIDTHS[unit]}
    return _assembled(f"wholeprog_copy{unit}", target, _COPY, arguments, **facts)


@cache
def fill_kernel(target: Target, unit: int) -> KernelImage:
    """The element follows the four arguments."""
    element = argument_offset(target, 4)
    loads = (
        f"LDC{_WIDTHS[min(unit, WORD_BYTES)]} R{8 + part // 4}, c[0x0][R2+{element + part:#x}]"
        for part in range(0, unit, WORD_BYTES)
    )
    return _assembled(
        f"wholeprog_fill{unit}",
        target,
        _FILL,
        "destination:void* block_bytes:uint32 last:uint32 tail:uint32",
        block_x=_bank0(target.bank0.block_dim),
        unit=hex(unit),
        width=_WIDTHS[unit],
        load_unit="\n".join(loads),
    )


@cache
def gate_kernel(target: Target, flag_bytes: int) -> KernelImage:
    arguments = "flag:void* guards:uint64 last:uint32 tail:uint32 if_set:int32 if_clear:int32"
    header = hex(methods.SET_GLOBAL_RENDER_ENABLE_A.header(3))
    return _assembled(
        f"wholeprog_gate{flag_bytes}", target, _GATE, arguments, width=_WIDTHS[flag_bytes], header=header
    )


@cache
def resize_kernel(target: Target) -> KernelImage:
    """A size below `least`, compared with its sign, counts as 0."""
    version = qmd_version(target)
    bank = version["bank0_address"]
    sizes = header_offsets(target, "grid_dim", "cluster_count")
    return _assembled(
        "wholeprog_resize",
        target,
        _RESIZE,
        "grid:void* qmds:uint64 sizes:uint32 least:int32 most_x:uint32 most_y:uint32 most_z:uint32",
        most_offset=argument_offset(target, 4),
        grid_id=_bank0(target.bank0.grid_id),
        slot=version.slot,
        grid_field=version["grid_x"].low // 8,
        bank_field=bank.low // 8,
        bank_field_upper=bank.low // 8 + 4,
        upper_bits=(ADDRESS_LIMIT - 1) >> (32 + bank.shift),
        bank_scale=1 << bank.shift,
        stores="\n".join(f"STG.E desc[UR4][R4.64+{offset:#x}], R8" for offset in sizes),
    )
