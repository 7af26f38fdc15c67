"""The stack that a kernel's threads get."""

from __future__ import annotations

from wholeprog.encoding.sass import Immediate
from wholeprog.encoding.sass.bits import signed
from wholeprog.encoding.targets import Target
from wholeprog.regions.scanning import find_instructions

# Added by default where recursion or alloca hides how deep the stack grows. CUDA allows 1 KiB.
DEFAULT_STACK_BYTES = 4096

_UNKNOWN = 0xFFFF_FFFF
_STACK_POINTER = 1
_ADDITIONS = ("IADD3", "IADD", "VIADD")


def stack_bytes(code: bytes, target: Target, counted: int, extra: int | None) -> int:
    """What the compiler `counted` plus `extra`, which has a default where the count cannot be enough.

    CUDA 12.9 and 13.0 do not mark a stack as unknown: they count the kernel's own frame and nothing more.
    So the count is held against the instructions that move the stack pointer.
    """
    moves = find_instructions(code, target, *_ADDITIONS, d=_STACK_POINTER, a=_STACK_POINTER)
    steps = {at: each.operands["b"] for at, each in moves}
    frames = {at: max(-signed(step.bits, 32), 0) for at, step in steps.items() if isinstance(step, Immediate)}
    uses_alloca = len(frames) < len(steps)
    # The kernel makes its own frame before its first call, and its callees lie after it.
    calls = find_instructions(code, target, "CALL") if frames else []
    first_call = calls[0][0] if calls else len(code)
    own = sum(size for at, size in frames.items() if at < first_call)
    callees = [size for at, size in frames.items() if at > first_call]
    if counted != _UNKNOWN and counted >= own + max(callees, default=0) and not uses_alloca:
        return counted + (extra or 0)
    return own + sum(callees) + (DEFAULT_STACK_BYTES if extra is None else extra)
