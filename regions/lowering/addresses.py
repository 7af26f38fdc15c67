"""The addresses of loads, stores and atomics.

Shared memory starts 1 KiB later on SM121. No value is changed for that: offsets and pointers stay what they
are on SM86, in registers and in memory, and the KiB is added at each access.
"""

from __future__ import annotations

from dataclasses import replace

from wholeprog.encoding.sass import (
    RZ,
    URZ,
    Address,
    Constant,
    Instruction,
    Register,
    UniformRegister,
    check,
    operand_width,
)
from wholeprog.encoding.sass.flow import always_true
from wholeprog.errors import PlanError
from wholeprog.regions.lowering.constants import WORD, Constants
from wholeprog.regions.lowering.rewriter import Rewriter, nth
from wholeprog.regions.lowering.tracing import known_place, mask_of
from wholeprog.regions.typed.code import TypedCode

_SHARED = frozenset({"ATOMS", "LDS", "LDSM", "STS"})
_GENERIC = frozenset({"ATOM", "LD", "ST"})
_GLOBAL = frozenset({"ATOMG", "LDG", "LDGSTS", "REDG", "STG"})
_OFFSET_BITS, _COPY_OFFSET_BITS = 24, 20  # of a shared address, with the sign


class AddressRules:
    """Rewrites the address operands of one kernel's instructions, which already have their SM121 names."""

    def __init__(self, out: Rewriter, constants: Constants) -> None:
        self._out = out
        self._constants = constants
        self._bank0 = out.source.target.bank0
        self._shift = out.target.shared_base - out.source.target.shared_base
        self._has_shared_pointers = _reads_shared_window(out.source)

    def lower(self, instruction: Instruction) -> Instruction:
        opcode, address = instruction.opcode, instruction.operands.get("address")
        if not isinstance(address, Address) or always_true(~instruction.guard):
            return instruction
        if opcode in _SHARED:
            return instruction.with_operands(address=self.in_shared_memory(address))
        if opcode == "QSPC":
            if self._has_shared_pointers:  # one into the reserved KiB is outside the window until it moves
                address = replace(self._past_the_reserve(self._summed(address)), wide=address.wide)
            return instruction.with_operands(address=replace(address, uniform=address.uniform or URZ))
        if opcode not in _GENERIC | _GLOBAL:
            return instruction
        if opcode in _GENERIC and self._has_shared_pointers:
            address = self._past_the_reserve(self._summed(address))
        instruction = self._with_descriptor(instruction, address)
        if isinstance(to := instruction.operands.get("shared"), Address):
            # The descriptor has taken the one uniform field of an LDGSTS.
            to = self.in_shared_memory(to, takes_uniform=False, offset_bits=_COPY_OFFSET_BITS)
            return instruction.with_operands(shared=to)
        return instruction

    def in_shared_memory(
        self, address: Address, *, takes_uniform: bool = True, offset_bits: int = _OFFSET_BITS
    ) -> Address:
        out, base, uniform = self._out, address.base, address.uniform
        if address.scale != 1 and base != RZ:  # ptxas has not scaled a base since Hopper

            def multiply(product: Register) -> None:
                out.emit("IMAD.SHL.U32", product, address.base, address.scale, RZ)

            base = out.kept((base, address.scale), multiply, sources=mask_of(base))
        offset = address.offset + self._shift
        added: list[UniformRegister | int] = []
        if uniform and not takes_uniform:
            added, uniform = [uniform] * (uniform != URZ), None
        if offset >= 1 << offset_bits - 1:
            added, offset = [*added, offset], 0
        total = out.register() if added else base
        for each in added:
            out.emit("IADD", total, base, each)
            base = total
        return Address(base, offset, uniform=uniform)

    def _past_the_reserve(self, address: Address) -> Address:
        """A generic address, moved up if it is in the shared window: the 4 GiB with one upper word."""
        assert self._bank0.shared_window is not None
        out, window = self._out, self._constants.uniform(self._bank0.shared_window + WORD)
        is_shared = out.predicate()
        out.emit("ISETP.EQ.U32.AND", is_shared, nth(address.base, 1), window)
        out.emit("IADD", address.base, address.base, self._shift, guard=is_shared)
        return address

    def _with_descriptor(self, instruction: Instruction, address: Address) -> Instruction:
        """Only `desc[UR][R.64]` is usual on SM121, but for a compare-and-swap, which takes no descriptor."""
        if address.uniform == URZ and address.wide:
            address = replace(address, uniform=None)
        if address.uniform or address.base == RZ:
            address = self._summed(address)
        descriptor = address.descriptor
        if "compare" not in instruction.operands:
            unset = descriptor is None or mask_of(descriptor, 2) & self._out.source.liveness.before[0]
            if unset or descriptor == URZ:
                descriptor = self._constants.uniform(self._bank0.memory_descriptor, 2)
        address = replace(address, descriptor=descriptor, explicit=False)
        trial = {"shared": Address(RZ)} if instruction.opcode == "LDGSTS" else {}
        if not self._encodes(instruction.with_operands(address=address, **trial)):  # the offset is too long
            address = self._summed(address)
        return instruction.with_operands(address=address)

    def _summed(self, address: Address) -> Address:
        """The same 64-bit address, in a pair of temporaries."""
        out, total = self._out, self._out.register(2)
        start = address.base
        if address.uniform and address.wide:
            out.emit("IADD.64", total, address.base, address.uniform)
        elif address.uniform:
            out.emit("MOV.64", total, address.uniform)
            out.emit("IMAD.WIDE.U32", total, address.base, 1, total)
        if address.uniform:
            start = total
        if address.offset or not address.uniform:
            out.emit("IADD.64", total, start, address.offset)
        return Address(total, wide=True, descriptor=address.descriptor)

    def _encodes(self, instruction: Instruction) -> bool:
        try:
            check(instruction, self._out.target)
        except PlanError:
            return False
        return True


def _reads_shared_window(program: TypedCode) -> bool:
    """Only then can the kernel make a generic pointer to its shared memory."""
    window = program.target.bank0.shared_window
    assert window is not None
    for index, instruction in enumerate(program.instructions):
        for role, given in instruction.operands.items():
            operand = known_place(program, index, given) if isinstance(given, Constant) else None
            if operand is not None and operand.bank == 0 and operand.index is None:
                end = operand.offset + WORD * operand_width(instruction, role, program.target)
                if operand.offset < window + 2 * WORD and window < end:
                    return True
    return False
