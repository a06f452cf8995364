"""From a module's kernels to their object code.

A kernel is named by a digest of all that decides its code, so the cache shares it between models.
Worker processes take those that are missing from one end, and this process from the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from treadle.backend.device_code import DeviceSources
from treadle.codegen.background import Background
from treadle.codegen.llvm.builder import Unit
from treadle.codegen.llvm.machine import compile_ir, rendered
from treadle.codegen.llvm.statements import emit_module
from treadle.codegen.recipe import Recipe
from treadle.codegen.workers import WorkerDiedError, WorkerPool, worker_pool
from treadle.errors import Error
from treadle.ir.expr import GlobalVar
from treadle.ir.serialization import save_json
from treadle.ir.transform import PassContext
from treadle.ir.traversal import find
from treadle.lowering import lower
from treadle.runtime import store
from treadle.target import Gpu
from treadle.tir import Block, PrimFunc

_KERNELS_FOR_WORKERS = 8
"""Fewer are compiled before a worker has started."""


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
            jobs = {name: threads.submit(self._in_worker, pool, name) for name in missing}
            yield objects
            own = [name for name in names if name not in self._keys]
            for done, name in enumerate([*own, *reversed(missing)]):
                report(done, len(own) + len(missing))
                code = jobs[name].result() if name in jobs and not jobs[name].cancel() else None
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

    def _in_worker(self, pool: WorkerPool, name: str) -> bytes | None:
        own = {name: self.symbols[name]} if name in self.symbols else {}
        func = self._kernels[name]  # whose struct info a worker could not read
        bare = PrimFunc(func.params, func.body, func.ret_type, func.buffer_map, func.attrs)
        with suppress(WorkerDiedError):
            return pool.call(self._recipe.compiled, name, save_json(bare), own)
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
