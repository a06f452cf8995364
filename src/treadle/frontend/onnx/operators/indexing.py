"""Operators that read, write or find elements at positions that come from data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

from treadle import relax, te, tir
from treadle.dtype import INT64
from treadle.errors import BadValueError
from treadle.frontend.building.arrangement import positions, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import gather, nonzero, top_k
from treadle.frontend.building.integers import sizes
from treadle.frontend.building.values import Value
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.relax.op.gathering import IndexPut
from treadle.relax.sections import Section
from treadle.te.topi import sets
from treadle.te.topi.shapes import Index, replaced, size, without
from treadle.tir import PrimExpr, Select
from treadle.tir.builtin import checked_index

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


converts("Gather")(gather)


@converts("GatherElements")
def gather_elements(b: Builder, data: Value, indices: Value, axis: int = 0) -> Value:
    return b.call(op.gather_elements, data, indices, data.axis(axis))


@converts("GatherND")
def gather_nd(b: Builder, data: Value, indices: Value, batch_dims: int = 0) -> Value:
    return b.call(op.gather_nd, data, b.cast(indices, INT64), batch_dims)


def _combination(reduction: str) -> str:
    return "update" if reduction == "none" else reduction


@converts("Scatter")
@converts("ScatterElements")
def scatter_elements(
    b: Builder,
    data: Value,
    indices: Value,
    updates: Value,
    axis: int = 0,
    reduction: _Reduction = "none",
) -> Value:
    operands = indices, b.conform(updates, indices.shape)
    build = functools.partial(op.scatter_elements, axis=data.axis(axis))
    return _scatter(b, build, data, *operands, reduction)


@converts("ScatterND")
def scatter_nd(
    b: Builder, data: Value, indices: Value, updates: Value, reduction: _Reduction = "none"
) -> Value:
    return _scatter(b, op.scatter_nd, data, b.cast(indices, INT64), updates, reduction)


def _scatter(
    b: Builder,
    build: Callable[..., relax.Expr],
    data: Value,
    indices: Value,
    updates: Value,
    reduction: str,
) -> Value:
    if reduction != "mean" or data.dtype.is_float:
        return b.call(build, data, indices, updates, reduction=_combination(reduction))
    # ONNX rounds a mean of integers down, where Relax's operators round it toward zero.
    total = _scatter(b, build, b.cast(data, INT64), indices, b.cast(updates, INT64), "add")
    old, new = (b.expand(b.scalar(1, INT64), x.shape) for x in (data, updates))
    count = _scatter(b, build, old, indices, new, "add")
    return b.cast(b.call(op.floor_divide, total, count), data.dtype)


@converts("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    if (at := cache.axis(axis)) == 0:
        raise BadValueError("`axis` cannot be that of the batch")
    count = update.extents(cache.rank, "the update")[at]
    update = b.conform(update, replaced(cache.shape, at, count))
    b.require(count <= cache.shape[at], "the update cannot be longer than the cache")
    starts = b.expand(write_indices or b.scalar(0, INT64), cache.shape[:1])

    def places(firsts: te.Tensor, length: PrimExpr, room: PrimExpr) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            if mode == "circular":
                return (firsts(i[0]) + i[1]) % tir.op.maximum(room, 1)
            return checked_index(firsts(i[0]), room - length + 1, wrap=False) + i[1]

        return te.tabulate([*firsts.shape, length], element, "places")

    order = [0, at, *without(range(cache.rank), [0, at])]
    indices = positions(b, cache.shape[0], 1), b.kernel(places, starts, count, cache.shape[at])
    write = Section.transposed(cache.shape, order).write
    return b.call(write, cache, transpose(b, update, order), *indices, scatter=IndexPut())


@converts("ReverseSequence")
def reverse_sequence(
    b: Builder,
    data: Value,
    lengths: Value,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Value:
    if batch_axis == time_axis or data.rank < 2:
        raise BadValueError("the batch and time must be two of the input's axes")

    def reverse_sequence(x: te.Tensor, counts: te.Tensor) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            count = checked_index(counts(i[batch_axis]), x.shape[time_axis] + 1, wrap=False)
            time = i[time_axis]
            return x(*replaced(i, time_axis, Select(time < count, count - 1 - time, time)))

        return te.tabulate(x.shape, element, "reverse_sequence")

    return b.kernel(reverse_sequence, data, b.conform(lengths, [data.shape[batch_axis]]))


converts("NonZero")(nonzero)


@converts("Compress")
def compress(b: Builder, data: Value, condition: Value, axis: int | None = None) -> Value:
    condition.extents(1, "the condition")
    found = nonzero(b, condition)
    rows = b.reshape(data, [size(data.shape)]) if axis is None else data
    return gather(b, rows, b.reshape(found, found.shape[1:]), axis or 0)


@converts("Unique")
def unique(b: Builder, data: Value, axis: int | None = None, sorted: int = 1) -> list[Value]:
    at = None if axis is None else data.axis(axis)
    count, inverse = b.kernels(sets.groups, data, at, bool(sorted))
    values, indices, counts = b.kernels(sets.unique, data, inverse, *sizes(b, count), at)
    return [values, indices, inverse, counts]


converts("TopK")(top_k)
