"""Writing LLVM IR, the arithmetic of HLO in it, and compiling it for a CPU."""
