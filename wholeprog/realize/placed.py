"""A plan whose sizes are known and whose tables, buffers and module data all have addresses."""

from __future__ import annotations

from wholeprog.encoding.targets import ADDRESS_LIMIT
from wholeprog.image.description import local_backing_bytes
from wholeprog.image.symbols import Anchor, Role, Storage
from wholeprog.plan.declarations import BufferDeclaration
from wholeprog.plan.values import byte_view
from wholeprog.realize.addresses import DATA_ADDRESS_LIMIT, LEAST_GUARD_BYTES, Claim, choose_addresses
from wholeprog.realize.code import section_size
from wholeprog.realize.geometry import Geometry
from wholeprog.realize.own_launches import GUARDS, QMDS


class Placed:
    """A plan with addresses.

    Attributes:
        anchors: the value of each `Anchor`, then the address of each buffer and section.
        buffer_anchors: for each name that a pointer can have, the anchor with which it moves.
        block_base: the address of the stream of parameter blocks, were none to spill.
        spill_distance: how much further on the blocks that spill are.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        plan, code = geometry.plan, geometry.code
        self.target, layout = plan.target, plan.layout
        self.compute_class = layout.compute_class or self.target.compute_class
        self.spa_version = self.target.spa_version if layout.spa_version is None else layout.spa_version

        program, qmd, pushbuffer, _ = geometry.table_sizes
        local = local_backing_bytes(self.target, code.local_bytes, self.target.sm_count // 2)
        semaphore_limit = min(1 << self.target.semaphore_address_bits, DATA_ADDRESS_LIMIT)
        if geometry.launches.structure.guards:  # GPFIFO entries point at them
            semaphore_limit = ADDRESS_LIMIT
        claims = [
            Claim("the program table", program, layout.program_base),
            Claim("the QMD table", qmd, layout.qmd_base),
            Claim("the pushbuffer", pushbuffer, layout.pushbuffer_base),
            Claim(
                "the semaphore table",
                geometry.semaphore_bytes,
                layout.semaphore_base,
                limit=semaphore_limit,
            ),
            Claim("the local-memory backing", local),
            *(
                Claim(
                    f"buffer {each.name!r}",
                    each.nbytes,
                    layout.buffers.get(each.name),
                    LEAST_GUARD_BYTES,
                    DATA_ADDRESS_LIMIT,
                )
                for each in geometry.buffers.stored
            ),
            *(Claim(code.section_name(section), section_size(section)) for section in code.sections),
        ]
        self.anchors = choose_addresses(claims)
        self.anchors.insert(Anchor.SM_COUNT, self.target.sm_count)
        if not local:
            self.anchors[Anchor.LOCAL_MEMORY] = 0

        places = {
            name: (Anchor.FIRST_STORAGE + number, offset)
            for name, (number, offset) in geometry.buffers.places.items()
        }
        places |= {GUARDS: (Anchor.SEMAPHORES, geometry.batches.semaphore_bytes), QMDS: (Anchor.QMD, 0)}
        self.buffer_anchors = {name: anchor for name, (anchor, _) in places.items()}
        self.buffer_addresses = {
            name: self.anchors[anchor] + offset for name, (anchor, offset) in places.items()
        }
        self.block_base = self.anchors[Anchor.PROGRAM] + geometry.first_block
        spill_base = self.anchors[Anchor.QMD] + geometry.qmd_records
        self.spill_distance = spill_base - geometry.kept_bytes - self.block_base

    def storages(self) -> tuple[Storage, ...]:
        code = self.geometry.code
        plan = self.geometry.plan
        buffers = (
            _storage(each, self.buffer_addresses[each.name], each.name in plan.layout.buffers)
            for each in self.geometry.buffers.stored
        )
        return (*buffers, *(code.storage(section, self.anchors) for section in code.sections))


def _storage(buffer: BufferDeclaration, address: int, pinned: bool) -> Storage:
    role = Role.INPUT if buffer.required else Role.SCRATCH if buffer.scratch else Role.BUFFER
    contents = b"" if buffer.contents is None or buffer.fill else byte_view(buffer.contents)
    return Storage(
        buffer.name, role, address, buffer.dtype, buffer.shape, contents, fill=buffer.fill, pinned=pinned
    )
