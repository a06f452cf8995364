"""From a module's kernels to their object code.

A kernel's code is a pure function of the kernel, the processor and the pass options. So it is named
by a digest of those, the cache shares it between models, and a worker process can make it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.backend.device_code import DeviceSources
from treadle.codegen.background import Background
from treadle.codegen.llvm.builder import Unit
from treadle.codegen.llvm.machine import compile_ir, rendered
from treadle.codegen.llvm.statements import emit_module
from treadle.codegen.workers import WorkerDiedError, WorkerPool, worker_pool
from treadle.errors import Error
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.serialization import digest, load_json, save_json
from treadle.ir.transform import Pass, PassContext, Sequential
from treadle.ir.traversal import find
from treadle.lowering import lower
from treadle.lowering.checking import is_checking
from treadle.runtime import store
from treadle.target import Cpu, Gpu
from treadle.tir import Block, PrimFunc
from treadle.tir.function import prim_func_pass

Scheduler = Callable[[Cpu, Gpu | None], Pass]
"""Makes the pass that schedules a kernel and keeps its signature. A worker finds it by its name."""

_KERNELS_FOR_WORKERS = 12
"""Fewer are compiled before workers have made up for the time that they take to start."""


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


def _compiled(recipe: Recipe, name: str, text: str, symbols: Mapping[str, str]) -> bytes | None:
    """A worker's job. A kernel that is refused, or that LLVM may refuse, gives None."""
    with suppress(Error), PassContext(**recipe.options):
        unit = emit_module(recipe.lowered(name, load_json(text)), recipe.cpu, symbols)
        return None if unit.is_foreign else compile_ir(unit, recipe.cpu)
    return None


class KernelCode:
    """`gpus` has the device of each kernel that runs on one."""

    def __init__(
        self, kernels: Mapping[str, PrimFunc], gpus: Mapping[str, Gpu], recipe: Recipe
    ) -> None:
        self._kernels, self._gpus, self._recipe = kernels, gpus, recipe
        self.sources = DeviceSources()
        self.has_intrinsics = False
        self._units: dict[str, Unit] = {}
        """Of the kernels that are no pure function, which are lowered here and only once."""
        self._keys: dict[str, str] = {}
        """The digest of each of the others."""
        call_each_other = bool(find(GlobalVar, *kernels.values()))
        for name, kernel in kernels.items():
            if name not in gpus and not PassContext.current().instruments:
                with suppress(Error):  # an annotation may hold what cannot be written down
                    self._keys[name] = recipe.symbol(kernel, name if call_each_other else None)
        self.symbols = {} if call_each_other else self._keys
        """What a kernel is called in the object code, if not by its name."""

    @contextmanager
    def compiling(self, report: Callable[[int, int], None]) -> Iterator[list[bytes]]:
        """Workers compile while the block runs. The list has the object files once it has ended."""
        names = list({self.symbols.get(name, name): name for name in self._kernels}.values())
        found = {name: self._recalled(name) for name in names}
        missing = [name for name in names if name in self._keys and found[name] is None]
        missing.sort(key=lambda name: not _has_reduction(self._kernels[name]))  # which take longest
        objects: list[bytes] = []
        with (
            worker_pool(len(missing) >= _KERNELS_FOR_WORKERS) as pool,
            Background(pool.size) as threads,
        ):
            jobs: dict[str, Future[bytes | None]] = {
                name: threads.submit(self._in_worker, pool, name, save_json(self._kernels[name]))
                for name in (missing if pool.size else ())
            }
            yield objects
            waiting = list(dict.fromkeys([*missing, *(x for x in names if found[x] is None)]))
            for done, name in enumerate(waiting):
                report(done, len(waiting))
                code = jobs[name].result() if name in jobs else None
                found[name] = self._here(name) if code is None else self._kept(name, code)
        objects += [code for code in found.values() if code is not None]

    def render(self, form: str) -> bytes:
        """The kernels together, under their own names, as LLVM IR, assembly or one object file."""
        recipe = self._recipe
        with PassContext(**recipe.options):
            units = [
                self._units.get(name) or emit_module(recipe.lowered(name, kernel), recipe.cpu)
                for name, kernel in self._kernels.items()
            ]
            return rendered(units, recipe.cpu, form)

    def _in_worker(self, pool: WorkerPool, name: str, text: str) -> bytes | None:
        own = {name: self.symbols[name]} if name in self.symbols else {}
        with suppress(WorkerDiedError):
            return pool.call(_compiled, self._recipe, name, text, own)
        return None

    def _here(self, name: str) -> bytes:
        recipe, gpu = self._recipe, self._gpus.get(name)
        step = lower if gpu is None else partial(self.sources.lower, name, gpu=gpu)
        lowered = recipe.lowered(name, self._kernels[name], step)
        unit = emit_module(lowered, recipe.cpu, self.symbols)
        if name not in self._keys:
            self._units[name] = unit
        self.has_intrinsics |= unit.is_foreign
        code = compile_ir(unit, recipe.cpu)
        return code if unit.is_foreign else self._kept(name, code)

    def _recalled(self, name: str) -> bytes | None:
        is_cached = name in self._keys and store.keeps_kernels()
        return store.recall("kernel", self._keys[name]) if is_cached else None

    def _kept(self, name: str, code: bytes) -> bytes:
        if name in self._keys and store.keeps_kernels():
            store.keep(code, "kernel", self._keys[name])
        return code


def _has_reduction(kernel: PrimFunc) -> bool:
    return any(block.init is not None for block in find(Block, kernel))
