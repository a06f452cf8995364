"""Replacing variables, symbolic sizes and global names throughout a Relax program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from treadle import tir
from treadle.errors import BadKeyError, BadTypeError, BadValueError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.traversal import rewrite
from treadle.relax.conversion import const, to_expr
from treadle.relax.expr import Binding, Expr, Function, MatchCast, SeqExpr, Var
from treadle.relax.functor import Mutator
from treadle.relax.normalizer import Normalizer
from treadle.relax.sizes import non_negative_expressions
from treadle.relax.struct_info import StructInfo, TupleStructInfo
from treadle.relax.subtyping import FAIL_L0, base_check, is_base_of, matched_sizes
from treadle.relax.usage import defined_sizes, free_sizes
from treadle.runtime.tensor import Tensor
from treadle.tir.substitution import substitute

V = TypeVar("V")


def _by_key(
    given: Mapping[Any, Any], known: Sequence[V], name: Callable[[V], str], what: str
) -> dict[V, Any]:
    """Resolve keys that are variables, or names that only one variable has."""
    candidates: dict[Any, list[V]] = {var: [var] for var in known}
    for var in known:
        candidates.setdefault(name(var), []).append(var)
    resolved: dict[V, Any] = {}
    for key, value in given.items():
        label = getattr(key, "name_hint", None) or getattr(key, "name", key)
        if key not in candidates:
            names = list(map(name, known))
            raise BadKeyError(f"the function has no {what} {label!r}; it has {names}")
        if len(candidates[key]) > 1:
            raise BadValueError(f"more than one {what} is named {label!r}: give the variable")
        if candidates[key][0] in resolved:
            raise BadValueError(f"the {what} {label!r} is given twice")
        resolved[candidates[key][0]] = value
    return resolved


def bind_params(func: Function, binding_map: Mapping[str | Var, Any]) -> Function:
    """Replace parameters by values, and the sizes that they define by those of the values."""
    given = _by_key(binding_map, func.params, lambda param: param.name_hint, "parameter")
    values = {
        param: const(value)
        if isinstance(value, np.ndarray | np.generic | Tensor)
        else to_expr(value)
        for param, value in given.items()
    }
    mutator = Mutator()
    mutator.remap.update(values.items())
    mutator.sizes = _sizes_from(list(values), list(values.values()))
    for param, value in values.items():
        expected = mutator.visit_struct_info(param.struct_info)
        if base_check(expected, value.struct_info) is FAIL_L0:
            raise BadTypeError(f"{param.name_hint} must be {expected}, not {value.struct_info}")
    if (count := func.attrs.get("num_input")) is not None:
        func = func.with_attr("num_input", sum(p not in values for p in func.params[: int(count)]))
    rest = [param for param in func.params if param not in values]
    return mutator.visit_function(func.replace(params=rest) if values else func)


def _sizes_from(params: Sequence[Var], args: Sequence[Expr]) -> dict[tir.Var, tir.PrimExpr]:
    return matched_sizes([p.struct_info for p in params], [arg.struct_info for arg in args])


def bind_symbolic_vars(
    func: Function, binding_map: Mapping[str | tir.Var, tir.ExprLike]
) -> Function:
    """Replace symbolic sizes. The parameters must define any sizes in the replacements."""
    given = _by_key(binding_map, defined_sizes(func), lambda size: size.name, "symbolic size")
    mutator = Mutator()
    mutator.sizes = {size: tir.index(value, size.dtype) for size, value in given.items()}
    for extent in non_negative_expressions(TupleStructInfo([p.struct_info for p in func.params])):
        if isinstance(value := mutator.visit_size(extent), tir.IntImm) and value.value < 0:
            raise BadValueError(f"{extent} is an extent, so it cannot be {value.value}")
    bound = mutator.visit_function(func)
    if undefined := free_sizes(bound):
        names = [size.name for size in undefined]
        raise BadValueError(f"after the replacement, nothing would define the sizes {names}")
    return bound


class _Copier(Mutator):
    def visit_binding(self, binding: Binding) -> None:
        var = self.visit_definition(binding.var)  # first, since a function may call itself
        copy = binding.replace(
            var=var, value=self.builder.normalize(self.visit_expr(binding.value))
        )
        if isinstance(binding, MatchCast):
            copy = copy.replace(struct_info=self.visit_struct_info(binding.struct_info))
        self.builder.emit_normalized(copy)

    def visit_definition(self, var: Var, info: StructInfo | None = None) -> Var:
        info = self.visit_struct_info(var.struct_info)
        renewed = self.remap[var] = type(var)(var.name_hint, info, var.span)
        return renewed

    def visit_function(self, func: Function) -> Function:
        copy = super().visit_function(func)
        return copy.replace(ret_struct_info=self.visit_struct_info(func.ret_struct_info))

    def visit_size(self, value: tir.PrimExpr) -> tir.PrimExpr:
        renamed: tir.PrimExpr = substitute(value, self.sizes)
        return renamed


def copy_with_new_vars(func: Function) -> Function:
    """An equal function that shares no variable and no size with `func`."""
    copier = _Copier()
    copier.sizes = {size: size.renamed() for size in defined_sizes(func)}
    return copier.visit_function(func)


def instantiate(func: Function, args: Sequence[Expr], builder: Normalizer) -> SeqExpr:
    """A fresh body for `func(*args)`. `builder` casts the arguments that are not known to fit."""
    func = copy_with_new_vars(func)
    mutator = Mutator()
    mutator.sizes = _sizes_from(func.params, args)
    for param, arg in zip(func.params, args, strict=True):
        info = mutator.visit_struct_info(param.struct_info)
        if not is_base_of(info, arg.struct_info):
            check = MatchCast(Var(param.name_hint, info), arg, info)
            builder.emit_normalized(check)
            arg = check.var
        mutator.remap[param] = arg
    return mutator.visit_body(func.body)


def rename_globals(func: BaseFunc, renamed: Mapping[Expr, GlobalVar]) -> BaseFunc:
    """Replace the global variables that a function of either IR refers to."""
    if not isinstance(func, Function):
        return cast(BaseFunc, rewrite(func, renamed.get))
    mutator = Mutator()
    mutator.remap.update(renamed)
    return mutator.visit_function(func)


def replace_global_vars(
    mod: IRModule, replacements: Mapping[str | GlobalVar, str | GlobalVar]
) -> IRModule:
    """Rename functions, in the calls of them and in their `global_symbol` too."""
    if not replacements:
        return mod
    renamed: dict[Expr, GlobalVar] = {}
    for key, name in replacements.items():
        old = mod.get_global_var(key) if isinstance(key, str) else key
        new = renamed[old] = GlobalVar(name) if isinstance(name, str) else name
        if new.struct_info_ is None and old.struct_info_ is not None:
            new.set_struct_info(old.struct_info_)
    functions: dict[GlobalVar, BaseFunc] = {}
    for var, func in mod.functions.items():
        func = rename_globals(func, renamed)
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
    private = (var.name_hint for var, symbol in symbols.items() if symbol is None)
    names = NameSupply([*public, *private], separator="")
    changes: dict[str | GlobalVar, str] = {
        var: symbol or names.fresh_name(var.name_hint)
        for var, symbol in symbols.items()
        if symbol != var.name_hint and (symbol is not None or var.name_hint in taken)
    }
    return replace_global_vars(mod, changes) if changes else mod
