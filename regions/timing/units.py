"""Which unit runs each opcode."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Pipe:
    """Opcodes that are timed alike.

    Attributes:
        port: their row and column in the latency tables.
        late: they wait in a queue, so only a scoreboard tells when they have read and written.
        read_order: late units with the same name here read their sources in the order of issue.
        write_order: likewise for results.
        forwards: it can take its own results before their scoreboard clears.
    """

    port: str
    opcodes: str
    late: bool = False
    read_order: str | None = None
    write_order: str | None = None
    forwards: bool = False


PIPES = (
    Pipe(
        "alu",
        "BMSK F2FP F2IP FMNMX FSEL FSET FSETP I2FP I2I I2IP IABS IADD IADD3 IMNMX ISETP LEA LOP3 MOV P2R "
        "PLOP3 PRMT SEL SGXT SHF VABSDIFF VABSDIFF4 VIMNMX VIMNMX3 VIADDMNMX RPCMOV",
    ),
    Pipe("fma", "FADD FFMA FHADD FHFMA FMUL IDP IMAD VIADD"),
    Pipe("half", "HADD2 HFMA2 HMUL2"),
    Pipe("half_alu", "HMNMX2 HSET2 HSETP2"),
    Pipe("vote", "VOTE"),
    Pipe("r2p", "R2P"),
    Pipe("pair", "CS2R LEPC NOP PMTRIG"),
    Pipe("tensor", "BMMA HMMA IMMA OMMA QMMA"),
    Pipe(
        "uniform",
        "UBMSK UBREV UF2F UF2I UF2IP UFADD UFFMA UFLO UFMNMX UFMUL UFRND UFSEL UFSET UFSETP UI2F UI2FP "
        "UI2I UIABS UIADD3 UIMAD UIMNMX UISETP ULEA ULOP3 UP2UR UPLOP3 UPOPC UPRMT UR2UP USEL USGXT USHF "
        "CS2UR UF2FP UFHADD UFHFMA UI2IP UVIADD UVIMNMX",
    ),
    Pipe("umov", "UMOV"),
    Pipe("voteu", "ELECT VOTEU"),
    Pipe("uldc", "ULDC"),
    Pipe(
        "branch",
        "ACQBULK BPT BRA BREAK BRX BRXU BSSY BSYNC CALL CGAERRBAR DEPBAR ENDCOLLECTIVE ERRBAR EXIT "
        "NANOSLEEP PREEXIT RET UCGABAR_ARV UCGABAR_WAIT WARPSYNC YIELD",
    ),
    Pipe("queued", "BMOV", late=True),
    Pipe("double", "DADD DFMA DMUL DSETP", late=True, read_order="double", write_order="double"),
    Pipe("tensor", "DMMA", late=True, read_order="dmma", write_order="dmma"),
    Pipe("queued", "BREV F2F F2I FCHK FLO FRND I2F MUFU POPC", late=True, read_order="xu", write_order="xu"),
    Pipe("queued", "CLMAD FENCE LDC MATCH MEMBAR R2UR REDUX S2R", late=True),
    Pipe("queued", "S2UR", late=True, write_order="special"),
    Pipe("ldcu", "LDCU", late=True),
    Pipe("bulk", "UGETNEXTWORKID"),  # ptxas overwrites its sources with no scoreboard
    Pipe("queued", "USETMAXREG USETSHMSZ", late=True),
    Pipe("queued", "SYNCS", late=True, read_order="memory"),
    Pipe(
        "bulk",
        "UBLKCP UBLKPF UBLKRED UMEMSETS UTMACCTL UTMACMDFLUSH UTMALDG UTMAPF UTMAREDG UTMASTG",
        late=True,
        read_order="bulk",
    ),
    Pipe("memory", "ATOMS LDS LDSM MOVM SHFL STS STSM", late=True, read_order="memory", write_order="shared"),
    Pipe(
        "memory",
        "ARRIVES ATOM ATOMG B2R BAR CCTL CCTLL LD LDG LDGDEPBAR LDGSTS LDL QSPC RED REDG ST STG STL "
        "REDAS STAS",
        late=True,
        read_order="memory",
    ),
)

# Where an ISA departs from the table above.
_R2UR = Pipe("r2ur", "R2UR")
DUAL = Pipe("dual", "FMNMX FSEL FSET FSETP IADD IMNMX ISETP MOV SEL VIMNMX")
_HOPPER_DMMA = Pipe("tensor", "DMMA", late=True, read_order="dmma", write_order="dmma", forwards=True)
HOPPER_PIPES = (_R2UR, Pipe("double", "DADD DFMA DMUL DSETP"), _HOPPER_DMMA, Pipe("clmad", "CLMAD"))
BLACKWELL_PIPES = (_R2UR, DUAL)
