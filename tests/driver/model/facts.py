"""The chips and releases that the model can be. Sizes were measured with gcc from each release's headers."""

import struct
from dataclasses import dataclass

MIB, GIB = 1 << 20, 1 << 30
# One release of each branch, and the two early ones whose sizes differ from the rest of their branch.
RELEASES = (
    "535.54.03", "535.288.01", "545.29.06", "550.40.07", "550.163.01", "555.58.02", "560.35.03", "565.77",
    "570.211.01", "575.64.05", "580.142", "590.48.01", "595.45.04", "610.43.03",
)  # fmt: skip


class Violation(AssertionError):
    """The real driver or GPU would not report this, and would not do what was meant."""


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


def require(condition, status):
    if not condition:
        raise Refusal(status)


def insist(condition, message):
    if not condition:
        raise Violation(message)


@dataclass(frozen=True)
class Chip:
    name: str
    target: str | None
    pci_device: int
    architecture: tuple[int, int]
    sm_version: int
    warps_per_sm: int
    tpc_masks: tuple[int, ...]
    compute: int
    channels: tuple[int, ...]
    copies: tuple[int, ...]
    usermodes: tuple[int, ...]
    video_bytes: int
    window_bytes: int = 256 * MIB

    @property
    def classes(self):
        common = (0x3E, 0x80, 0x2080, 0x83DE, 0x9067, 0x90F1, 0xA06C)
        video = (0x40,) if self.video_bytes else ()
        return (*common, *video, self.compute, *self.channels, *self.copies, *self.usermodes)

    @property
    def sm_count(self):
        return 2 * sum(mask.bit_count() for mask in self.tpc_masks)


# fmt: off
AMPERE = ((0xC56F,), (0xC7B5,), (0xC461, 0xC561))
HOPPER = ((0xC86F,), (0xC8B5,), (0xC461, 0xC561, 0xC661))
BLACKWELL = ((0xC96F, 0xCA6F), (0xCAB5,), (0xC461, 0xC561, 0xC661, 0xC761))
GA10X = Chip("NVIDIA GeForce RTX 3070", "sm_86", 0x2484, (0x170, 4), 0x806, 48,
             (0xF, 0xF, 0, 0xF, 0x7, 0xF, 0xF), 0xC7C0, *AMPERE, 8 * GIB)
AD102 = Chip("NVIDIA GeForce RTX 4090", "sm_89", 0x2684, (0x190, 2), 0x809, 48,
             (0x3F,) * 9 + (0x1F, 0, 0x1F), 0xC9C0, *AMPERE, 24 * GIB)
H100 = Chip("NVIDIA H100 PCIe", "sm_90", 0x2331, (0x180, 0), 0x900, 64,
            (0xFF,) * 6 + (0, 0x1FF), 0xCBC0, *HOPPER, 80 * GIB, 128 * GIB)
GB202 = Chip("NVIDIA GeForce RTX 5090", "sm_120", 0x2B85, (0x1B0, 2), 0xA04, 48,
             (0xFF,) * 8 + (0x7F,) * 3 + (0,), 0xCEC0, *BLACKWELL, 32 * GIB)
GB10 = Chip("NVIDIA GB10", "sm_121", 0x2E12, (0x1B0, 0xB), 0xA04, 48, (0x3F,) * 4, 0xCEC0, *BLACKWELL, 0)
A100 = Chip("NVIDIA A100-SXM4-40GB", None, 0x20B0, (0x170, 0), 0x802, 64,
            (0xFF,) * 6 + (0x3F, 0), 0xC6C0, (0xC56F,), (0xC6B5,), (0xC461, 0xC561), 40 * GIB)
# fmt: on
CHIPS = (GA10X, AD102, H100, GB202, GB10)


@dataclass(frozen=True)
class Sizes:
    """What differs between releases. A UVM request's status is in its last four bytes unless it is padded."""

    name: int
    memory_info: int
    address_space: int
    memory: int
    channel: int
    userd_handle_at: int
    userd_offset_at: int
    engine_type_at: int
    schedule: int
    uvm_map: int
    uvm_free: int
    uvm_unregister_channel: int


def sizes_of(release):
    branch = int(release.split(".")[0])

    def by_branch(changes):
        return changes[max((first for first in changes if first <= branch), default=535)]

    return Sizes(
        name=by_branch({535: 132, 595: 68}),
        memory_info=by_branch({535: 436, 545: 444, 560: 460, 580: 1028}),
        address_space=by_branch({535: 48, 580: 56}),
        memory=by_branch({535: 120, 545: 128}),
        channel=304 if release == "535.54.03" else by_branch({535: 360, 570: 368, 610: 376}),
        userd_handle_at=by_branch({535: 32, 610: 36}),
        userd_offset_at=by_branch({535: 64, 610: 72}),
        engine_type_at=by_branch({535: 128, 610: 136}),
        schedule=by_branch({535: 2, 575: 3}),
        uvm_map=1200 if release == "550.40.07" else by_branch({535: 1200, 550: 9264}),
        uvm_free=by_branch({535: 24, 590: 16}),
        uvm_unregister_channel=by_branch({535: 28, 590: 12}),
    )


def get(data, offset, code="I"):
    return struct.unpack_from(f"<{code}", data, offset)[0]


def put(data, offset, value, code="I"):
    struct.pack_into(f"<{code}", data, offset, value)


def bits(value, high, low):
    return value >> low & (1 << high - low + 1) - 1
