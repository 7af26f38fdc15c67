"""Writing native code in Python: typed LLVM values, structured control flow, structs and a linker."""
