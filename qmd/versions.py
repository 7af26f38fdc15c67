"""Where each QMD version keeps each quantity, and in what unit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from wholeprog.encoding.bits import BitLayout, PackedField
from wholeprog.encoding.targets import Target, round_up

QMD_ALIGNMENT = 256
BANK_COUNT = 8
RELEASE_COUNT = 3
DEPENDENT_COUNT = 2

# A quantity's fields in versions 3.0, 4.0 and 5.0. "A+B" joins a lower and an upper part, ">>n" stores the
# value shifted, "{}" is an array's index, and a shorter row repeats its last entry.
# fmt: off
_QUANTITIES: dict[str, tuple[str, ...]] = {
    "program_address": (
        "PROGRAM_ADDRESS_LOWER+PROGRAM_ADDRESS_UPPER",
        "PROGRAM_ADDRESS_LOWER+PROGRAM_ADDRESS_UPPER",
        "PROGRAM_ADDRESS_LOWER_SHIFTED4+PROGRAM_ADDRESS_UPPER_SHIFTED4>>4",
    ),
    "prefetch_address": ("PROGRAM_PREFETCH_ADDR_LOWER_SHIFTED>>8",),  # code lies below 2**40
    "prefetch_bytes": ("PROGRAM_PREFETCH_SIZE>>8",),
    "grid_x": ("CTA_RASTER_WIDTH", "GRID_WIDTH"),
    "grid_y": ("CTA_RASTER_HEIGHT", "GRID_HEIGHT"),
    "grid_z": ("CTA_RASTER_DEPTH", "GRID_DEPTH"),
    "block_x": ("CTA_THREAD_DIMENSION0",),
    "block_y": ("CTA_THREAD_DIMENSION1",),
    "block_z": ("CTA_THREAD_DIMENSION2",),
    "registers": ("REGISTER_COUNT_V", "REGISTER_COUNT"),
    "barriers": ("BARRIER_COUNT",),
    "shared_bytes": ("SHARED_MEMORY_SIZE", "SHARED_MEMORY_SIZE", "SHARED_MEMORY_SIZE_SHIFTED7>>7"),
    "local_bytes": (
        "SHADER_LOCAL_MEMORY_HIGH_SIZE",
        "SHADER_LOCAL_MEMORY_HIGH_SIZE",
        "SHADER_LOCAL_MEMORY_HIGH_SIZE_SHIFTED4>>4",
    ),
    "local_low_bytes": (
        "SHADER_LOCAL_MEMORY_LOW_SIZE",
        "SHADER_LOCAL_MEMORY_LOW_SIZE",
        "SHADER_LOCAL_MEMORY_LOW_SIZE_SHIFTED4>>4",
    ),
    "invalidate_instructions": ("INVALIDATE_INSTRUCTION_CACHE",),
    "bank{}_valid": ("CONSTANT_BUFFER_VALID_{}",),
    "bank{}_size": ("CONSTANT_BUFFER_SIZE_SHIFTED4_{}>>4",),
    "bank{}_address": (
        "CONSTANT_BUFFER_ADDR_LOWER_{}+CONSTANT_BUFFER_ADDR_UPPER_{}",
        "CONSTANT_BUFFER_ADDR_LOWER_SHIFTED6_{}+CONSTANT_BUFFER_ADDR_UPPER_SHIFTED6_{}>>6",
    ),
    "dependent{}_enable": ("DEPENDENT_QMD{}_ENABLE", "DEPENDENT_QMD_ENABLE_{}", "DEPENDENT_QMD{}_ENABLE"),
    "dependent{}_action": ("DEPENDENT_QMD{}_ACTION", "DEPENDENT_QMD_ACTION_{}", "DEPENDENT_QMD{}_ACTION"),
    "dependent{}_prefetch": (
        "DEPENDENT_QMD{}_PREFETCH", "DEPENDENT_QMD_PREFETCH_{}", "DEPENDENT_QMD{}_PREFETCH",
    ),
    "dependent0_address": ("DEPENDENT_QMD0_POINTER>>8",),  # 3.0 has no second pointer
    "release{}_enable": ("RELEASE{}_ENABLE", "RELEASE_ENABLE_{}"),
    "release{}_size": ("RELEASE{}_STRUCTURE_SIZE", "RELEASE_STRUCTURE_SIZE_{}"),
    "release{}_wide": ("RELEASE{}_PAYLOAD64B", "RELEASE_PAYLOAD64B_{}"),
    "release{}_reduction": ("RELEASE{}_REDUCTION_ENABLE", "RELEASE_REDUCTION_ENABLE_{}"),
    "release{}_address": (
        "RELEASE{}_ADDRESS_LOWER+RELEASE{}_ADDRESS_UPPER",
        "RELEASE_SEMAPHORE{}_ADDR_LOWER+RELEASE_SEMAPHORE{}_ADDR_UPPER",
    ),
    "release{}_payload": (
        "RELEASE{}_PAYLOAD_LOWER+RELEASE{}_PAYLOAD_UPPER",
        "RELEASE_SEMAPHORE{}_PAYLOAD_LOWER+RELEASE_SEMAPHORE{}_PAYLOAD_UPPER",
    ),
}
# fmt: on
_ARRAY_LENGTHS = {"bank": BANK_COUNT, "dependent": DEPENDENT_COUNT, "release": RELEASE_COUNT}

# What the CUDA driver writes for every launch. It invalidates constants one way on 3.0 and the other way
# later; we do both.
_COMMON = {
    "QMD_GROUP_ID": 0x3F,
    "API_VISIBLE_CALL_LIMIT": 1,  # NO_CHECK
    "SAMPLER_INDEX": 1,  # VIA_HEADER_INDEX
    "CWD_MEMBAR_TYPE": 1,  # L1_SYSMEMBAR
    "INVALIDATE_TEXTURE_HEADER_CACHE": 1,
    "INVALIDATE_TEXTURE_SAMPLER_CACHE": 1,
    "INVALIDATE_TEXTURE_DATA_CACHE": 1,
    "INVALIDATE_SHADER_DATA_CACHE": 1,
    "INVALIDATE_SHADER_CONSTANT_CACHE": 1,
    "CONSTANT_BUFFER_INVALIDATE_0": 1,
}
GRID_CTA, GRID_GPC_CGA = 2, 3  # values of QMD_TYPE: a grid of blocks, and a grid of clusters
_CONSTANTS = {
    3: {**_COMMON, "QMD_MAJOR_VERSION": 3, "SM_GLOBAL_CACHING_ENABLE": 1},
    4: {**_COMMON, "QMD_MAJOR_VERSION": 4, "QMD_TYPE": GRID_CTA},
    5: {**_COMMON, "QMD_MAJOR_VERSION": 5, "QMD_TYPE": GRID_CTA},
}


@dataclass(frozen=True, eq=False)
class QmdVersion:
    """One version of the QMD, the record that describes a launch to the GPU.

    Attributes:
        layout: every field, under NVIDIA's name.
        quantities: the fields that describe a launch, under one name and unit in every version.
        constants: the fields that are the same for every launch without clusters.
    """

    major: int
    layout: BitLayout
    quantities: Mapping[str, PackedField]
    constants: Mapping[str, int]

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def slot(self) -> int:
        """Bytes from one QMD of a table to the next."""
        return round_up(self.size, QMD_ALIGNMENT)

    def __getitem__(self, quantity: str) -> PackedField:
        return self.quantities[quantity]


def qmd_version(target: Target) -> QmdVersion:
    return _version(target.qmd_version)


@cache
def _version(major: int) -> QmdVersion:
    layout: BitLayout = import_module(f"wholeprog.qmd.v{major}").LAYOUT
    quantities = {}
    for pattern, spellings in _QUANTITIES.items():
        spelling = spellings[min(major - min(_CONSTANTS), len(spellings) - 1)]
        for index in map(str, range(_ARRAY_LENGTHS.get(pattern.partition("{}")[0], 1))):
            quantities[pattern.replace("{}", index)] = _joined(layout, spelling.replace("{}", index))
    return QmdVersion(major, layout, quantities, _CONSTANTS[major])


def _joined(layout: BitLayout, spelling: str) -> PackedField:
    names, _, shift = spelling.partition(">>")
    parts = [layout[name] for name in names.split("+")]
    width = sum(part.width for part in parts)
    assert parts[0].low + width == parts[-1].low + parts[-1].width, f"{names} are not neighbours"
    return PackedField(parts[0].name, parts[0].low, width, int(shift or 0))
