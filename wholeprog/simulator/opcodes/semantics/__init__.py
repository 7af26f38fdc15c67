"""What the computing opcodes do, a module for each family. docs/conformance.md gives the evidence."""

from wholeprog.simulator.opcodes.semantics import (  # noqa: F401
    bits,
    comparisons,
    conversions,
    floats,
    halves,
    integers,
    moves,
    packed,
    tensor,
    transcendental,
    warp,
)

__all__: list[str] = []
