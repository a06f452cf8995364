"""Joins the code of a module's kernels with its stretches and weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from treadle.backend.assembly import Assembly, Caller, KernelCall
from treadle.backend.entries import add_kernel_entry
from treadle.backend.functions import add_function
from treadle.backend.kernel_code import KernelCode
from treadle.codegen.llvm.machine import compile_cached
from treadle.codegen.llvm.pool import pool_object
from treadle.codegen.llvm.statements import emit_module
from treadle.codegen.recipe import Recipe, Scheduler
from treadle.ir.module import IRModule
from treadle.ir.transform import PassContext
from treadle.relax.expr import Function
from treadle.runtime.executable import Executable
from treadle.runtime.weights import gathered
from treadle.target import Cpu
from treadle.target.gpu import Gpu


def link(
    mod: IRModule,
    cpu: Cpu,
    report: Callable[[int, int], None] = lambda done, total: None,
    caller: Caller = KernelCall.statement,
    gpu: Gpu | None = None,
    scheduler: Scheduler | None = None,
    lay_out: Callable[[Sequence[NDArray[Any]]], Sequence[NDArray[Any]]] = gathered,
) -> Executable:
    """Build an executable. `report(done, total)` is called as the kernels are compiled.

    Every Relax function can be called, and each kernel that has a `global_symbol` or is in a module
    of kernels alone. With `gpu`, that is where the kernels run unless they name another device.
    `lay_out` gives the weights their places in memory.
    """
    assembly = Assembly(mod, caller, gpu)
    _add_routines(mod, assembly)
    kernels, places = assembly.kernels, assembly.places
    gpus = {
        name: own
        for name, kernel in kernels.items()
        if (own := places.gpu_for(name, kernel, name in assembly.returning))
    }
    code = KernelCode(kernels, gpus, Recipe(cpu, gpu, scheduler, PassContext.current().options))
    with code.compiling(report) as objects:
        objects.append(compile_cached(emit_module(assembly.drivers, cpu, code.symbols), cpu, 0))
        pool, weights = pool_object(cpu.triple), lay_out(assembly.constants)
    return Executable(
        cpu.triple,
        sorted(cpu.features),
        objects,
        pool,
        assembly.stretches,
        assembly.routines,
        weights,
        code.render,
        code.sources.compiled(places.gpus.values()),
        has_intrinsics=code.has_intrinsics,
    )


def _add_routines(mod: IRModule, assembly: Assembly) -> None:
    kernels = assembly.kernels
    for var, func in mod.functions_items():
        is_public = "global_symbol" in func.attrs or len(kernels) == len(mod.functions)
        if isinstance(func, Function):  # a private loop waits until the machine calls it
            is_public |= not assembly.is_recursive(var)
        if is_public and (isinstance(func, Function) or var.name_hint in kernels):
            assembly.refer(var)
    for name, var in assembly.wanted:  # which grows as functions refer to kernels
        if isinstance(func := mod[var], Function):
            add_function(name, func, assembly)
        else:
            add_kernel_entry(name, var.name_hint, assembly)
