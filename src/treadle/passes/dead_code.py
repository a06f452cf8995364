"""Removes the bindings and the functions that nothing uses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import ExternFunc, Function
from treadle.relax.usage import global_vars


def DeadCodeElimination(entry_functions: Sequence[str] | None = None) -> Pass:
    """Keep side effects, the public functions, those in `entry_functions`, and what they need."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        for var, func in list(mod.functions.items()):
            if isinstance(func, Function):
                mod[var] = remove_all_unused(func)
        entries = [mod.get_global_var(name) for name in entry_functions or ()]
        entries += [var for var, func in mod.functions.items() if is_exposed(func)]
        return keep_reachable(mod, entries)

    return ModulePass(run, PassInfo(1, "DeadCodeElimination"))


def is_exposed(func: BaseFunc) -> bool:
    return isinstance(func, ExternFunc) or "global_symbol" in func.attrs


def keep_reachable(mod: IRModule, entries: Iterable[GlobalVar]) -> IRModule:
    """Delete from `mod` each function that `entries` do not lead to."""
    waiting, reached = [var.name_hint for var in entries], set()
    while waiting:
        if (name := waiting.pop()) not in mod:
            return mod  # this is part of a module, and the missing function may call any other
        if name not in reached:
            reached.add(name)
            func = mod[name]
            callees = global_vars(func) if isinstance(func, Function) else find(GlobalVar, func)
            waiting += (callee.name_hint for callee in callees)
    for name in mod.global_var_map.keys() - reached:
        del mod[name]
    return mod
