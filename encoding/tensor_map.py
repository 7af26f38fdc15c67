"""The 128 bytes of a tiled tensor map, which tell a tensor copy (TMA) where a tensor is and how it is cut.

NVIDIA calls the layout opaque. These positions are those of the plain stores to which ptxas compiles PTX's
`tensormap.replace`, alike on sm_90a and sm_121a. Dimension 0 is the contiguous one.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from wholeprog.encoding.bits import BitLayout, array_field
from wholeprog.errors import PlanError

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
MAX_RANK = 5
MAX_BOX = 256
GRANULE = 16  # The address, the strides and a row of the box are multiples of this many bytes.
SWIZZLE_BYTES = (0, 32, 64, 128)  # by their codes
INTERLEAVE_BYTES = (0, 16, 32)

# Sizes, element strides, the box and the rank are stored less one. A stride is stored in units of 16 bytes,
# and stride 0 is that of dimension 1.
TENSOR_MAP = BitLayout(
    TENSOR_MAP_BYTES,
    address=(63, 0),
    rank=(70, 68),
    type=(74, 71),
    interleave=(76, 75),
    swizzle=(78, 77),
    nan_fill=(79, 79),
    tf32=(80, 80),
    swizzle_atom=(84, 83),
    **array_field("stride_low", 127, 96, count=MAX_RANK - 1, stride=32),
    **array_field("stride_high", 227, 224, count=MAX_RANK - 1, stride=4),
    **array_field("size", 287, 256, count=MAX_RANK, stride=32),
    **array_field("element_stride", 418, 416, count=MAX_RANK, stride=3),
    **array_field("box", 447, 440, count=MAX_RANK, stride=8),
)


class ElementType(IntEnum):
    """The map's own codes, which differ from those of `cuTensorMapEncodeTiled`."""

    U8 = 0
    U16 = 1
    U32 = 2
    S32 = 3
    U64 = 4
    S64 = 5
    F16 = 6
    F32 = 7
    F32_FTZ = 8
    F64 = 9
    BF16 = 10
    B4X16 = 11
    B4X16_P64 = 12
    B6X16_P32 = 13

    @property
    def bits(self) -> int:
        """The width of one element in global memory."""
        return (8, 16, 32, 32, 64, 64, 16, 32, 32, 64, 16, 4, 4, 6)[self]

    @property
    def shared_bits(self) -> int:
        """The width in shared memory, where the padded types take 16 bytes for each 16 elements."""
        return 8 if self in (ElementType.B4X16_P64, ElementType.B6X16_P32) else self.bits

    @property
    def is_float(self) -> bool:
        return ElementType.F16 <= self <= ElementType.BF16


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map in plain units, with dimension 0 first. Making a malformed one raises PlanError.

    Attributes:
        strides: bytes from one index to the next, in dimensions 1 and up.
        box: the elements that one copy spans in each dimension, of which it takes every `element_strides`-th.
        swizzle: the bytes within which 16-byte pieces are permuted in shared memory, or 0.
        nan_fill: loads outside the tensor give NaN in place of 0.
    """

    address: int
    element: ElementType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int = 0
    interleave: int = 0
    nan_fill: bool = False
    tf32: bool = False
    swizzle_atom: int = 0

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise PlanError(f"a tensor map {problem}")

    def _problem(self) -> str | None:
        """The first of the rules in `cuda.h`'s description of `cuTensorMapEncodeTiled` that it breaks."""
        rank = len(self.sizes)
        if not 1 <= rank <= MAX_RANK:
            return f"has {rank} dimensions, and must have 1 to {MAX_RANK}"
        if {len(self.strides) + 1, len(self.box), len(self.element_strides)} != {rank}:
            return f"of {rank} dimensions has a box of {len(self.box)}, and {len(self.strides)} strides"
        for what, values, least, most in (
            ("size", self.sizes, 1, 1 << 32),
            ("stride", self.strides, 0, (1 << 40) - 1),
            ("box size", self.box, 1, MAX_BOX),
            ("element stride", self.element_strides, 1, 8),
        ):
            if outside := [value for value in values if not least <= value <= most]:
                return f"has the {what} {outside[0]:,}, and the range is {least} to {most:,}"
        if self.address % GRANULE:
            return f"has the address {self.address:#x}, which is not a multiple of {GRANULE}"
        if uneven := [stride for stride in self.strides if stride % GRANULE]:
            return f"has a stride of {uneven[0]:,} bytes, which is not a multiple of {GRANULE}"
        if self.swizzle not in SWIZZLE_BYTES:
            return f"has the swizzle {self.swizzle}, which is none of {SWIZZLE_BYTES}"
        if self.interleave not in INTERLEAVE_BYTES:
            return f"has the interleave {self.interleave}, which is none of {INTERLEAVE_BYTES}"
        row = self.box[0] * self.element.shared_bits / 8
        if not self.interleave and row % GRANULE:
            return f"has a box whose rows have {row:g} bytes, which is not a multiple of {GRANULE}"
        if not self.interleave and 0 < self.swizzle < row:
            return f"has a box whose rows have {row:g} bytes, more than its swizzle of {self.swizzle}"
        if self.nan_fill and not self.element.is_float:
            return f"of {self.element.name} cannot fill with NaN"
        return None

    def encode(self) -> bytes:
        fields = {
            "address": self.address,
            "rank": len(self.sizes) - 1,
            "type": self.element,
            "interleave": INTERLEAVE_BYTES.index(self.interleave),
            "swizzle": SWIZZLE_BYTES.index(self.swizzle),
            "nan_fill": self.nan_fill,
            "tf32": self.tf32,
            "swizzle_atom": self.swizzle_atom,
        }
        for axis, stride in enumerate(self.strides):
            fields[f"stride_high_{axis}"], fields[f"stride_low_{axis}"] = divmod(stride // GRANULE, 1 << 32)
        for name, values in (
            ("size", self.sizes),
            ("box", self.box),
            ("element_stride", self.element_strides),
        ):
            fields |= {f"{name}_{axis}": value - 1 for axis, value in enumerate(values)}
        return TENSOR_MAP.pack(**fields).to_bytes(TENSOR_MAP_BYTES, "little")

    @classmethod
    def decode(cls, data: bytes | memoryview) -> TensorMap:
        """Bits that no field names are ignored: NVIDIA's driver keeps hints in some."""
        fields = TENSOR_MAP.unpack(int.from_bytes(data[:TENSOR_MAP_BYTES], "little"))
        for name, codes in (("rank", MAX_RANK), ("type", len(ElementType)), ("interleave", 3)):
            if fields[name] >= codes:
                raise PlanError(
                    f"a tensor map has {fields[name]} as its {name}, where {codes - 1} is the last"
                )
        rank = fields["rank"] + 1

        def by_axis(name: str) -> tuple[int, ...]:
            return tuple(fields[f"{name}_{axis}"] + 1 for axis in range(rank))

        return cls(
            address=fields["address"],
            element=ElementType(fields["type"]),
            sizes=by_axis("size"),
            strides=tuple(
                ((fields[f"stride_high_{axis}"] << 32) | fields[f"stride_low_{axis}"]) * GRANULE
                for axis in range(rank - 1)
            ),
            box=by_axis("box"),
            element_strides=by_axis("element_stride"),
            swizzle=SWIZZLE_BYTES[fields["swizzle"]],
            interleave=INTERLEAVE_BYTES[fields["interleave"]],
            nan_fill=bool(fields["nan_fill"]),
            tf32=bool(fields["tf32"]),
            swizzle_atom=fields["swizzle_atom"],
        )
