"""The passes that change how values are named and bound, and nothing of what is computed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from treadle import tir
from treadle.errors import BadKeyError
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, ModulePass, Pass, PassContext, PassInfo
from treadle.relax import Function, ObjectStructInfo, StructInfo, Var
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.functor import Mutator
from treadle.relax.normalizer import Normalizer
from treadle.relax.substitution import bind_params, bind_symbolic_vars
from treadle.relax.usage import defined_sizes


def Normalize() -> Pass:
    """Bind each nested operand to a variable, and infer the struct info that is missing."""

    def normalize(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        return Normalizer().normalize_function(func)

    return FunctionPass(Function, normalize, PassInfo(1, "Normalize"))


def CanonicalizeBindings() -> Pass:
    """Remove aliases and casts that check nothing, and make dataflow outputs exact."""
    info = PassInfo(1, "CanonicalizeBindings")
    return FunctionPass(Function, lambda func, mod, ctx: canonicalize_bindings(func), info)


def BindParams(func_name: str, params: Mapping[str | Var, Any]) -> Pass:
    """Replace parameters of one function by values."""

    def bind(mod: IRModule, ctx: PassContext) -> IRModule:
        mod[func_name] = bind_params(mod[func_name], params)
        return mod

    return ModulePass(bind, PassInfo(0, "BindParams"))


def BindSymbolicVars(
    binding_map: Mapping[str | tir.Var, tir.ExprLike], func_name: str | None = None
) -> Pass:
    """Replace symbolic sizes in one function or, by default, in each that has them."""

    def bind(mod: IRModule, ctx: PassContext) -> IRModule:
        unused = set(binding_map)
        for var in mod.get_global_vars() if func_name is None else [mod.get_global_var(func_name)]:
            if isinstance(func := mod[var], Function):
                keys = {key for size in defined_sizes(func) for key in (size, size.name)}
                own = {key: value for key, value in binding_map.items() if key in keys}
                mod[var] = bind_symbolic_vars(func, own)
                unused -= keys
        if unused:
            names = sorted(map(str, unused))
            raise BadKeyError(f"{func_name or 'the module'} has no symbolic sizes {names}")
        return mod

    return ModulePass(bind, PassInfo(0, "BindSymbolicVars"))


def UpdateParamStructInfo(sinfo_func: Callable[[Var], StructInfo | None]) -> Pass:
    """Give each parameter the struct info that `sinfo_func` returns, if any, and infer the rest."""

    def update(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        mutator = Mutator()
        for param in func.params:
            if (info := sinfo_func(param)) is not None:
                mutator.remap[param] = Var(param.name_hint, StructInfo.of(info), param.span)
        if not mutator.remap:
            return func
        params = [mutator.visit_expr(param) for param in func.params]
        return mutator.visit_function(
            func.replace(params=params, ret_struct_info=ObjectStructInfo())
        )

    return FunctionPass(Function, update, PassInfo(0, "UpdateParamStructInfo"))
