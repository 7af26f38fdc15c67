"""The opcodes that do more than compute. Importing a module defines its opcodes."""

from wholeprog.simulator.opcodes.instructions import (  # noqa: F401
    atomics,
    barriers,
    bulk,
    cluster_barrier,
    copies,
    flow,
    mbarriers,
    memory,
    scaled_products,
    special,
    tiles,
)

__all__: list[str] = []
