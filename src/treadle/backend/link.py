"""Lowers and compiles a module's kernels, and joins them with its stretches and weights."""

from __future__ import annotations

from collections.abc import Callable

from treadle.backend.entries import graph_entry, kernel_entry
from treadle.backend.stretch import Constants
from treadle.codegen.llvm import compile_ir, emit_module, pool_object, renderer
from treadle.errors import UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.lowering import lower
from treadle.lowering.jumps import with_result_parameter
from treadle.relax.expr import Function
from treadle.runtime.executable import Executable
from treadle.target import Cpu
from treadle.tir import PrimFunc
from treadle.tir.function import prim_func_pass

_LOWER = prim_func_pass(lambda func, mod, ctx: lower(func), name="tir.Lower")
"""Lowering runs as a pass, so that instruments see each kernel before and after it."""


def link(mod: IRModule, cpu: Cpu, report: Callable[[int, int], None] | None = None) -> Executable:
    """Build an executable. `report(done, total)` is called as the kernels are compiled.

    Every Relax function can be called, and each kernel that has a `global_symbol` or is in a module
    of kernels alone.
    """
    kernels = {var.name_hint: f for var, f in mod.functions_items() if isinstance(f, PrimFunc)}
    constants, stretches, drivers = Constants(), {}, {}
    for var, func in mod.functions_items():
        name = var.name_hint
        if isinstance(func, Function):
            stretch, functions = graph_entry(name, mod, constants)
        elif name in kernels and (
            "global_symbol" in func.attrs or len(kernels) == len(mod.functions)
        ):
            kernel = with_result_parameter(kernels[name])
            if kernel is not func and var in find(GlobalVar, *mod.functions.values()):
                raise UnsupportedError(f"{name} returns a value, so only Python can call it")
            kernels[name] = kernel
            stretch, functions = kernel_entry(name, kernel, constants, returns=kernel is not func)
        else:
            continue
        stretches[func.attrs.get("global_symbol", name)] = stretch
        drivers.update(functions)
    objects, texts = [compile_ir(emit_module(drivers, cpu), cpu, level=0)], []
    for done, (name, kernel) in enumerate(kernels.items(), 1):
        lowered = _LOWER(IRModule({name: kernel}))[name]
        texts.append(emit_module({name: lowered}, cpu))
        objects.append(compile_ir(texts[-1], cpu))
        if report is not None:
            report(done, len(kernels))
    features, pool = sorted(cpu.features), pool_object(cpu.triple)
    return Executable(
        cpu.triple, features, objects, pool, stretches, constants.arrays, renderer(texts, cpu)
    )
