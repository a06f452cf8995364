"""`exp`, `erf`, `tanh` and `sigmoid` in float32, as arithmetic that runs on whole vectors.

Scalars use the same formulas, so a result does not depend on where in a loop it was computed.
The coefficients are minimax fits of the relative error. Each function is within 4e-7 of the true
value, keeps NaN, and reaches its limits exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle import tir
from treadle.dtype import INT32
from treadle.ir.expr import Op
from treadle.tir import PrimExpr, builtin, op

DECAY = builtin.lanewise("decay")
"""`exp(x)` for a float32 `x <= 0`, with an absolute error under 3e-7: a weight of a softmax."""

_EXP = (1.0, 1.0, 0.499999934, 0.166665206, 0.0416683879, 0.00836871561, 0.00138146016)
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151305, 0.00132647273)
_ERF = (
    (1.12837911, 0.19040738, 0.0527488478, 0.00376565731, 0.000284883834, 2.05008246e-06),
    (1.0, 0.502076864, 0.114109494, 0.0149692968, 0.00116254564, 3.80917227e-05),
)
_TANH = (
    (1.0, 0.133797169, 0.00349403382, 2.05834713e-05, 1.33190587e-08),
    (1.0, 0.467130333, 0.0258710701, 0.000328309165, 7.76201375e-07),
)
_LN2_HIGH = 355 / 512
"""So few bits that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, which then sits in the sum's low bits."""


def _polynomial(coefficients: Sequence[float], x: PrimExpr) -> PrimExpr:
    total = tir.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _clamped(x: PrimExpr, low: float, high: float) -> PrimExpr:
    return op.minimum(op.maximum(x, low), high)


def _exp(x: PrimExpr) -> PrimExpr:
    """`2**n * exp(r)`, with `x = n * ln 2 + r`. Two factors of `2**(n/2)` reach the subnormals."""
    x = _clamped(x, -176.0, 89.0)  # at the low end both factors are zero, which is never slow
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    r = x + n * -_LN2_HIGH + n * (_LN2_HIGH - math.log(2))
    exponents = builtin.reinterpret(INT32.with_lanes(x.dtype.lanes), shifted) - (0x4B400000 - 254)
    result, half = _polynomial(_EXP, r), exponents >> 1
    for biased in (half, exponents - half):
        result *= builtin.reinterpret(x.dtype, biased << 23)
    return result


def _decay(x: PrimExpr) -> PrimExpr:
    """`2**n * 2**r` with `x / ln 2 = n + r`, in two thirds of the operations that `_exp` takes."""
    x = op.maximum(x, -127 * math.log(2))  # there the factor is zero
    shifted = x * (1 / math.log(2)) + (_ROUNDER + 127)
    r = x * (1 / math.log(2)) + ((_ROUNDER + 127) - shifted)
    biased = builtin.reinterpret(INT32.with_lanes(x.dtype.lanes), shifted)
    return _polynomial(_EXP2, r) * builtin.reinterpret(x.dtype, biased << 23)


def _odd_rational(
    x: PrimExpr, fit: tuple[Sequence[float], Sequence[float]], limit: float
) -> PrimExpr:
    """`x * P(x²) / Q(x²)`, for a function that rounds to ±1 beyond `limit`.

    From there on the ratio stays as it is, so the product grows with `x` and is cut off.
    """
    square = op.minimum(x * x, limit * limit)
    return _clamped(x * _polynomial(fit[0], square) / _polynomial(fit[1], square), -1.0, 1.0)


def sigmoid(x: PrimExpr, exp: Callable[[PrimExpr], PrimExpr] = _exp) -> PrimExpr:
    """The exponential is of a negative number on both sides, so it never overflows."""
    small = exp(-tir.math.abs(x))
    return tir.Select(x < 0.0, small, tir.const(1, x.dtype)) / (small + 1.0)


FLOAT32_FORMULAS: dict[object, Callable[[PrimExpr], PrimExpr]] = {
    Op.get("tir.exp"): _exp,
    DECAY: _decay,
    Op.get("tir.erf"): lambda x: _odd_rational(x, _ERF, 3.92),
    Op.get("tir.tanh"): lambda x: _odd_rational(x, _TANH, 9.02),
    Op.get("tir.sigmoid"): sigmoid,
}
