"""Purity: whether evaluating an expression can do more than give its value."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.expr import Op
from treadle.ir.traversal import walk
from treadle.relax.expr import Call, Expr, Function
from treadle.relax.struct_info import FuncStructInfo, StructInfo


def is_impure_call(call: Call) -> bool:
    """A callee that does not say that it is pure is not."""
    if isinstance(call.op, Op):
        return not call.op.get_attr("FPurity")
    callee = call.op.struct_info_
    return not (isinstance(callee, FuncStructInfo) and callee.purity)


def inplace_indices(value: Expr) -> Sequence[int]:
    """For each result of an in-place call, the input that it overwrites or -1. Otherwise empty."""
    attrs = value.attrs if isinstance(value, Call) else None
    return getattr(attrs, "inplace_indices", ())


def contains_impure_call(expr: Expr, own_name: Expr | None = None) -> bool:
    """Whether evaluating `expr`, or the body of a function, makes an impure call.

    Defining a local function calls nothing. Calls of `own_name` do not count.
    """
    root = expr.body if isinstance(expr, Function) else expr
    return any(
        isinstance(part, Call) and part.op is not own_name and is_impure_call(part)
        for part in walk(root, enter=lambda part: not isinstance(part, Function | StructInfo))
    )
