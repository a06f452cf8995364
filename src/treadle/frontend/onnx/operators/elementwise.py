"""Operators that compute each element from the elements at the same place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import relax, tir
from treadle.dtype import DataType
from treadle.errors import BadTypeError, UnsupportedError
from treadle.frontend.onnx.builder import Builder, Value
from treadle.frontend.onnx.reading import read_dtype
from treadle.frontend.onnx.registry import converts
from treadle.relax import op

_Build = Callable[..., relax.Expr]
_OnSizes = Callable[..., tir.PrimExpr] | None


def _same_dtype(*operands: Value) -> None:
    dtypes = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(dtypes) > 1:
        raise BadTypeError(f"the operands must have one dtype, but have {' and '.join(dtypes)}")


def _unary(op_type: str, build: _Build, on_sizes: _OnSizes = None) -> None:
    converts(op_type)(lambda b, x: b.elementwise(build, on_sizes, x))


def _folding(op_type: str, build: _Build, on_sizes: _OnSizes) -> Callable[..., Value]:
    """Register an operator of two operands, or of any number that it combines from the left."""

    @converts(op_type)
    def convert(b: Builder, *operands: Value) -> Value:
        _same_dtype(*operands)
        return functools.reduce(functools.partial(b.elementwise, build, on_sizes), operands)

    return convert


_unary("Abs", op.abs, lambda x: tir.op.maximum(x, -x))
_unary("Neg", op.negative, lambda x: -x)
_unary("Not", op.logical_not, tir.op.logical_not)
_unary("Ceil", op.ceil)
_unary("Cos", op.cos)
_unary("Erf", op.erf)
_unary("Exp", op.exp)
_unary("Floor", op.floor)
_unary("IsNaN", op.isnan)
_unary("Log", op.log)
_unary("Relu", op.nn.relu)
_unary("Sigmoid", op.sigmoid)
_unary("Sin", op.sin)
_unary("Sqrt", op.sqrt)
_unary("Tanh", op.tanh)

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


@converts("Div")
def divide(b: Builder, x: Value, y: Value) -> Value:
    _same_dtype(x, y)
    is_safe = y.elements is not None and all(b.facts.prove(n != 0) for n in y.elements.flat)
    return b.elementwise(op.divide, tir.op.truncdiv if is_safe else None, x, y)


@converts("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return divide(b, b.scalar(1, x.dtype), x)


@converts("Pow")
def power(b: Builder, base: Value, exponent: Value) -> Value:
    if not base.dtype.is_float:
        raise UnsupportedError(f"a base of type {base.dtype} is not supported")
    # Rounding the exponent could make an odd one even.
    given = exponent.array
    fits = exponent.dtype == base.dtype or (given is not None and _holds(base.dtype, given))
    dtype = base.dtype if fits else DataType("float64")
    raised = b.elementwise(op.power, None, b.cast(base, dtype), b.cast(exponent, dtype))
    return b.cast(raised, base.dtype)


def _holds(dtype: DataType, numbers: NDArray[Any]) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(dtype.numpy), numbers)


@converts("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    _same_dtype(x, y)
    return b.elementwise(op.where, tir.Select, condition, x, y)


@converts("Clip")
def clip(
    b: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    for bound, apply in (min, maximum), (max, minimum):
        if bound is not None:
            x = apply(b, x, bound if isinstance(bound, Value) else b.scalar(bound, x.dtype))
    return x


@converts("LeakyRelu")
def leaky_relu(b: Builder, x: Value, alpha: float = 0.01) -> Value:
    return b.call(op.nn.leakyrelu, x, alpha)


@converts("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    line = add(b, multiply(b, x, b.scalar(alpha, x.dtype)), b.scalar(beta, x.dtype))
    return clip(b, line, 0, 1)


@converts("HardSwish")
def hard_swish(b: Builder, x: Value) -> Value:
    return multiply(b, x, hard_sigmoid(b, x, alpha=1 / 6))


@converts("Gelu")
def gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    forms = {"none": op.nn.gelu, "tanh": op.nn.gelu_tanh}
    if approximate not in forms:
        raise UnsupportedError(f"`approximate` is one of {list(forms)}, not {approximate!r}")
    return b.call(forms[approximate], x)


@converts("Cast", since=6)
def cast(b: Builder, x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused."""
    return b.cast(x, read_dtype(to))


@converts("CastLike")
def cast_like(
    b: Builder, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return b.cast(x, like.dtype)


@converts("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


@converts("Dropout", since=7)
def dropout(
    b: Builder, x: Value, ratio: Any = None, training_mode: Value | None = None, seed: int = 0
) -> Value:
    """Outside training nothing is dropped, whatever the ratio and the seed."""
    if training_mode is not None and (training_mode.array is None or training_mode.array.any()):
        raise UnsupportedError("training mode is not supported")
    return x
