"""The CPU back end: LLVM IR as text, compiled to an object file by llvmlite."""
