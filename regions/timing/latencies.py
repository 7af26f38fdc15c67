"""Cycles that must pass between the issue of two instructions that touch one register.

Unless a comment says otherwise, a figure is NVIDIA's own, as published in Mesa's NAK compiler
(`sm80_instr_latencies.rs`, and `latencies/sm100/*.csv` for Blackwell). "ptxas" marks one that is the least
distance in the compiler's output. `python -m tests.typed.witness` holds every figure against that output.

In each table a column is the earlier instruction's port and a row the later one's (see `units.py`). `*` is
every port not named, and `.` leaves the figure to a table further down, or else at 1.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Literal, TypeAlias

from wholeprog.encoding.sass.instruction import RegisterFile
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.regions.timing.units import BLACKWELL_PIPES, HOPPER_PIPES, PIPES, Pipe

Dependence: TypeAlias = Literal["read-after-write", "write-after-write", "write-after-read"]
RAW: Dependence = "read-after-write"
WAW: Dependence = "write-after-write"
WAR: Dependence = "write-after-read"

SCOREBOARD_DELAY = 2  # a scoreboard looks clear until this many cycles after the instruction that sets it

# ptxas seldom uses the early half of a wide multiply, and the scheduler never does.
_WHOLE = {"low": "high", "addend": "fma"}
_AFTER_READ, _AFTER_WIDE_READ = 2, 4  # ptxas: no register is overwritten sooner
_TENSORS = ("tensor0", "tensor", "tensor2")
_SLOW_WRITERS = ("queued", "memory", "double", "ldcu", "half_alu")
# A guard lengthens write-after-write distances. The scheduler always leaves the longest in NVIDIA's tables:
# before a write of fixed latency, and before one of those above.
_GUARDED_WRITES = {"R": (4, 6), "P": (2, 13), "UR": (1, 14), "UP": (1, 1)}
_GUARDED_WRITE_AFTER_TENSOR = 6

# Blackwell's kinds of ALU are timed as "alu" where no table names them.
_OTHERWISE = {"dual": "alu", "add64": "alu", "compare64": "alu"}

Tables: TypeAlias = tuple[tuple[Dependence, RegisterFile, str], ...]

_SHARED: Tables = (
    (RAW, "R", """
                                alu,vote  fma  low  high  pair  half  half_alu  half_f32
        alu,r2p,r2ur                   4    5    3     5     6     5         5         5
        fma                            5    4    2     4     6     5         5         5
        factor                         5    4    4     6     6     5         5         5
        addend                         3    2    2     2     4     3         3         3
        half                           5    5    3     5     6     4         5         5
        half_alu                       5    5    3     5     6     5         4         5
        half_f32                       5    5    3     5     6     5         5         5
        tensor0,tensor,tensor2         7    7    7     7     7     7         7         7
        double,clmad                   6    6    6     6     6     6         6         6
        queued,branch                  4    4    4     4     4     4         4         4
        memory                         5    5    5     5     5     5         5         5
    """),
    (RAW, "P", """
                    alu,vote  fma  half_alu  r2p
        alu,r2p            4    5         5    5
        fma                5    4         5    5
        half_alu          13   13         5   13
        *                 13   13        13   13
    """),
    (RAW, "UR", """
                                uniform  umov,uldc,voteu
        uniform                       4                2
        umov                          7                2
        queued,memory,double,bulk     9                2
        branch                       10                3
        uldc,ldcu                    12                5
        *                             6                2
    """),
    (RAW, "UP", """
                      uniform  voteu
        uniform             4      1
        branch              9      2
        guard,uldc,ldcu    11      5
        *                   6      1
    """),
    (WAW, "R", """
                                  alu,vote,fma,low,high,pair,half,half_alu,half_f32
        tensor0,tensor,tensor2    2
    """),
    (WAW, "P", """
                                        alu,vote,fma,r2p
        half_alu,double,queued,memory   2
    """),
    (WAW, "UR", """
                           uniform  umov,uldc,voteu
        umov,uldc,voteu,r2ur     7                .
        queued,ldcu              4                4
    """),
    (WAW, "UP", """
                uniform
        voteu         7
    """),
    (WAR, "R", """
                                                alu,r2p,fma,factor,addend,half,half_alu,half_f32
        tensor0,tensor,tensor2,queued,memory    2
    """),
    (WAR, "UR", """
                           uniform
        umov,uldc,voteu          3
    """),
    (WAR, "UP", """
                alu,uniform
        voteu             2
    """),
)  # fmt: skip

_AMPERE: Tables = (
    (RAW, "R", """
                                  tensor0  tensor  tensor2
        addend,queued,branch           11      14       22
        memory                         12      15       23
        tensor0,tensor,tensor2         14      16       24
        *                              13      16       24
    """),
    (WAW, "R", """
                                  tensor0  tensor  tensor2
        tensor0,tensor,tensor2          4       8       16
        queued,memory,double            7      10       18
        *                               8      11       19
    """),
    (WAR, "R", """
                                                              tensor2
        alu,vote,fma,low,high,pair,half,half_alu,half_f32           7
    """),
)  # fmt: skip

# No table for Hopper is published. These are the A100's and B100's figures, which ptxas agrees with.
_HOPPER: Tables = (
    (RAW, "R", """
                        double  clmad
        double               8     12
        clmad               10      8
        addend               8     10
        queued,branch        6      8
        memory               7      9
        *                   10     12
    """),
    (RAW, "P", """
                            double
        alu,r2p,fma,double       6
        *                       14
    """),
)  # fmt: skip

_BLACKWELL: Tables = (
    # ptxas, which leaves the consumer chips 9 cycles more after HMMA than the B100's table does, as NAK does.
    (RAW, "R", """
                          tensor  tensor2
        tensor,tensor2        27       29
        *                     26       28
    """),
    (WAW, "R", """
                              tensor,tensor2
        tensor,tensor2                     1
        queued,memory,double              13
        *                                 14
    """),
    # ptxas. NAK has one figure for all the ALU's opcodes, and adds a cycle to it.
    (RAW, "R", """
                            alu  dual  add64  compare64
        dual                  5     5      6          6
        add64                 5     5      4          6
        compare64             5     5      6          4
        alu,r2p,r2ur          .     5      5          5
        queued,branch         .     .      5          5
        fma,factor,memory     .     .      6          6
        double                .     .      7          7
    """),
    (RAW, "P", """
                                alu  dual,add64  compare64
        dual,add64,compare64      5           5          6
        alu                       .           5          5
    """),
)  # fmt: skip

_R2UR: Tables = (
    (RAW, "P", """
                  r2ur
        alu,r2p      8
        *           13
    """),
    (RAW, "UR", """
              r2ur
        *       13
    """),
    (WAW, "UR", """
                          r2ur
        r2ur                 1
        umov,voteu          10
        *                    4
    """),
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Latencies:
    """All that is known of an instruction set's timing. Of its tables, the first that has a figure gives it.

    Attributes:
        margin: cycles that the scheduler adds before a read, and `tensor_margin` round a tensor instruction.
            Blackwell's tables are the B100's, and NAK found that the consumer chips need this much more.
        uniform_floor: the fewest cycles that the scheduler leaves before a read of a uniform register.
        tensor_spacing: by opcode, the cycles before the next tensor instruction. ptxas never leaves fewer,
            so the scheduler does not, though no source says that the hardware needs them.
        own_pipes: where it departs from `PIPES`.
        early_predicates: the opcodes whose predicate result is ready once they have read their sources.
            A generic atomic says whether its address was global as it takes it, and ptxas relies on that.
        tensors_by_opcode: a tensor instruction's latency goes by its opcode, and not by its size.
    """

    tables: Tables
    margin: int = 0
    tensor_margin: int = 0
    uniform_floor: int = 0
    tensor_spacing: Mapping[str, int] = field(default_factory=dict)
    own_pipes: tuple[Pipe, ...] = ()
    early_predicates: tuple[str, ...] = ()
    tensors_by_opcode: bool = False
    _cells: dict[tuple[str, str, str, str], int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for dependence, file, text in self.tables:
            heading, *rows = (line.split() for line in text.strip().splitlines())
            for laters, *figures in rows:
                for earliers, figure in zip(heading, figures, strict=True):
                    for earlier, later in product(earliers.split(","), laters.split(",")):
                        if figure != ".":
                            self._cells.setdefault((dependence, file, earlier, later), int(figure))

    @cached_property
    def units(self) -> dict[str, Pipe]:
        """By opcode."""
        return {opcode: pipe for pipe in (*PIPES, *self.own_pipes) for opcode in pipe.opcodes.split()}

    def required(self, dependence: Dependence, file: RegisterFile, earlier: str, later: str) -> int:
        """The distance below which the code is wrong."""
        columns, rows = (
            (earlier, _OTHERWISE.get(earlier, earlier)),
            (later, _OTHERWISE.get(later, later), "*"),
        )
        figures = (self._cells.get((dependence, file, column, row)) for column in columns for row in rows)
        return next(filter(None, figures), 1)

    def planned(self, dependence: Dependence, file: RegisterFile, earlier: str, later: str) -> int:
        """The distance that the scheduler leaves."""
        cycles = self.required(dependence, file, earlier, later)
        if dependence == RAW:
            cycles = max(
                cycles, self.required(RAW, file, _WHOLE.get(earlier, earlier), _WHOLE.get(later, later))
            )
            cycles = max(cycles + self.margin, self.uniform_floor * (file == "UR"))
            return cycles + self.tensor_margin * (later in _TENSORS and earlier not in _TENSORS)
        if dependence == WAR and file == "R":
            cycles = max(cycles, _AFTER_WIDE_READ if earlier in ("factor", "addend") else _AFTER_READ)
        elif dependence == WAW and earlier in _TENSORS:
            cycles += _GUARDED_WRITE_AFTER_TENSOR
        elif dependence == WAW:
            slow = later in _SLOW_WRITERS or earlier in ("r2ur", "double")
            cycles = max(cycles, _GUARDED_WRITES[file][slow])
        return cycles + self.tensor_margin * (earlier in _TENSORS or later in _TENSORS)

    @property
    def longest(self) -> int:
        return max(self._cells.values()) + self.margin + _GUARDED_WRITE_AFTER_TENSOR


_AMPERE_SPACING = {"BMMA": 8, "DMMA": 18, "HMMA": 8, "IMMA": 8, "QMMA": 8}
_BLACKWELL_SPACING = {**dict.fromkeys((*_AMPERE_SPACING, "OMMA"), 11), "DMMA": 584}

_BY_ISA = {
    "sm_86": Latencies(_AMPERE + _SHARED, tensor_spacing=_AMPERE_SPACING),
    "sm_90": Latencies(
        _HOPPER + _AMPERE + _R2UR + _SHARED,
        margin=1,
        tensor_spacing=_AMPERE_SPACING,
        own_pipes=HOPPER_PIPES,
        early_predicates=("ATOM",),
    ),
    "sm_121": Latencies(
        _BLACKWELL + _R2UR + _SHARED,
        margin=1,
        tensor_margin=9,
        uniform_floor=4,
        tensor_spacing=_BLACKWELL_SPACING,
        own_pipes=BLACKWELL_PIPES,
        early_predicates=("ATOM",),
        tensors_by_opcode=True,
    ),
}


def latencies_of(target: Target) -> Latencies:
    if target.isa not in _BY_ISA:
        raise PlanError(f"there is no latency table for {target}, so its code cannot be scheduled or checked")
    return _BY_ISA[target.isa]
