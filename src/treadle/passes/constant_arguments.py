"""Moves a weight into the loop that is only ever given it, where passes then see a constant."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.passes.aliases import mutable_values
from treadle.passes.call_sites import Change, Site, signature_pass
from treadle.passes.fold_constant import FoldConstant
from treadle.relax.expr import Call, Constant, Expr, Function, Var
from treadle.relax.substitution import bind_params


def with_constant_arguments_bound(mod: IRModule) -> IRModule:
    """Each round goes one call deeper, and folds what a body makes of its weights."""
    bind = signature_pass("BindConstantArguments", _bound)
    while _parameters(bound := bind(mod)) < _parameters(mod):
        mod = FoldConstant()(bound)
    return mod


def _parameters(mod: IRModule) -> int:
    return sum(len(func.params) for func in mod.functions.values() if isinstance(func, Function))


def _bound(func: Function, sites: list[Site]) -> Change | None:
    values: dict[str | Var, Constant] = {}
    mutable = mutable_values(func)
    for position, param in enumerate(func.params):
        match list({site.call.args[position] for site in sites} - {param}):  # a loop passes it on
            case [Constant() as weight] if len(weight.data.shape) > 1 and param not in mutable:
                values[param] = weight

    def call(var: GlobalVar, args: Sequence[Expr]) -> Expr:
        pairs = zip(args, func.params, strict=True)
        return Call(var, [arg for arg, param in pairs if param not in values])

    return Change(bind_params(func, values), call) if values else None
