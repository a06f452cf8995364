"""Constant bounds of an integer expression: an interval and a congruence, found in one walk.

As everywhere in `arith`, int32 and int64 arithmetic does not overflow, and no divisor is zero.
Narrower and unsigned types wrap around.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from treadle import tir
from treadle.dtype import INT64, DataType
from treadle.ir.expr import Op
from treadle.tir import PrimExpr

INF = math.inf


class Bounds(NamedTuple):
    """The integers from `low` to `high` that are `base` plus a multiple of `stride`."""

    low: float = -INF
    high: float = INF
    stride: int = 1
    base: int = 0

    @staticmethod
    def exactly(value: int) -> Bounds:
        return Bounds(value, value, 0, value)

    @staticmethod
    def of_type(dtype: DataType) -> Bounds:
        limited = (dtype.is_int or dtype.is_bool) and dtype.scalar is not INT64
        return Bounds(*dtype.limits) if limited else Bounds()

    def tightened(self) -> Bounds:
        low, high, stride, base = self
        if stride == 0:
            return Bounds.exactly(base)
        low += (base - low) % stride if low > -INF else 0
        high -= (high - base) % stride if high < INF else 0
        return Bounds(low, high, stride, base % stride)

    def within(self, other: Bounds) -> bool:
        return other.low <= self.low and self.high <= other.high

    def __or__(self, other: Bounds) -> Bounds:
        stride = math.gcd(self.stride, other.stride, self.base - other.base)
        return Bounds(min(self.low, other.low), max(self.high, other.high), stride, self.base)

    def __and__(self, other: Bounds) -> Bounds:
        stride, base = (self if other.stride else other)[2:]
        if self.stride and other.stride:  # the Chinese remainder theorem
            common = math.gcd(self.stride, other.stride)
            inverse = pow(self.stride // common, -1, other.stride // common)
            base += (other.base - self.base) // common * inverse * self.stride
            stride = math.lcm(self.stride, other.stride)
        return Bounds(max(self.low, other.low), min(self.high, other.high), stride, base)


def _add(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(a.low + b.low, a.high + b.high, math.gcd(a.stride, b.stride), a.base + b.base)


def _negate(a: Bounds) -> Bounds:
    return Bounds(-a.high, -a.low, a.stride, -a.base)


def subtract(a: Bounds, b: Bounds) -> Bounds:
    return _add(a, _negate(b))


def _hull(values: Iterable[float]) -> tuple[float, float]:
    ordered = sorted(values) or [-INF, INF]
    return ordered[0], ordered[-1]


def _multiply(a: Bounds, b: Bounds) -> Bounds:
    stride = math.gcd(a.stride * b.stride, a.stride * b.base, a.base * b.stride)
    corners = (x * y if x and y else 0 for x in a[:2] for y in b[:2])
    return Bounds(*_hull(corners), stride, a.base * b.base)


def _quotient(a: Bounds, b: Bounds, truncates: bool = False) -> Bounds:
    def divide(x: float, y: float) -> float:
        if math.isinf(x):
            return x if y > 0 else -x
        if math.isinf(y):
            return -(x * y < 0 and not truncates)
        return tir.op.truncated_quotient(int(x), int(y)) if truncates else x // y

    divisors = [y for y in (b.low, -1, 1, b.high) if y and b.low <= y <= b.high]
    span = _hull(divide(x, y) for x in a[:2] for y in divisors)
    floors = not truncates or (a.low >= 0 and b.low > 0) or (b.base and a.base == 0)
    if b.stride == 0 and b.base and a.stride % b.base == 0 and floors:
        return Bounds(*span, abs(a.stride // b.base), a.base // b.base)
    return Bounds(*span)


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    """Of floor division. It has the divisor's sign."""
    low, high = min(b.low + 1, 0), max(b.high - 1, 0)
    if a.low >= 0:
        low, high = a.low if a.high < b.low else low, min(high, a.high) if b.low >= 0 else high
    return Bounds(low, high, math.gcd(a.stride, b.stride, b.base), a.base)


