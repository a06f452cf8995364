"""The passes that decide which functions can be called from outside, and by what names."""

from __future__ import annotations

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.passes.dead_code import is_exposed
from treadle.passes.outlining import PRIMITIVE
from treadle.relax.expr import Function
from treadle.relax.substitution import name_public_functions


def NormalizeGlobalVar() -> Pass:
    """Name each public function by its `global_symbol`."""
    info = PassInfo(0, "NormalizeGlobalVar")
    return ModulePass(lambda mod, ctx: name_public_functions(mod), info)


def AttachGlobalSymbol() -> Pass:
    """Make every function public. Kernels' names get the module's `system_lib_prefix`."""

    def attach(mod: IRModule, ctx: PassContext) -> IRModule:
        prefix = mod.attrs.get("system_lib_prefix", "")
        for var, func in mod.functions_items():
            if isinstance(func, tir.PrimFunc):
                symbol = func.attrs.get("global_symbol", var.name_hint)
                mod[var] = func.with_attr("global_symbol", prefix + symbol.removeprefix(prefix))
            elif not is_exposed(func):
                mod[var] = func.with_attr("global_symbol", var.name_hint)
        return name_public_functions(mod)

    return ModulePass(attach, PassInfo(0, "AttachGlobalSymbol"))


def ExposeEntryPoints() -> Pass:
    """Make public each function that no other refers to, since it is there to be called.

    In a module that has Relax functions, a kernel or a fused group that none calls is left over.
    """

    def expose(mod: IRModule, ctx: PassContext) -> IRModule:
        graphs = {var: f for var, f in mod.functions.items() if isinstance(f, Function)}
        candidates = graphs or mod.functions
        unused = {v for v, f in candidates.items() if not (is_exposed(f) or f.attrs.get(PRIMITIVE))}
        for var, func in candidates.items() if unused else ():
            unused -= {callee for callee in find(GlobalVar, func) if callee is not var}
        for var in unused:
            mod[var] = mod[var].with_attr("global_symbol", var.name_hint)
        return mod

    return ModulePass(expose, PassInfo(0, "ExposeEntryPoints"))
