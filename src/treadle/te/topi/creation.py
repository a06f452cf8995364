"""Tensors whose elements depend on their positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.dtype import INT64, DataType
from treadle.errors import BadValueError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, truth
from treadle.te.topi.shapes import Index
from treadle.te.topi.transform import choose
from treadle.tir import ExprLike, FloatImm, IntImm, PrimExpr, op

_FLOAT64 = DataType("float64")


def full(shape: Sequence[ExprLike], dtype: str, fill_value: Tensor | ExprLike) -> Tensor:
    value = fill_value() if isinstance(fill_value, Tensor) else tir.convert(fill_value)
    return tabulate(shapes.wide(shape), lambda _: value.astype(dtype), "T_full")


def full_like(x: Tensor, fill_value: Tensor | ExprLike) -> Tensor:
    return full(x.shape, x.dtype, fill_value)


def vector(values: Sequence[ExprLike]) -> Tensor:
    """Integers, as an int64 tensor."""
    options = list(enumerate(shapes.wide(values or [0])))
    return tabulate(shapes.wide([len(values)]), lambda i: choose(i[0], options), "T_vector")


def shape(array: Tensor, dtype: str = "int32") -> Tensor:
    return converted(vector(array.shape), dtype)


def tensor_size(array: Tensor, dtype: str = "int32") -> Tensor:
    return full([], dtype, shapes.size(array.shape))


def range_length(start: PrimExpr, stop: PrimExpr, step: PrimExpr) -> PrimExpr:
    """How many values `arange` gives.

    A variable of unknown sign is taken not to make this negative, so that `arange(n)` has `n`.
    """
    if isinstance(step, IntImm | FloatImm) and step.value == 0:
        raise BadValueError("the step of a range cannot be 0")
    match start, stop, step:
        case _ if all(bound.dtype.is_int for bound in (start, stop, step)):
            start, stop, step = shapes.wide([start, stop, step])
            rises = not (isinstance(step, IntImm) and step.value < 0)
            if isinstance(step, IntImm):
                length = op.ceildiv(stop - start if rises else start - stop, abs(step.value))
            else:
                length = 0 - (start - stop) // step
        case (
            IntImm(value=a) | FloatImm(value=a),
            IntImm(value=b) | FloatImm(value=b),
            IntImm(value=c) | FloatImm(value=c),
        ):
            length = tir.index(math.ceil((b - a) / c))
        case _:
            length = tir.math.ceil((stop - start) / step).astype(INT64)
    if all(isinstance(var, tir.SizeVar) for var in tir.variables(length)):
        length = op.maximum(length, 0)
    return shapes.simplified(length)


def arange(
    start: ExprLike, stop: ExprLike | None = None, step: ExprLike = 1, dtype: str = "float32"
) -> Tensor:
    first, last, stride = map(tir.index, (0, start, step) if stop is None else (start, stop, step))
    exact = first.dtype.is_int and stride.dtype.is_int
    working = INT64 if exact else _FLOAT64

    def element(i: Index) -> PrimExpr:
        return (first.astype(working) + stride.astype(working) * i[0]).astype(dtype)

    return tabulate([range_length(first, last, stride)], element, "T_arange")


def trilu(data: Tensor, k: ExprLike, upper: bool) -> Tensor:
    """Zero what lies below the `k`th diagonal of the last two axes, or else what lies above it."""
    if data.ndim < 2:
        raise BadValueError(f"a triangle needs two axes, but the tensor has {data.ndim}")

    def element(i: Index) -> PrimExpr:
        diagonal = i[-1] - i[-2]
        kept = diagonal >= k if upper else diagonal <= k
        return tir.Select(kept, data(*i), tir.const(0, data.dtype))

    return tabulate(data.shape, element, "trilu")


def eye(n: ExprLike, m: ExprLike | None = None, k: ExprLike = 0, dtype: str = "float32") -> Tensor:
    shape = shapes.wide([n, n if m is None else m])
    return tabulate(shape, lambda i: op.equal(i[1] - i[0], k).astype(dtype), "T_eye")


def hamming_window(
    window_size: ExprLike, periodic: ExprLike, alpha: ExprLike, beta: ExprLike, dtype: str
) -> Tensor:
    """`alpha - beta * cos(2πi / period)`. A window of one element is 1."""
    size, extra = shapes.wide([window_size, truth(tir.convert(periodic))])
    period = op.maximum(size - 1 + extra, 1).astype(_FLOAT64)
    offset, swing = (_exactly(value) for value in (alpha, beta))

    def element(i: Index) -> PrimExpr:
        angle = i[0].astype(_FLOAT64) * tir.const(math.tau, _FLOAT64) / period
        value = offset - swing * tir.math.cos(angle)
        return tir.Select(size == 1, tir.const(1, _FLOAT64), value).astype(dtype)

    return tabulate([size], element, "T_hamming_window")


def _exactly(value: ExprLike) -> PrimExpr:
    return value.astype(_FLOAT64) if isinstance(value, PrimExpr) else tir.const(value, _FLOAT64)
