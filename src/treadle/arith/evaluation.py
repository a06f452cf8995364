"""The value of an integer or boolean expression, at one point or at a whole grid of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.expr import Op
from treadle.ir.traversal import postorder

_MEANINGS: dict[Any, Callable[..., Any]] = {
    tir.Add: np.add,
    tir.Sub: np.subtract,
    tir.Mul: np.multiply,
    tir.Div: lambda a, b: (a - np.fmod(a, b)) // b,
    tir.Mod: np.fmod,
    tir.FloorDiv: np.floor_divide,
    tir.FloorMod: np.mod,
    tir.Min: np.minimum,
    tir.Max: np.maximum,
    tir.And: np.logical_and,
    tir.Or: np.logical_or,
    tir.Not: np.logical_not,
    tir.Select: np.where,
    **{kind: kind.holds for kind in (tir.EQ, tir.NE, tir.LT, tir.LE, tir.GT, tir.GE)},
    "tir.if_then_else": np.where,
    "tir.bitwise_and": np.bitwise_and,
    "tir.bitwise_or": np.bitwise_or,
    "tir.bitwise_xor": np.bitwise_xor,
    "tir.shift_left": np.left_shift,
    "tir.shift_right": np.right_shift,
}


def evaluate(expr: tir.PrimExpr, values: Mapping[tir.Var, Any]) -> Any:
    """Compute with NumPy, in 64 bits. Each variable's value is an integer or an array of them."""
    results: dict[int, Any] = {}
    for part in postorder(expr):
        operands = [results[id(child)] for child in part.children() if id(child) in results]
        kind = (
            part.op.name if isinstance(part, tir.Call) and isinstance(part.op, Op) else type(part)
        )
        if isinstance(part, tir.IntImm):
            results[id(part)] = np.int64(part.value)
        elif isinstance(part, tir.Var) and part in values:
            results[id(part)] = values[part]
        elif isinstance(part, tir.Cast) and not part.dtype.is_float:
            results[id(part)] = np.asarray(operands[0]).astype(part.dtype.numpy).astype(np.int64)
        elif kind in _MEANINGS:
            results[id(part)] = _MEANINGS[kind](*operands)
        elif not isinstance(part, Op):
            raise BadValueError(f"cannot compute the value of {part}")
    return results[id(expr)]
