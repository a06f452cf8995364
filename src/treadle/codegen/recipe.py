"""A kernel's object code, as a pure function of the kernel, the processor and the pass options.

This is what a worker process runs, so it imports nothing of Relax.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.codegen.llvm.machine import compile_ir
from treadle.codegen.llvm.statements import emit_module
from treadle.errors import Error
from treadle.ir.module import IRModule
from treadle.ir.serialization import digest, load_json
from treadle.ir.transform import Pass, PassContext, Sequential
from treadle.lowering import lower
from treadle.lowering.checking import is_checking
from treadle.target import Cpu, Gpu
from treadle.tir import PrimFunc
from treadle.tir.function import prim_func_pass

Scheduler = Callable[[Cpu, Gpu | None], Pass]
"""Makes the pass that schedules a kernel and keeps its signature. A worker finds it by its name."""


@dataclass(frozen=True)
class Recipe:
    """All that decides a kernel's code, but the kernel."""

    cpu: Cpu
    gpu: Gpu | None
    scheduler: Scheduler | None
    options: Mapping[str, Any]
    """Of the `PassContext`."""

    def lowered(
        self, name: str, kernel: PrimFunc, step: Callable[[PrimFunc], PrimFunc] = lower
    ) -> dict[str, PrimFunc]:
        """Lowering runs as a pass, so that instruments see the kernel before and after it."""
        mod = IRModule({name: kernel})
        if self.scheduler is not None:
            mod = Sequential([self.scheduler(self.cpu, self.gpu)])(mod)
        lowering = prim_func_pass(lambda func, mod, ctx: step(func), name="tir.Lower")
        return {name: lowering(mod)[name]}

    def symbol(self, kernel: PrimFunc, name: str | None) -> str:
        """Only a bounds check's message has the names of buffers in it."""
        scheduler = self.scheduler and (self.scheduler.__module__, self.scheduler.__qualname__)
        content = digest(kernel, names=bool(is_checking()))
        key = content, name, self.cpu.identity, self.gpu, scheduler, self.options
        return hashlib.sha256(ascii(key).encode()).hexdigest()

    def compiled(self, name: str, text: str, symbols: Mapping[str, str]) -> bytes | None:
        """From a kernel's JSON. None for one that is refused, or that LLVM may refuse."""
        with suppress(Error), PassContext(**self.options):
            kernel = load_json(text, dialects=())
            unit = emit_module(self.lowered(name, kernel), self.cpu, symbols)
            return None if unit.is_foreign else compile_ir(unit, self.cpu)
        return None
