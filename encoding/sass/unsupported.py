"""Finds the instructions that the table leaves out on purpose, without decoding a whole kernel."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from wholeprog.encoding.sass.codec import decode, words_of, words_with
from wholeprog.encoding.sass.flow import control_flow
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.refused import REFUSED
from wholeprog.encoding.sass.table import OPERATION_MASK, table_of
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.errors import DeviceError, PlanWarning, SassError

_REFUSED_BY_CODE = {
    code: (opcode, feature)
    for feature, opcodes in REFUSED.items()
    for opcode, codes in opcodes.items()
    for code in codes
}
_TENSOR_COPIES = ("UTMALDG", "UTMASTG", "UTMAREDG", "UTMAPF")
_GLOBAL_WRITES = {"ATOM", "ATOMG", "RED", "REDG", "ST", "STG", "UBLKCP", "UBLKRED", "UTMAREDG", "UTMASTG"}


@dataclass(frozen=True)
class _UnsupportedUse:
    """An instruction, at a byte offset, that belongs to a feature which is not supported."""

    offset: int
    opcode: str
    feature: str


def check_supported(name: str, code: memoryview, target: Target) -> None:
    """Names, as an image is loaded, what the software device will be unable to run.

    A kernel that has work to do without the feature only gets a warning, since it may never use it.
    """
    if not (uses := list(_unsupported_uses(code, target))):
        return
    firsts = {use.feature: use for use in reversed(uses)}
    listed = " and ".join(f"{use.feature} ({use.opcode} at {use.offset:#x})" for use in firsts.values())
    message = f"kernel {name!r} uses {listed}, which the software device does not run"
    if not _can_work_without(code, target, uses):
        raise DeviceError(message)
    warnings.warn(
        f"{message}: a thread that gets there will fault. If none does, filter this warning",
        PlanWarning,
        stacklevel=3,
    )


def _unsupported_uses(code: bytes | memoryview, target: Target) -> Iterator[_UnsupportedUse]:
    for offset, word in words_with(code, [*_REFUSED_BY_CODE, *table_of(target).operations(*_TENSOR_COPIES)]):
        instruction = _decoded(word, target, offset)
        if instruction is None and (known := _REFUSED_BY_CODE.get(word & OPERATION_MASK)):
            yield _UnsupportedUse(offset, *known)
        elif instruction and instruction.modifiers.get("mode") == "IM2COL":
            yield _UnsupportedUse(offset, instruction.opcode, "tensor maps for im2col")


def _can_work_without(code: bytes | memoryview, target: Target, uses: list[_UnsupportedUse]) -> bool:
    """Whether a thread may write to global memory before it meets any of these instructions."""
    instructions = [_decoded(word, target, at * INSTRUCTION_BYTES) for at, word in enumerate(words_of(code))]
    for use in uses:
        instructions[use.offset // INSTRUCTION_BYTES] = None
    flow = control_flow(instructions)
    reached = ((index, instructions[index]) for index in flow.reachable)
    return any(
        each and (each.opcode in _GLOBAL_WRITES or index in flow.unresolved) for index, each in reached
    )


def _decoded(word: int, target: Target, offset: int) -> Instruction | None:
    try:
        return decode(word, target, offset)
    except SassError:
        return None
