"""Everything that an opcode's definition writes with, under one name: `ir.select`, `ir.F32`, `ir.when`."""

from wholeprog.simulator.jit.native.functions import (
    Routine,
    Variable,
    counting,
    forever,
    give,
    routine,
    scratch,
    when,
)
from wholeprog.simulator.jit.native.lanes import (
    ALL_LANES,
    FALSE,
    LANE_IDS,
    TRUE,
    WORDS,
    concatenate,
    each_lane,
    lanes_in,
    leading_zeros,
    mask_of,
    maximum,
    minimum,
    per_lane,
    permute,
    popcount,
    reduce,
    trailing_zeros,
)
from wholeprog.simulator.jit.native.structs import Elements, load, store
from wholeprog.simulator.jit.native.types import (
    BOOL,
    F16,
    F32,
    F64,
    POINTER,
    S8,
    S16,
    S32,
    S64,
    U8,
    U16,
    U32,
    U64,
    Type,
    signed,
    unsigned,
)
from wholeprog.simulator.jit.native.values import (
    Value,
    call_intrinsic,
    compute,
    constant,
    constant_vector,
    intrinsic,
    select,
    shuffle,
    unconditional,
)

__all__ = [
    "ALL_LANES", "BOOL", "F16", "F32", "F64", "FALSE", "LANE_IDS", "POINTER", "S8", "S16", "S32", "S64",
    "TRUE", "U8", "U16", "U32", "U64", "WORDS", "Elements", "Routine", "Type", "Value", "Variable",
    "call_intrinsic", "compute", "concatenate", "constant", "constant_vector", "counting", "each_lane",
    "forever", "give", "intrinsic", "lanes_in", "leading_zeros", "load", "mask_of", "maximum", "minimum",
    "per_lane", "permute", "popcount", "reduce", "routine", "scratch", "select", "shuffle", "signed",
    "store", "trailing_zeros", "unconditional", "unsigned", "when",
]  # fmt: skip
