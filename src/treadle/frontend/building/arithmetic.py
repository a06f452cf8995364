"""Elementwise operations. Those on tracked integers are done at import."""

from __future__ import annotations

import functools
from collections.abc import Callable

from treadle import relax, te, tir
from treadle.dtype import BOOL, DataType
from treadle.errors import BadTypeError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.relax import op
from treadle.tir import PrimExpr, Select, math

Build = Callable[..., relax.Expr]
OnSizes = Callable[..., PrimExpr] | None


def folding(build: Build, on_sizes: OnSizes = None) -> Callable[..., Value]:
    """An operation of two operands, or of any number that it combines from the left."""

    def combine(b: Builder, *operands: Value) -> Value:
        return functools.reduce(functools.partial(b.elementwise, build, on_sizes), operands)

    return combine


add = folding(op.add, tir.op.add)
subtract = folding(op.subtract, tir.op.subtract)
multiply = folding(op.multiply, tir.op.multiply)
maximum = folding(op.maximum, tir.op.maximum)
minimum = folding(op.minimum, tir.op.minimum)


def is_divisor(b: Builder, y: Value) -> bool:
    """Whether sizes can be divided by `y` at import."""
    return y.elements is not None and all(b.facts.prove(n != 0) for n in y.elements.flat)


def divide(b: Builder, x: Value, y: Value) -> Value:
    return b.elementwise(op.divide, tir.op.truncdiv if is_divisor(b, y) else None, x, y)


def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.elementwise(op.where, Select, condition, x, y)


def floor_mod(x: PrimExpr, y: PrimExpr) -> PrimExpr:
    """Even a remainder of zero has the divisor's sign."""
    rest = math.fmod(x, y)
    return math.copysign(Select(tir.op.all(rest != 0, (rest < 0) != (y < 0)), rest + y, rest), y)


def expm1(x: PrimExpr) -> PrimExpr:
    """Near zero, `exp(x) - 1` would cancel to noise."""
    half = math.tanh(x * 0.5)
    return Select(math.abs(x) < 0.5, half * 2 / (1 - half), math.exp(x) - 1)


def bit_cast(b: Builder, x: Value, dtype: DataType) -> Value:
    if dtype.numpy.itemsize != x.dtype.numpy.itemsize:
        raise BadTypeError(f"{x.dtype} and {dtype} differ in width")
    if BOOL in (x.dtype, dtype):
        return b.cast(x, dtype)
    return b.kernel(_reinterpreted, x, dtype)


def _reinterpreted(x: te.Tensor, dtype: DataType) -> te.Tensor:
    return te.tabulate(x.shape, lambda i: tir.builtin.reinterpret(dtype, x(*i)), "reinterpreted")


def softplus(x: PrimExpr) -> PrimExpr:
    return tir.op.maximum(x, 0) + math.log1p(math.exp(-math.abs(x)))
