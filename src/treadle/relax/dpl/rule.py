"""Rewrite rules, and how one is read from a module with a `pattern` and a `replacement`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.errors import BadKeyError, BadTypeError, BadValueError, UnsupportedError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.relax import expr as ex
from treadle.relax.dpl import pattern as p
from treadle.relax.dpl.pattern import DFPattern
from treadle.relax.expr import Expr, Function
from treadle.relax.struct_info import FuncStructInfo, ObjectStructInfo

Replace = Callable[[Expr, dict[DFPattern, Expr]], Expr]
"""Gets an expression and what each pattern stands for in it. Returning it declines the match."""


@dataclass(frozen=True)
class Rule:
    """`replace` may give a call of a function itself, which is then inlined."""

    pattern: DFPattern
    replace: Replace
    subroutines: Mapping[GlobalVar, BaseFunc] = field(default_factory=dict)
    """The functions that a replacement may refer to."""


def rule_from_module(mod: IRModule) -> Rule:
    pattern, replacement = _function(mod, "pattern"), _function(mod, "replacement")
    if _parameters(pattern) != _parameters(replacement):
        raise BadValueError(
            f"the pattern and the replacement must have the same signature, but one is "
            f"{pattern.struct_info} and the other {replacement.struct_info}"
        )
    subroutines = {v: f for v, f in mod.functions.items() if f not in (pattern, replacement)}
    for var, func in subroutines.items():
        if "global_symbol" in func.attrs:
            raise BadValueError(
                f"a rewriter adds only private functions, but {var.name_hint} is publicly exposed"
            )
    root, params = _as_pattern(pattern)

    def replace(expr: Expr, found: dict[DFPattern, Expr]) -> Expr:
        if missing := [var.name_hint for var, param in params.items() if param not in found]:
            raise BadValueError(f"the result of the pattern does not depend on {missing}")
        return replacement(*(found[param] for param in params.values()))

    return Rule(root, replace, subroutines)


def _function(mod: IRModule, name: str) -> Function:
    if name not in mod:
        raise BadKeyError(f"a rewriter needs a function named {name!r}")
    if not isinstance(func := mod[name], Function):
        raise BadTypeError(f"{name!r} must be a Relax function, not {type(func).__name__}")
    return func


def _parameters(func: Function) -> FuncStructInfo:
    return FuncStructInfo([param.struct_info for param in func.params], ObjectStructInfo())


def _as_pattern(func: Function) -> tuple[DFPattern, dict[ex.Var, DFPattern]]:
    """The pattern of what `func` computes, and that of each parameter."""
    params: dict[ex.Var, DFPattern] = {
        param: p.WildcardPattern().has_struct_info(param.struct_info) for param in func.params
    }
    known = dict(params)

    def each(exprs: Sequence[Expr]) -> list[DFPattern]:
        return list(map(convert, exprs))

    def convert(expr: Expr) -> DFPattern:
        match expr:
            case ex.Var():
                return known[expr]
            case ex.Call():
                call = p.CallPattern(convert(expr.op), each(expr.args))
                exact = call if expr.attrs is None else call.has_attr(dict(expr.attrs.items()))
                return exact.has_struct_info(expr.struct_info) if expr.sinfo_args else exact
            case ex.Tuple():
                return p.TuplePattern(each(expr.fields))
            case ex.TupleGetItem():
                return p.TupleGetItemPattern(convert(expr.tuple_value), expr.index)
            case ex.ShapeExpr() | ex.PrimValue():
                return p.WildcardPattern().has_struct_info(expr.struct_info)
            case ex.If() | ex.SeqExpr() | Function():
                raise UnsupportedError(f"a pattern cannot hold a {type(expr).__name__}")
        return p.ExprPattern(expr)

    for binding in func.body.bindings:
        value = convert(binding.value)
        is_cast = isinstance(binding, ex.MatchCast)
        known[binding.var] = value.has_struct_info(binding.var.struct_info) if is_cast else value
    return convert(func.body.body), params
