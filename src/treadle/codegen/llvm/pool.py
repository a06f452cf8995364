"""The thread pool's machine code. Its source is `pool.ll`."""

from functools import cache
from importlib.resources import files

from treadle.codegen.llvm.builder import Unit
from treadle.codegen.llvm.machine import compile_cached
from treadle.codegen.llvm.types import quoted
from treadle.runtime.systems.triples import WINDOWS, platform_of
from treadle.target import Cpu


@cache
def pool_object(triple: str) -> bytes:
    """The pool for any processor of an architecture, since one pool serves all of a process."""
    cpu = Cpu(triple, "generic", frozenset())
    # Arm's `yield` takes no time on most cores, and `isb` about as long as a `pause`.
    intrinsic, argument = ("x86.sse2.pause", "") if cpu.is_x86 else ("aarch64.isb", "i32 15")
    source = f"""
        target triple = "{quoted(triple)}"
        declare void @llvm.{intrinsic}({argument[:3]})
        define private void @relax() alwaysinline nounwind {{
          call void @llvm.{intrinsic}({argument})
          ret void
        }}
    """
    threads = "threads_windows.ll" if platform_of(triple).system == WINDOWS else "threads_posix.ll"
    parts = [files(__package__).joinpath(name).read_text("utf-8") for name in ("pool.ll", threads)]
    return compile_cached(Unit("\n".join([source, *parts])), cpu, 2)
