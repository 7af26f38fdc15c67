"""From opcode definitions to native code: an interpreter, and compiled runs of hot instructions."""
