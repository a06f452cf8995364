"""The thread pool's machine code. Its source is `pool.ll`."""

from functools import cache
from importlib.resources import files

from treadle.codegen.llvm.builder import Unit
from treadle.codegen.llvm.machine import compile_ir
from treadle.codegen.llvm.types import quoted
from treadle.target import Cpu


@cache
def pool_object(triple: str) -> bytes:
    """The pool for any processor of an architecture, since one pool serves all of a process."""
    cpu = Cpu(triple, "generic", frozenset())
    intrinsic, argument = ("x86.sse2.pause", "") if cpu.is_x86 else ("aarch64.hint", "i32 1")
    source = f"""
        target triple = "{quoted(triple)}"
        declare void @llvm.{intrinsic}({argument[:3]})
        define private void @relax() alwaysinline {{
          call void @llvm.{intrinsic}({argument})
          ret void
        }}
    """
    return compile_ir(
        Unit(source + files(__package__).joinpath("pool.ll").read_text("utf-8")), cpu, 2
    )
