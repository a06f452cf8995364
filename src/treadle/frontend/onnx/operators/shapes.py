"""Operators that read a shape, make a tensor from one, or give the same elements in another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import relax, tir
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.onnx.builder import (
    Builder,
    Integers,
    Value,
    constant_integers,
    is_static,
    is_trackable,
    normal_axes,
    symbolic_integers,
)
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.te.topi.creation import range_length
from treadle.te.topi.shapes import ONE, Shape, inserted, shown, size, without


@converts("Shape")
def shape_of(b: Builder, data: Value, start: int = 0, end: int | None = None) -> Value:
    return Value.tracked([b.simplify(extent) for extent in data.shape[start:end]])


@converts("Size")
def size_of(b: Builder, data: Value) -> Value:
    return Value.tracked(size(data.shape))


@converts("Constant")
def constant(
    b: Builder,
    value: NDArray[Any] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    arrays = [] if value is None else [value]
    arrays += [np.array(v, np.float32) for v in (value_float, value_floats) if v is not None]
    arrays += [np.array(v, np.int64) for v in (value_int, value_ints) if v is not None]
    if len(arrays) != 1:
        raise BadValueError(f"a constant has one value, not {len(arrays)}")
    return Value.constant(arrays[0])


def _extents(b: Builder, shape: Value) -> Shape:
    return [b.nonnegative(n, "an extent") for n in symbolic_integers(shape, "the shape")]


def stretched(b: Builder, data: Value, shape: Shape) -> Value:
    data = b.broadcastable(data, shape)
    if data.elements is not None and is_trackable(shape, data.dtype):
        static = [int(extent) for extent in shape]  # type: ignore[call-overload]
        return Value.tracked(np.broadcast_to(data.elements, static), data.dtype)
    if data.rank == len(shape) and all(map(b.facts.equal, data.shape, shape)):
        return data
    return b.call(op.broadcast_to, data, relax.ShapeExpr(shape))


@converts("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, value: NDArray[Any] | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value
    if fill.size != 1:
        raise BadValueError(f"`value` must have one element, not {fill.size}")
    return stretched(b, Value.constant(fill.reshape(())), _extents(b, shape))


@converts("Expand")
def expand(b: Builder, data: Value, shape: Value) -> Value:
    wanted = _extents(b, shape)
    result = b.broadcast([wanted, data.shape])
    for extent, chosen in zip(wanted[::-1], result[::-1], strict=False):
        if extent != 1:
            b.require_equal(extent, chosen)
    return stretched(b, data, result)


@converts("Range")
def arange(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    if not start.dtype.is_int:
        raise UnsupportedError(f"a range of type {start.dtype} is not supported")
    if start.rank or limit.rank or delta.rank:
        raise BadValueError("the start, the limit and the step must be scalars")
    [first], [last] = symbolic_integers(start, "the start"), symbolic_integers(limit, "the limit")
    [step] = constant_integers(delta, "the step")
    if step == 0:
        raise BadValueError("the step cannot be 0")
    count = b.simplify(range_length(first, last, tir.index(step)))
    if isinstance(count, tir.IntImm) and is_trackable([count], start.dtype):
        elements = [b.simplify(first + i * step).astype(start.dtype) for i in range(count.value)]
        return Value.tracked(elements, start.dtype)
    return b.call(op.arange, first, last, tir.index(step), start.dtype)


@converts("Reshape", since=5)
def reshape(b: Builder, data: Value, shape: Value, allowzero: int = 0) -> Value:
    """Only a constant 0 or -1 has ONNX's special meaning; a symbolic extent stands for itself."""
    wanted = symbolic_integers(shape, "the shape")
    free = [axis for axis, extent in enumerate(wanted) if extent == -1]
    copied = [axis for axis, extent in enumerate(wanted) if extent == 0 and not allowzero]
    if len(free) > 1 or max(copied, default=-1) >= data.rank:
        raise _misfit(data, wanted)
    extents = [
        data.shape[axis] if axis in copied else b.nonnegative(extent, "an extent")
        for axis, extent in enumerate(wanted)
        if axis not in free
    ]
    total = size(data.shape)
    if free:
        rest = size(extents)
        if rest == 0:
            raise _misfit(data, wanted)
        quotient = b.simplify(total // rest)
        if not b.facts.equal(quotient * rest, total):  # the division is left for run time
            quotient = b.simplify(total // tir.op.maximum(rest, 1))
        extents.insert(free[0], quotient)
    held = size(extents)
    if not b.facts.equal(held, total):
        if is_static([held, total]):
            raise _misfit(data, wanted)
        data = b.conform(b.reshape(data, [total]), [held])
    return b.reshape(data, extents)


def _misfit(data: Value, wanted: Shape) -> BadValueError:
    return BadValueError(f"cannot reshape {shown(data.shape)} to {shown(wanted)}")


@converts("Flatten")
def flatten(b: Builder, data: Value, axis: int = 1) -> Value:
    split = axis if axis == data.rank else data.axis(axis)
    return b.reshape(data, [size(data.shape[:split]), size(data.shape[split:])])


@converts("Squeeze")
def squeeze(b: Builder, data: Value, axes: Integers | None = None) -> Value:
    if axes is None and not is_static(data.shape):
        raise UnsupportedError(f"with no `axes`, the rank depends on the sizes {shown(data.shape)}")
    ones = [axis for axis, extent in enumerate(data.shape) if extent == 1]
    dropped = ones if axes is None else normal_axes(axes, data.rank)
    shape = [ONE if axis in dropped else extent for axis, extent in enumerate(data.shape)]
    return b.reshape(b.conform(data, shape), without(shape, dropped))


@converts("Unsqueeze")
def unsqueeze(b: Builder, data: Value, axes: Integers) -> Value:
    given = constant_integers(axes, "the axes")
    added = normal_axes(given, data.rank + len(given))
    return b.reshape(data, inserted(data.shape, added, [ONE] * len(added)))


@converts("Transpose")
def transpose(b: Builder, data: Value, perm: Sequence[int] | None = None) -> Value:
    order = list(range(data.rank))[::-1] if perm is None else normal_axes(perm, data.rank)
    if len(order) != data.rank:
        raise BadValueError(f"{order} is no permutation of {data.rank} axes")
    if data.elements is not None:
        return Value.tracked(data.elements.transpose(order), data.dtype)
    return b.call(op.permute_dims, data, order)
