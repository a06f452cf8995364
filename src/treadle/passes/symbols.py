"""The passes that decide which functions can be called from outside, and by what names."""

from __future__ import annotations

from collections.abc import Mapping

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.passes.dead_code import is_exposed
from treadle.passes.outlining import PRIMITIVE
from treadle.relax.expr import Call, Expr, ExternFunc, Function
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallDPSPacked, CallPurePacked, CallTIR
from treadle.relax.op.definition import operator_of
from treadle.relax.substitution import name_public_functions
from treadle.relax.usage import parts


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


def ResolveKernelNames() -> Pass:
    """Where a call by name means one of the module's own kernels, refer to that kernel.

    As in TVM, a kernel comes before a registered function of the same name.
    """

    def resolve(mod: IRModule, ctx: PassContext) -> IRModule:
        kernels = {
            func.attrs.get("global_symbol", var.name_hint): var
            for var, func in mod.functions.items()
            if isinstance(func, tir.PrimFunc)
        }
        graphs = (func for func in mod.functions.values() if isinstance(func, Function))
        externs = (part for func in graphs for part in parts(func) if isinstance(part, ExternFunc))
        is_needed = kernels and any(extern.global_symbol in kernels for extern in externs)
        return _KernelResolver(mod, kernels).visit_module() if is_needed else mod

    return ModulePass(resolve, PassInfo(0, "ResolveKernelNames"))


class _KernelResolver(Mutator):
    def __init__(self, mod: IRModule, kernels: Mapping[str, GlobalVar]) -> None:
        super().__init__(mod)
        self._kernels = kernels

    def visit_expr(self, expr: Expr) -> Expr:
        if isinstance(expr, ExternFunc):
            return self._kernels.get(expr.global_symbol, expr)
        match expr := super().visit_expr(expr):
            case Call(args=[GlobalVar() as kernel, *args]):
                if isinstance(operator_of(expr), CallDPSPacked):
                    return CallTIR().call(expr.args, expr.sinfo_args)
                if isinstance(operator_of(expr), CallPurePacked):
                    return Call(kernel, args)
        return expr
