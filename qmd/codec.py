"""A descriptor to the bytes of a target's QMD, and back."""

from __future__ import annotations

from math import prod

from wholeprog.encoding.targets import KIB, Target, resident_blocks
from wholeprog.errors import PlanError
from wholeprog.qmd.descriptor import ConstantBank, DependentAction, Descriptor
from wholeprog.qmd.versions import BANK_COUNT, GRID_GPC_CGA, qmd_version

# What links a QMD to its successor, beside the successor's address.
CHAIN_FLAGS = {
    "dependent0_enable": 1,
    "dependent0_action": DependentAction.QMD_SCHEDULE,
    "dependent0_prefetch": 1,
}
CLUSTER_FIELDS = ("GPC_CGA_WIDTH", "GPC_CGA_HEIGHT", "GPC_CGA_DEPTH")
PREFETCH_UNIT = 256


def carveout_code(kib: int) -> int:
    return kib // 4 + 1


def carveout_bytes(code: int) -> int:
    return (code - 1) * 4 * KIB


def encode_qmd(descriptor: Descriptor, target: Target) -> bytes:
    version = qmd_version(target)
    quantities = {
        "program_address": descriptor.program_address,
        "prefetch_address": descriptor.program_address // PREFETCH_UNIT * PREFETCH_UNIT,
        "prefetch_bytes": stored_prefetch_bytes(descriptor.prefetch_bytes, target),
        **dict(zip(("grid_x", "grid_y", "grid_z"), descriptor.grid, strict=True)),
        **dict(zip(("block_x", "block_y", "block_z"), descriptor.block, strict=True)),
        "registers": descriptor.registers,
        "barriers": descriptor.barriers,
        "shared_bytes": descriptor.shared_bytes,
        "local_bytes": descriptor.local_bytes,
        "invalidate_instructions": descriptor.invalidate_instructions,
    }
    for index, bank in descriptor.banks.items():
        quantities |= {
            f"bank{index}_valid": 1,
            f"bank{index}_address": bank.address,
            f"bank{index}_size": bank.size,
        }
    if descriptor.successor is not None:
        quantities |= {**CHAIN_FLAGS, "dependent0_address": descriptor.successor}

    fields = dict(version.constants)
    if descriptor.cluster is not None:
        if CLUSTER_FIELDS[0] not in version.layout.fields:
            raise PlanError(f"{target} has no thread block clusters")
        fields |= dict(zip(CLUSTER_FIELDS, descriptor.cluster, strict=True), QMD_TYPE=GRID_GPC_CGA)

    # The least carve-out holds one block; the preferred one holds as many as the SM otherwise could.
    blocks = resident_blocks(
        target, prod(descriptor.block), descriptor.registers, descriptor.shared_bytes, descriptor.barriers
    )
    word = version.layout.pack(
        **fields,
        SASS_VERSION=target.sass_version,
        MIN_SM_CONFIG_SHARED_MEM_SIZE=_carveout_for(target, descriptor.shared_bytes),
        TARGET_SM_CONFIG_SHARED_MEM_SIZE=_carveout_for(target, descriptor.shared_bytes * max(blocks, 1)),
        MAX_SM_CONFIG_SHARED_MEM_SIZE=carveout_code(target.carveouts_kib[-1]),
    )
    word += sum(version[name].encode(value) for name, value in quantities.items())
    return word.to_bytes(version.size, "little")


def stored_prefetch_bytes(code_bytes: int, target: Target) -> int:
    """Whole units, as many as the field holds, and never none: a launcher blames a fault on a size of 0."""
    field = qmd_version(target)["prefetch_bytes"]
    return min(max(code_bytes // PREFETCH_UNIT, 1) * PREFETCH_UNIT, field.decode(field.mask))


def decode_qmd(data: bytes | memoryview, target: Target) -> Descriptor:
    version = qmd_version(target)
    word = int.from_bytes(data[: version.size], "little")

    def read(quantity: str) -> int:
        return version[quantity].decode(word)

    cluster = None
    if CLUSTER_FIELDS[0] in version.layout.fields and version.layout["QMD_TYPE"].decode(word) == GRID_GPC_CGA:
        width, height, depth = (version.layout[name].decode(word) for name in CLUSTER_FIELDS)
        cluster = (width, height, depth)
    return Descriptor(
        program_address=read("program_address"),
        grid=(read("grid_x"), read("grid_y"), read("grid_z")),
        block=(read("block_x"), read("block_y"), read("block_z")),
        registers=read("registers"),
        barriers=read("barriers"),
        shared_bytes=read("shared_bytes"),
        local_bytes=read("local_bytes"),
        prefetch_bytes=read("prefetch_bytes"),
        banks={
            index: ConstantBank(read(f"bank{index}_address"), read(f"bank{index}_size"))
            for index in range(BANK_COUNT)
            if read(f"bank{index}_valid")
        },
        invalidate_instructions=bool(read("invalidate_instructions")),
        successor=read("dependent0_address") if read("dependent0_enable") else None,
        cluster=cluster,
    )


def qmd_fields(data: bytes | memoryview, target: Target) -> dict[str, int]:
    """Every field as stored, under NVIDIA's name."""
    layout = qmd_version(target).layout
    return layout.unpack(int.from_bytes(data[: layout.size], "little"))


def _carveout_for(target: Target, shared_bytes: int) -> int:
    fitting = (kib for kib in target.carveouts_kib if kib * KIB >= shared_bytes)
    return carveout_code(next(fitting, target.carveouts_kib[-1]))
