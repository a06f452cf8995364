"""Which indices are plainly not negative. To divide those takes a quarter of the instructions.

Index arithmetic does not overflow: lowering has put whatever may into `T.wrapping`, or it has a
load in it. Neither is taken for an index here.
"""

from __future__ import annotations

from collections.abc import Collection

from treadle import tir
from treadle.arith.facts import is_index, on_indices
from treadle.tir import PrimExpr, Var, builtin

_DEEPEST = 24


def is_natural(expr: PrimExpr, naturals: Collection[Var], room: int = _DEEPEST) -> bool:
    """`naturals` are the variables that are known to be, apart from sizes."""

    def holds(part: PrimExpr) -> bool:
        return is_natural(part, naturals, room - 1)

    if not (room and is_index(expr)):
        return False
    match expr:
        case Var():
            return isinstance(expr, tir.SizeVar) or expr in naturals
        case tir.IntImm():
            return expr.value >= 0
        case tir.Add() | tir.Mul() | tir.FloorDiv() | tir.Min():
            return holds(expr.b) and holds(expr.a)
        case tir.FloorMod():  # by zero, it gives the dividend
            is_positive = isinstance(expr.b, tir.IntImm) and expr.b.value > 0
            return on_indices(expr.a) if is_positive else holds(expr.b) and holds(expr.a)
        case tir.Max():
            return on_indices(expr) and (holds(expr.b) or holds(expr.a))
        case tir.Call(op=builtin.IF_THEN_ELSE, args=[_, a, b]):
            return holds(a) and holds(b)
    return builtin.is_call(expr, builtin.NUM_THREADS)
