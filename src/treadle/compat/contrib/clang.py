"""`tvm.contrib.clang`."""

from treadle.codegen.llvm.clang import create_llvm, find_clang