def _truncated_remainder(a: Bounds, b: Bounds) -> Bounds:
    """It has the dividend's sign."""
    most = max(-b.low, b.high, 1) - 1
    span = max(min(a.low, 0), -most), min(max(a.high, 0), most)
    keeps_class = a.low >= 0 or a.base == 0
    return Bounds(*span, *_remainder(a, b)[2:]) if keeps_class else Bounds(*span)


def _extreme(pick: Callable[[float, float], float]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda a, b: Bounds(pick(a.low, b.low), pick(a.high, b.high), *(a | b)[2:])


def _power_of_two(shift: Bounds) -> Bounds:
    low, high = (1 << int(min(max(end, 0), 63)) for end in shift[:2])
    return Bounds.exactly(low) if low == high else Bounds(low, high)


def _masked(a: Bounds, b: Bounds) -> Bounds:
    if b.stride == 0 and b.base >= 0 and b.base & (b.base + 1) == 0:
        return _remainder(a, Bounds.exactly(b.base + 1))
    tops = [side.high for side in (a, b) if side.low >= 0]
    return Bounds(0, min(tops)) if tops else Bounds()


def _ramp(base: Bounds, stride: Bounds, lanes: Bounds) -> Bounds:
    return _add(base, _multiply(stride, Bounds(0, lanes.high - 1)))


_TRANSFERS: dict[Any, Callable[..., Bounds]] = {
    tir.Add: _add,
    tir.Sub: subtract,
    tir.Mul: _multiply,
    tir.Div: lambda a, b: _quotient(a, b, truncates=True),
    tir.Mod: _truncated_remainder,
    tir.FloorDiv: _quotient,
    tir.FloorMod: _remainder,
    tir.Min: _extreme(min),
    tir.Max: _extreme(max),
    tir.Select: lambda condition, a, b: a | b,
    tir.Broadcast: lambda value, lanes: value,
    tir.Ramp: _ramp,
    "tir.if_then_else": lambda condition, a, b: a | b,
    "tir.likely": lambda a: a,
    "tir.shift_left": lambda a, b: _multiply(a, _power_of_two(b)),
    "tir.shift_right": lambda a, b: _quotient(a, _power_of_two(b)),
    "tir.bitwise_and": _masked,
    "tir.vscale": lambda: Bounds(1, INF),
    "tir.checked_index": lambda position, extent, wrap: Bounds(0, extent.high - 1),
}


def operands(expr: PrimExpr) -> list[PrimExpr]:
    return [child for child in expr.children() if isinstance(child, PrimExpr)]


def transfer(expr: PrimExpr, given: list[Bounds]) -> Bounds:
    """The bounds of a node, from those of its operands.

    A float has bounds only where it is known to hold an integer exactly.
    """
    dtype, anything = expr.dtype, Bounds.of_type(expr.dtype)
    if isinstance(expr, tir.IntImm):
        return Bounds.exactly(expr.value)
    if isinstance(expr, tir.SizeVar) and dtype.is_signed:
        return Bounds(0, INF)
    if isinstance(expr, tir.Cast):
        if dtype.is_float:
            exact = 2 << dtype.finfo.nmant
            exact = min(exact, int(tir.op.max_value(dtype.scalar).value))  # type: ignore[attr-defined]
            return given[0] if given[0].within(Bounds(-exact, exact)) else anything
        return given[0] if given[0].within(anything) else anything
    kind = expr.op.name if isinstance(expr, tir.Call) and isinstance(expr.op, Op) else type(expr)
    if kind not in _TRANSFERS or not dtype.is_int:
        return anything
    result = _TRANSFERS[kind](*given).tightened()
    never_wraps = dtype.scalar in ("int32", "int64")
    return result if never_wraps or result.within(anything) else anything
