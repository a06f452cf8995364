"""Arithmetic, logic and conversions: each element comes from the elements at the same place."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from treadle import tir
from treadle.dtype import BOOL, FLOAT64, INT64, DataType
from treadle.frontend.building.arithmetic import (
    Build,
    OnSizes,
    add,
    bit_cast,
    divide,
    floor_mod,
    floor_remainder,
    folding,
    maximum,
    minimum,
    multiply,
    remainder,
    subtract,
    where,
)
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.frontend.onnx.precision import in_float32
from treadle.frontend.onnx.reading import read_dtype
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.tir import PrimExpr, Select, math


def _unary(op_type: str, build: Build, on_sizes: OnSizes = None) -> None:
    converts(op_type)(lambda b, x: b.elementwise(build, on_sizes, x))


_unary("Abs", op.abs, lambda x: tir.op.maximum(x, -x))
_unary("Neg", op.negative, lambda x: -x)
_unary("Not", op.logical_not, tir.op.logical_not)
_unary("Relu", op.nn.relu, lambda x: tir.op.maximum(x, 0))
_unary("Sign", op.sign, lambda x: tir.op.maximum(tir.op.minimum(x, 1), -1))
_unary("BitwiseNot", op.bitwise_not)
_unary("IsNaN", op.isnan)
for _name in (
    *("Ceil", "Floor", "Round", "Erf", "Exp", "Log", "Sqrt", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    "Atanh",
):
    _unary(_name, getattr(op, _name.lower()))

# Before opset 7 these broadcast only on request, by an attribute that is refused.
converts("Add")(add)
converts("Sub")(subtract)
converts("Mul")(multiply)
converts("Max")(maximum)
converts("Min")(minimum)
converts("Sum")(in_float32(add))
converts("Equal")(folding(op.equal, tir.op.equal))
converts("Less")(folding(op.less, tir.op.less))
converts("LessOrEqual")(folding(op.less_equal, tir.op.less_equal))
converts("Greater")(folding(op.greater, tir.op.greater))
converts("GreaterOrEqual")(folding(op.greater_equal, tir.op.greater_equal))
converts("And")(folding(op.logical_and, tir.op.logical_and))
converts("Or")(folding(op.logical_or, tir.op.logical_or))
converts("Xor")(folding(op.logical_xor, tir.op.not_equal))
converts("BitwiseAnd")(folding(op.bitwise_and))
converts("BitwiseOr")(folding(op.bitwise_or))
converts("BitwiseXor")(folding(op.bitwise_xor))


converts("Div")(divide)


@converts("Mod")
def modulo(b: Builder, x: Value, y: Value, fmod: Literal[0, 1] = 0) -> Value:
    if x.dtype.is_float and not fmod:
        return b.map("floor_mod", floor_mod, x, y)
    return (remainder if fmod else floor_remainder)(b, x, y)


@converts("Mean")
@in_float32
def mean(b: Builder, *operands: Value) -> Value:
    return divide(b, add(b, *operands), b.scalar(len(operands), operands[0].dtype))


@converts("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return divide(b, b.scalar(1, x.dtype), x)


@converts("Pow")
def power(b: Builder, base: Value, exponent: Value) -> Value:
    # Rounding the exponent could make an odd one even.
    given = exponent.array
    if exponent.dtype == base.dtype or (given is not None and _holds(base.dtype, given)):
        dtype = base.dtype
    else:
        dtype = INT64 if base.dtype.is_int and exponent.dtype.is_int else FLOAT64
    raised = b.elementwise(op.power, None, b.cast(base, dtype), b.cast(exponent, dtype))
    return b.cast(raised, base.dtype)


def _holds(dtype: DataType, numbers: NDArray[Any]) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array_equal(numbers.astype(dtype.numpy), numbers)


converts("Expm1")(lambda b, x: b.map("expm1", math.expm1, x))
converts("Log1p")(lambda b, x: b.map("log1p", math.log1p, x))


@converts("IsInf")
def is_infinite(b: Builder, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    def test(x: PrimExpr) -> PrimExpr:
        wanted = Select(x < 0, tir.const(bool(detect_negative)), tir.const(bool(detect_positive)))
        return tir.op.all(math.isinf(x), wanted)

    return b.map("is_infinite", test, x, dtype=BOOL)


@converts("BitShift")
def bit_shift(b: Builder, x: Value, y: Value, direction: Literal["LEFT", "RIGHT"]) -> Value:
    zero, last = tir.const(0, x.dtype), tir.const(x.dtype.bits - 1, x.dtype)

    def shifted(bits: PrimExpr, count: PrimExpr) -> PrimExpr:
        """A count outside the type's width leaves only what the sign would fill in."""
        fits = tir.op.all(count >= zero, count <= last)
        step = Select(fits, count, last)
        if direction == "LEFT":
            return Select(fits, bits << step, zero)
        return bits >> step if x.dtype.is_signed else Select(fits, bits >> step, zero)

    return b.map("bit_shift", shifted, x, y)


converts("Where")(where)


@converts("Clip")
def clip(
    b: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    for bound, apply in (min, maximum), (max, minimum):
        if isinstance(bound, Value):
            x = apply(b, x, b.single(bound, "a bound"))
        elif bound is not None:
            with np.errstate(over="ignore"):  # float32's limits stand for no bound
                x = apply(b, x, b.scalar(bound, x.dtype))
    return x


def _converted(b: Builder, x: Value, dtype: DataType) -> Value:
    """ONNX leaves a float out of range undefined. Under 8 bits, its reference gives 0."""
    if not (x.dtype.is_float and dtype.is_int and dtype.bits < 8):
        return b.cast(x, dtype)

    def whole(real: PrimExpr) -> PrimExpr:
        fits = tir.op.all(dtype.limits[0] - 1 < real, real < dtype.limits[1] + 1)
        return tir.Select(fits, real, tir.const(0, real.dtype))

    return b.map("cast", whole, x, dtype=dtype)


@converts("Cast", since=6)
def cast(b: Builder, x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused."""
    return _converted(b, x, read_dtype(to))


@converts("CastLike")
def cast_like(
    b: Builder, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _converted(b, x, like.dtype)


@converts("BitCast")
def reinterpret(b: Builder, x: Value, to: int) -> Value:
    return bit_cast(b, x, read_dtype(to))
