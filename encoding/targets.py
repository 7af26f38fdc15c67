"""One row of facts for each target. docs/hardware.md gives the evidence for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from wholeprog.errors import PlanError

KIB = 1024
WARP_SIZE = 32
INSTRUCTION_BYTES = 16

# Limits that every target shares.
MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024
MAX_REGISTERS = 255
MAX_BARRIERS = 16
MAX_PARAMETER_BYTES = 32_764
MAX_BANK_BYTES = 64 * KIB
MAX_STACK_BYTES = 511 * KIB
# A chain of QMDs cannot be preempted, and a long one has been killed when another process wanted the GPU.
MAX_CHAIN = 32
REGISTERS_PER_SM = 65_536
RESERVED_REGISTERS = 2  # a kernel's count is at least its highest register number + 1 + this
RESERVED_SHARED_BYTES = KIB

# Generic addresses inside these windows reach shared and local memory. Nothing may be mapped there.
SHARED_WINDOW = 0x7294_0000_0000
SHARED_WINDOW_BYTES = 1 << 32  # from Hopper on; narrower before
LOCAL_WINDOW = 0x7293_0000_0000
LOCAL_WINDOW_BYTES = 1 << 24
STACK_RESERVE = 0x240  # the top of the local window belongs to the trap handler
STACK_POINTER = LOCAL_WINDOW_BYTES - STACK_RESERVE

ADDRESS_LIMIT = 1 << 40  # QMD pointers and GPFIFO entries hold 40 bits on every target
CODE_OVERREAD_BYTES = 4 * KIB  # instruction prefetch reads past the last instruction


@dataclass(frozen=True)
class Bank0:
    """Byte offsets in constant bank 0 at which compiled code expects the launch's facts.

    Attributes:
        own_address: holds the device address of bank 0 + `own_address_bias`, for `__grid_constant__`.
        scratch_start: holds where, in the reserved KiB of shared memory, cooperative groups keep their state.
        grid_workspace: holds the address of a cooperative launch's barrier, upper word first.
        printf_ring: this and `failure_log` are wholeprog's own, in words that compiled code does not read.
        cluster_launch: holds 1 for a launch in clusters; `cluster_inverse` holds 1 / shape as three f32.
        cluster_mirror: code subtracts this, times SR_CgaSize, from some of the offsets.
    """

    block_dim: int
    grid_dim: int
    shared_window: int | None
    local_window: int
    stack_pointer: int
    dynamic_shared: int
    grid_id: int
    own_address: int
    own_address_bias: int
    bank3_address: int
    sm_count: int
    reserved_shared: int
    scratch_end: int
    scratch_start: int
    memory_descriptor: int
    parameters: int
    grid_workspace: int
    printf_ring: int
    failure_log: int
    cluster_launch: int | None = None
    cluster_inverse: int | None = None
    cluster_dim: int | None = None
    cluster_count: int | None = None
    cluster_blocks: int | None = None
    cluster_mirror: int = 0


@dataclass(frozen=True)
class TensorSums:
    """How tensor cores add up their products.

    Attributes:
        step_bytes: of a row of A, that one step takes.
        kept_bits: below the largest term. Where 8-bit floats keep fewer, `fp8_bits` has their number, which
            is also that of the sum's fraction.
        least_exponent_f32: a floor under the largest term's exponent; likewise for a sum in f16.
    """

    step_bytes: int
    kept_bits: int
    fp8_bits: int | None
    least_exponent_f32: int
    least_exponent_f16: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Target(str):
    """What differs between GPUs. As a string it is the target's name, which is all that users need of it.

    Attributes:
        sm: the number that NVIDIA's compilers know it by.
        chip: the card whose published figures stand for the target. `wholeprog.figures` must have them.
        isa: the target whose instruction encodings this one shares.
        extended_isa: its own instruction set, where that adds forms to those of `isa`.
        runs: the SM numbers of the cubins that it runs.
        spa_version: as sent with SET_SPA_VERSION, and as the kernel driver reports the SM version.
        other_sm_versions: what else the driver's headers say that it may report.
        integrated: it has no video memory. This alone tells GB10 from GB202.
        float8: it has conversions and tensor-core products for 8-bit floats.
        sm_count: of the card named in `chip`. The launcher writes the real count when it loads an image.
        barriers_per_sm: as cuda_occupancy.h has it. None where barriers do not limit the resident blocks.
        max_cluster_blocks: 0 where there are no clusters.
        fp64_cycles: for which a warp's double-precision instruction holds its unit.
        compat_section: its cubins have `.nv.compat`. Those without keep a register count in a section header.
        host_wait: the method after which the channel has caught up with the compute engine.
        shared_base: the shared-memory offset at which a kernel's own data starts.
    """

    name: str
    sm: int
    chip: str
    isa: str
    runs: tuple[int, ...]
    compute_class: int
    channel_classes: tuple[int, ...]
    spa_version: int
    sass_version: int
    qmd_version: int
    semaphore_address_bits: int
    sm_count: int
    warps_per_sm: int
    blocks_per_sm: int
    carveouts_kib: tuple[int, ...]
    barriers_per_sm: int | None
    max_cluster_blocks: int
    fp64_cycles: int
    tensor_sums: TensorSums
    compat_section: bool
    host_wait: str
    shared_base: int
    bank0: Bank0
    extended_isa: str | None = None
    other_sm_versions: tuple[int, ...] = ()
    integrated: bool = False
    float8: bool = False

    def __new__(cls, *, name: str, **facts: object) -> Target:
        return super().__new__(cls, name)

    def __reduce__(self) -> tuple[Callable[[str], Target], tuple[str]]:
        return find_target, (self.name,)

    @property
    def max_shared_bytes(self) -> int:
        """Static plus dynamic shared memory that one block may use."""
        return self.carveouts_kib[-1] * KIB - RESERVED_SHARED_BYTES


SM86 = Target(
    name="sm_86",
    sm=86,
    chip="GA102 (RTX 3090)",
    isa="sm_86",
    runs=(86, 80),
    compute_class=0xC7C0,
    channel_classes=(0xC56F,),
    spa_version=0x0806,
    sass_version=0x86,
    qmd_version=3,
    semaphore_address_bits=40,
    sm_count=82,
    warps_per_sm=48,
    blocks_per_sm=16,
    carveouts_kib=(0, 8, 16, 32, 64, 100),
    barriers_per_sm=None,
    max_cluster_blocks=0,
    fp64_cycles=32,
    tensor_sums=TensorSums(16, 24, 13, -132, -20),
    compat_section=False,
    host_wait="SET_REFERENCE",
    shared_base=0,
    bank0=Bank0(
        block_dim=0x00,
        grid_dim=0x0C,
        shared_window=0x18,
        local_window=0x20,
        stack_pointer=0x28,
        dynamic_shared=0x2C,
        grid_id=0x30,
        own_address=0x40,
        own_address_bias=0,
        bank3_address=0x50,
        sm_count=0x10C,
        reserved_shared=0x114,
        scratch_end=0x120,
        scratch_start=0x124,
        memory_descriptor=0x118,
        parameters=0x160,
        grid_workspace=0x8C,
        printf_ring=0x150,
        failure_log=0x158,
    ),
)

SM89 = replace(
    SM86,
    name="sm_89",
    sm=89,
    chip="AD102 (RTX 4090)",
    extended_isa="sm_89",
    runs=(89, 86, 80),
    compute_class=0xC9C0,
    spa_version=0x0809,
    sass_version=0x89,
    float8=True,
    sm_count=128,
    blocks_per_sm=24,
)

SM90 = Target(
    name="sm_90",
    sm=90,
    chip="GH100 (H100 SXM)",
    isa="sm_90",
    runs=(90,),
    compute_class=0xCBC0,
    channel_classes=(0xC86F,),
    spa_version=0x0900,
    sass_version=0x90,
    qmd_version=4,
    semaphore_address_bits=57,
    float8=True,
    sm_count=132,
    warps_per_sm=64,
    blocks_per_sm=32,
    carveouts_kib=(0, 8, 16, 32, 64, 100, 132, 164, 196, 228),
    barriers_per_sm=64,
    max_cluster_blocks=8,
    fp64_cycles=2,
    tensor_sums=TensorSums(32, 25, None, -133, -21),
    compat_section=True,
    host_wait="WFI",
    shared_base=RESERVED_SHARED_BYTES,
    bank0=replace(
        SM86.bank0,
        shared_window=None,
        own_address=0x198,
        own_address_bias=0x210,
        bank3_address=0xD0,
        scratch_end=0x68,
        scratch_start=0x6C,
        memory_descriptor=0x208,
        parameters=0x210,
        grid_workspace=0x44,
        printf_ring=0x1F0,
        failure_log=0x1F8,
        cluster_launch=0x140,
        cluster_inverse=0x150,
        cluster_dim=0x144,
        cluster_count=0x15C,
        cluster_blocks=0x188,
    ),
)

SM121 = Target(
    name="sm_121",
    sm=121,
    chip="GB10",
    isa="sm_121",
    runs=(121, 120),
    compute_class=0xCEC0,
    channel_classes=(0xC96F, 0xCA6F),
    spa_version=0x0A04,
    sass_version=0xA4,
    qmd_version=5,
    semaphore_address_bits=57,
    other_sm_versions=(0x0C01,),
    integrated=True,
    float8=True,
    sm_count=48,
    warps_per_sm=48,
    blocks_per_sm=24,
    carveouts_kib=SM86.carveouts_kib,
    barriers_per_sm=24,
    max_cluster_blocks=8,
    fp64_cycles=32,
    tensor_sums=SM90.tensor_sums,
    compat_section=True,
    host_wait="WFI",
    shared_base=RESERVED_SHARED_BYTES,
    bank0=Bank0(
        block_dim=0x360,
        grid_dim=0x370,
        shared_window=0x2F0,
        local_window=0x2F8,
        stack_pointer=0x37C,
        dynamic_shared=0x2AC,
        grid_id=0x140,
        own_address=0x348,
        own_address_bias=0x380,
        bank3_address=0x120,
        sm_count=0x2D0,
        reserved_shared=0x16C,
        scratch_end=0x278,
        scratch_start=0x27C,
        memory_descriptor=0x358,
        parameters=0x380,
        grid_workspace=0x254,
        printf_ring=0x310,
        failure_log=0x318,
        cluster_launch=0x36C,
        cluster_inverse=0x2B0,
        cluster_dim=0x2A0,
        cluster_count=0x2C0,
        cluster_blocks=0x2CC,
        cluster_mirror=0xA0,
    ),
)

SM120 = replace(
    SM121,
    name="sm_120",
    sm=120,
    chip="GB202 (RTX 5090)",
    runs=(120,),
    other_sm_versions=(0x0C00,),
    integrated=False,
    sm_count=170,
)

TARGETS = {target.name: target for target in (SM86, SM89, SM90, SM120, SM121)}


def find_target(target: str | Target) -> Target:
    if not isinstance(target, str) or target not in TARGETS:
        raise PlanError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[target]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def warps_that_fit(registers: int) -> int:
    """Warps that one SM's register file holds: it is allotted in 256s, in four partitions."""
    return REGISTERS_PER_SM // round_up(WARP_SIZE * max(registers, 1), 256) // 4 * 4


