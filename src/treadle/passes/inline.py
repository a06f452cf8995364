"""Replaces the calls of private functions by their bodies."""

from __future__ import annotations

from graphlib import TopologicalSorter

from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.passes.dead_code import is_exposed
from treadle.relax.call_graph import detect_recursion
from treadle.relax.effects import contains_impure_call
from treadle.relax.expr import Function
from treadle.relax.inlining import inline_functions
from treadle.relax.subtyping import is_base_of
from treadle.relax.usage import global_vars


def InlinePrivateFunctions() -> Pass:
    """Inline each private function that is not recursive, and remove it once it has no use."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        functions = {var: f for var, f in mod.functions_items() if isinstance(f, Function)}
        inlined = {var for var, func in functions.items() if _can_inline(func)}
        if not inlined:
            return mod
        inlined.difference_update(*detect_recursion(mod))
        callees = {
            var: [callee for callee in global_vars(func) if callee in inlined]
            for var, func in functions.items()
        }
        # Callees come first, so that each body is made once and no call nests in another.
        for var in TopologicalSorter(callees).static_order():
            mod[var] = inline_functions(mod[var], {callee: mod[callee] for callee in callees[var]})
        waiting = [func for var, func in mod.functions.items() if var not in inlined]
        while waiting and inlined:
            needed = inlined.intersection(find(GlobalVar, *waiting))
            inlined -= needed
            waiting = [mod[var] for var in needed]
        for var in inlined:
            del mod[var]
        return mod

    return ModulePass(run, PassInfo(0, "InlinePrivateFunctions"))


def _can_inline(func: Function) -> bool:
    """Not if its signature promises a result or a purity that its body alone does not show."""
    return (
        not is_exposed(func)
        and is_base_of(func.ret_struct_info, func.body.struct_info)
        and not (func.is_pure and contains_impure_call(func))
    )
