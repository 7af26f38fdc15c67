"""What each opcode does, written once for the interpreter and the compiler alike."""
