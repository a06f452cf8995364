"""Replacing variables, symbolic sizes and global names throughout a Relax program."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.errors import BadValueError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.traversal import rewrite
from treadle.relax.expr import Expr, Function
from treadle.relax.functor import Mutator


def replace_global_vars(
    mod: IRModule, replacements: Mapping[str | GlobalVar, str | GlobalVar]
) -> IRModule:
    """Rename functions, in the calls of them and in their `global_symbol` too."""
    renamed: dict[Expr, GlobalVar] = {}
    for key, name in replacements.items():
        old = mod.get_global_var(key) if isinstance(key, str) else key
        new = renamed[old] = GlobalVar(name) if isinstance(name, str) else name
        if new.struct_info_ is None and old.struct_info_ is not None:
            new.set_struct_info(old.struct_info_)
    functions: dict[GlobalVar, BaseFunc] = {}
    for var, func in mod.functions.items():
        if isinstance(func, Function):
            mutator = Mutator()
            mutator.remap.update(renamed)
            func = mutator.visit_function(func)
        else:
            func = rewrite(func, lambda n: renamed.get(n) if isinstance(n, GlobalVar) else None)
        if var in renamed and "global_symbol" in func.attrs:
            func = func.with_attr("global_symbol", renamed[var].name_hint)
        functions[renamed.get(var, var)] = func
    return IRModule(functions, mod.attrs, mod.global_infos)


def name_public_functions(mod: IRModule) -> IRModule:
    """Name each public function by its `global_symbol`, moving private ones out of the way."""
    symbols = {var: func.attrs.get("global_symbol") for var, func in mod.functions.items()}
    public = [symbol for symbol in symbols.values() if symbol is not None]
    if len(taken := set(public)) < len(public):
        raise BadValueError(f"two functions have the same global_symbol, among {sorted(public)}")
    names = NameSupply([*public, *mod.global_var_map], separator="")
    changes: dict[str | GlobalVar, str] = {
        var: symbol or names.fresh_name(var.name_hint)
        for var, symbol in symbols.items()
        if symbol != var.name_hint and (symbol is not None or var.name_hint in taken)
    }
    return replace_global_vars(mod, changes) if changes else mod
