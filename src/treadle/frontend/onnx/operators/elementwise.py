"""Arithmetic, logic and conversions: each element comes from the elements at the same place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from treadle import relax, te, tir
from treadle.dtype import BOOL, INT64, DataType
from treadle.errors import BadTypeError
from treadle.frontend.onnx.builder import Builder
from treadle.frontend.onnx.integers import integer
from treadle.frontend.onnx.reading import read_dtype
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.values import Value
from treadle.relax import op
from treadle.tir import PrimExpr, Select, math

FLOAT64 = DataType("float64")

_Build = Callable[..., relax.Expr]
_OnSizes = Callable[..., PrimExpr] | None


def _unary(op_type: str, build: _Build, on_sizes: _OnSizes = None) -> None:
    converts(op_type)(lambda b, x: b.elementwise(build, on_sizes, x))


def _folding(op_type: str, build: _Build, on_sizes: _OnSizes = None) -> Callable[..., Value]:
    """Register an operator of two operands, or of any number that it combines from the left."""

    @converts(op_type)
    def convert(b: Builder, *operands: Value) -> Value:
        return functools.reduce(functools.partial(b.elementwise, build, on_sizes), operands)

    return convert


_unary("Abs", op.abs, lambda x: tir.op.maximum(x, -x))
_unary("Neg", op.negative, lambda x: -x)
_unary("Not", op.logical_not, tir.op.logical_not)
_unary("Relu", op.nn.relu, lambda x: tir.op.maximum(x, 0))
_unary("BitwiseNot", op.bitwise_not)
_unary("IsNaN", op.isnan)
for _name in (
    *("Ceil", "Floor", "Round", "Sign", "Erf", "Exp", "Log", "Sqrt", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    "Atanh",
):
    _unary(_name, getattr(op, _name.lower()))

# Before opset 7 these broadcast only on request, by an attribute that is refused.
add = _folding("Add", op.add, tir.op.add)
subtract = _folding("Sub", op.subtract, tir.op.subtract)
multiply = _folding("Mul", op.multiply, tir.op.multiply)
maximum = _folding("Max", op.maximum, tir.op.maximum)
minimum = _folding("Min", op.minimum, tir.op.minimum)
_folding("Sum", op.add, tir.op.add)
_folding("Equal", op.equal, tir.op.equal)
_folding("Less", op.less, tir.op.less)
_folding("LessOrEqual", op.less_equal, tir.op.less_equal)
_folding("Greater", op.greater, tir.op.greater)
_folding("GreaterOrEqual", op.greater_equal, tir.op.greater_equal)
_folding("And", op.logical_and, tir.op.logical_and)
_folding("Or", op.logical_or, tir.op.logical_or)
_folding("Xor", op.logical_xor, tir.op.not_equal)
_folding("BitwiseAnd", op.bitwise_and)
_folding("BitwiseOr", op.bitwise_or)
_folding("BitwiseXor", op.bitwise_xor)


def _is_divisor(b: Builder, y: Value) -> bool:
    """Whether sizes can be divided by `y` at import."""
    return y.elements is not None and all(b.facts.prove(n != 0) for n in y.elements.flat)


@converts("Div")
def divide(b: Builder, x: Value, y: Value) -> Value:
    return b.elementwise(op.divide, tir.op.truncdiv if _is_divisor(b, y) else None, x, y)


@converts("Mod")
def modulo(b: Builder, x: Value, y: Value, fmod: Literal[0, 1] = 0) -> Value:
    if x.dtype.is_float and not fmod:
        return b.map("floor_mod", _floor_mod, x, y)
    build, on_sizes = (op.mod, tir.op.truncmod) if fmod else (op.floor_mod, tir.op.floormod)
    return b.elementwise(build, on_sizes if _is_divisor(b, y) else None, x, y)


def _floor_mod(x: PrimExpr, y: PrimExpr) -> PrimExpr:
    """Even a remainder of zero has the divisor's sign."""
    rest = math.fmod(x, y)
    return math.copysign(Select(tir.op.all(rest != 0, (rest < 0) != (y < 0)), rest + y, rest), y)


@converts("Mean")
def mean(b: Builder, *operands: Value) -> Value:
    total = add(b, *map(b.precise, operands))
    return b.cast(divide(b, total, b.scalar(len(operands), total.dtype)), operands[0].dtype)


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


def expm1(x: PrimExpr) -> PrimExpr:
    """Near zero, `exp(x) - 1` would cancel to noise."""
    half = math.tanh(x * 0.5)
    return Select(math.abs(x) < 0.5, half * 2 / (1 - half), math.exp(x) - 1)


converts("Expm1")(lambda b, x: b.map("expm1", expm1, x))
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


@converts("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.elementwise(op.where, Select, condition, x, y)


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


@converts("Cast", since=6)
def cast(b: Builder, x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused."""
    return b.cast(x, read_dtype(to))


@converts("CastLike")
def cast_like(
    b: Builder, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return b.cast(x, like.dtype)


@converts("BitCast")
def bit_cast(b: Builder, x: Value, to: int) -> Value:
    dtype = read_dtype(to)
    if dtype.numpy.itemsize != x.dtype.numpy.itemsize:
        raise BadTypeError(f"{x.dtype} and {dtype} differ in width")
    if BOOL in (x.dtype, dtype):
        return b.cast(x, dtype)
    return b.kernel(_reinterpreted, x, dtype)


def _reinterpreted(x: te.Tensor, dtype: DataType) -> te.Tensor:
    return te.tabulate(x.shape, lambda i: tir.builtin.reinterpret(dtype, x(*i)), "reinterpreted")


@converts("Dropout", since=7)
def old_dropout(b: Builder, x: Value, ratio: float = 0.5) -> list[Value]:
    return [x, b.stretch(b.scalar(1, x.dtype), x.shape)] if b.wants(1) else [x]


@converts("Dropout", since=10)
def dropout(
    b: Builder,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    seed: int = 0,
) -> list[Value]:
    """Outside training nothing is dropped, whatever the ratio and the seed."""
    if training_mode is not None:
        drops = b.single(training_mode, "`training_mode`")
        if isinstance(ratio, Value) and (drops.array is None or drops.array):
            drops = b.elementwise(op.logical_and, None, drops, b.cast(ratio, BOOL))
        b.require(integer(b, b.cast(drops, INT64), "the mode") == 0, "training is not supported")
    return [x, b.stretch(b.scalar(True, BOOL), x.shape)] if b.wants(1) else [x]
