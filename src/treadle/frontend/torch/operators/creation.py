"""Operators that make a tensor from a shape or from a few numbers. What is empty is zero."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.dtype import FLOAT64, INT64, DataType
from treadle.frontend.building.arrangement import positions
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.frontend.torch.numbers import as_tensor, computed, kind_of
from treadle.frontend.torch.operators.elementwise import apply, scaled
from treadle.frontend.torch.operators.shapes import extents
from treadle.frontend.torch.registry import Operand, Size, converts
from treadle.relax import op


@converts("full")
def full(b: Builder, sizes: Sequence[Size], fill: Operand, *, dtype: DataType) -> Value:
    return b.stretch(as_tensor(b, fill, dtype), extents(b, sizes))


@converts("full_like fill.Scalar fill.Tensor")
def full_like(b: Builder, like: Value, fill: Operand, *, dtype: DataType) -> Value:
    return full(b, like.shape, fill, dtype=dtype)


converts("new_full")(lambda b, _, sizes, fill, *, dtype: full(b, sizes, fill, dtype=dtype))
converts("scalar_tensor")(lambda b, fill, *, dtype: as_tensor(b, fill, dtype))


def _filled(fill: int, plain: str, like: str, new: str) -> None:
    converts(plain)(lambda b, sizes, *_, dtype: full(b, sizes, fill, dtype=dtype))
    converts(like)(lambda b, x, *, dtype: full(b, x.shape, fill, dtype=dtype))
    converts(new)(lambda b, x, sizes, *_, dtype: full(b, sizes, fill, dtype=dtype))


_filled(1, "ones", "ones_like", "new_ones")
_filled(0, "zeros", "zeros_like zero", "new_zeros")
_filled(
    0,
    "empty.memory_format empty_strided empty_permuted",
    "empty_like",
    "new_empty new_empty_strided",
)


@converts("arange.start_step arange.start")
def arange(
    b: Builder, start: Operand, end: Operand, step: Operand = 1, *, dtype: DataType
) -> Value:
    span = computed(b, "sub", [start, end])
    if kind_of(span).is_float or kind_of(step).is_float:
        least = computed(b, "floor", [computed(b, "truediv", [span, step])])
    else:
        least = computed(b, "floordiv", [span, step])
    count = b.extent(tir.op.maximum(-tir.index(least), 0))
    return _progression(b, count, start, step, FLOAT64 if dtype.is_float else INT64)


def _progression(
    b: Builder, count: tir.PrimExpr, start: Operand, step: Operand, dtype: DataType
) -> Value:
    steps = as_tensor(b, scaled(b, positions(b, count), step, dtype))
    is_zero = isinstance(start, int | float) and start == 0
    return steps if is_zero else apply(b, op.add, dtype, steps, start)


converts("arange")(lambda b, end, *, dtype: arange(b, 0, end, dtype=dtype))


@converts("prims::iota")
def iota(b: Builder, count: Size, *, start: Size, step: Size, requires_grad: bool) -> Value:
    return _progression(b, b.extent(tir.index(count)), start, step, INT64)


@converts("eye eye.m")
def eye(b: Builder, rows: Size, columns: Size | None = None) -> Value:
    height, width = extents(b, [rows, rows if columns is None else columns])
    return apply(b, op.equal, INT64, positions(b, height, 1), positions(b, width))
