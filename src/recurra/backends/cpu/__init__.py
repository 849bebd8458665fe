"""The CPU back end: SIMD kernels, generated as LLVM IR and run by a small native runtime."""
