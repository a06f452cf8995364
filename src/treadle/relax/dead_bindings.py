"""Removes the bindings whose variables nothing uses, in one sweep from the result backward."""

from __future__ import annotations

from typing import TypeVar, cast

from treadle.relax.effects import contains_impure_call, inplace_indices
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    DataflowBlock,
    Expr,
    Function,
    If,
    MatchCast,
    SeqExpr,
    Var,
)
from treadle.relax.normalizer import merged, same
from treadle.relax.usage import uses

E = TypeVar("E", bound=Expr)


def is_removable(binding: Binding, block: BindingBlock) -> bool:
    """Whether only its variable tells that a binding ran. A `match_cast` checks and defines."""
    if isinstance(binding, MatchCast) or inplace_indices(binding.value):
        return False
    is_pure = isinstance(block, DataflowBlock) or isinstance(binding.value, Function)
    return is_pure or not contains_impure_call(binding.value)


def remove_all_unused(expr: E) -> E:
    return cast(E, _sweep(expr, set()))


def _sweep(expr: Expr, live: set[Var]) -> Expr:
    """Sweep the sequences in `expr`, and add what the rest of it uses to `live`."""
    swept: Expr
    if isinstance(expr, Function):
        swept = expr.replace(body=_sweep(expr.body, live))
    elif isinstance(expr, If):
        swept = expr.map_children(lambda child: _sweep(child, live))
    elif isinstance(expr, SeqExpr):
        live.update(uses(expr.body))
        blocks = merged([_sweep_block(block, live) for block in reversed(expr.blocks)][::-1])
        swept = expr if same(blocks, expr.blocks) else expr.replace(blocks=blocks)
    else:
        live.update(uses(expr))
        return expr
    if swept.struct_info_ is None and expr.struct_info_ is not None:
        swept.set_struct_info(expr.struct_info_)
    return swept


def _sweep_block(block: BindingBlock, live: set[Var]) -> BindingBlock:
    kept = []
    for binding in reversed(block.bindings):
        if binding.var in live or not is_removable(binding, block):
            if isinstance(binding, MatchCast):
                live.update(uses(binding, nested=False))
            value = _sweep(binding.value, live)
            kept.append(binding if value is binding.value else binding.replace(value=value))
    kept.reverse()
    return block if same(kept, block.bindings) else block.replace(bindings=kept)
