"""The opcodes that do more than compute. Importing a module defines its opcodes."""

from wholeprog.simulator.opcodes.instructions import atomics, barriers, copies, flow, memory, special

__all__ = ["atomics", "barriers", "copies", "flow", "memory", "special"]