def residency_limits(
    target: Target, threads: int, registers: int, shared_bytes: int, barriers: int = 1
) -> dict[str, int]:
    """The blocks that each resource of one SM has room for. `shared_bytes` includes the reserved KiB."""
    warps = round_up(threads, WARP_SIZE) // WARP_SIZE
    limits = {
        "warps": target.warps_per_sm // warps,
        "registers": warps_that_fit(registers) // warps,
        "shared memory": target.carveouts_kib[-1] * KIB // round_up(max(shared_bytes, 1), 128),
        "blocks": target.blocks_per_sm,
    }
    if barriers and target.barriers_per_sm:
        limits["barriers"] = target.barriers_per_sm // barriers
    return limits


def resident_blocks(
    target: Target, threads: int, registers: int, shared_bytes: int, barriers: int = 1
) -> int:
    """The blocks that one SM holds at once."""
    return min(residency_limits(target, threads, registers, shared_bytes, barriers).values())


def block_shared_bytes(kernel_bytes: int) -> int:
    """The QMD's shared size, for a kernel's static and dynamic bytes."""
    return round_up(RESERVED_SHARED_BYTES + kernel_bytes, 128)


def local_bytes_per_thread(stack_bytes: int) -> int:
    """The QMD's local-memory size for a stack. A kernel with no stack needs no backing."""
    return round_up(stack_bytes + STACK_RESERVE, 32) if stack_bytes else 0


def local_bytes_per_tpc(target: Target, bytes_per_thread: int) -> int:
    """Backing for every warp that a TPC's two SMs can hold."""
    per_warp = round_up(WARP_SIZE * bytes_per_thread, 0x200)
    return round_up(per_warp * target.warps_per_sm * 2, 0x8000)
