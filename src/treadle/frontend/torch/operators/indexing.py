"""Operators that read, write or find elements at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import te, tir
from treadle.dtype import BOOL, INT64
from treadle.frontend.building.arithmetic import add, multiply, subtract, where
from treadle.frontend.building.arrangement import part, positions, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import gather, nonzero
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.shapes import axis_of, copy, flatten, permute, with_rank
from treadle.frontend.torch.operators.slicing import narrow, select
from treadle.frontend.torch.registry import Operand, Size, converts
from treadle.relax import op
from treadle.te.reduction import highest, lowest
from treadle.te.topi.shapes import ONE, ZERO, Index, is_constant, size, without
from treadle.tir import PrimExpr
from treadle.tir.builtin import checked_index

_COMBINATIONS = {"sum": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@converts("embedding")
def embedding(b: Builder, table: Value, indices: Value, padding_index: int) -> Value:
    """The index of the padding concerns only gradients. A negative index is an error."""
    return b.call(op.take, table, indices, 0, "strict")


@converts("index_select")
def index_select(b: Builder, x: Value, dim: int, indices: Value) -> Value:
    picked = gather(b, with_rank(b, x, 1), with_rank(b, indices, 1), dim)
    return picked if x.rank else b.single(picked, "the indices")


@converts("gather")
def gather_elements(b: Builder, x: Value, dim: int, indices: Value) -> Value:
    if is_constant(size(indices.shape), 0):  # these may have any rank and dtype
        return b.expand(b.scalar(0, x.dtype), indices.shape)
    operands = (with_rank(b, value, 1) for value in (x, indices))
    return b.reshape(b.call(op.gather_elements, *operands, axis_of(x, dim)), indices.shape)


@converts("take")
def take(b: Builder, x: Value, indices: Value) -> Value:
    return gather(b, flatten(b, x, 0, -1), indices)


@converts("put")
def put(b: Builder, x: Value, indices: Value, source: Value, accumulates: bool) -> Value:
    flat, places, new = (flatten(b, value, 0, -1) for value in (x, indices, source))
    return b.reshape(index_put(b, flat, [places], new, accumulates), x.shape)


@converts("nonzero")
def find(b: Builder, x: Value) -> Value:
    found = transpose(b, nonzero(b, x))
    return found if x.rank else narrow(b, found, 1, 0, 0)


@converts("nonzero_static")
def find_some(b: Builder, x: Value, *, size: Size, fill_value: int) -> Value:
    found = find(b, x)

    def nonzero_static(rows: te.Tensor, count: PrimExpr) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            return tir.op.if_then_else(i[0] < rows.shape[0], rows(*i), tir.index(fill_value))

        return te.tabulate([count, rows.shape[1]], element, "nonzero_static")

    return b.kernel(nonzero_static, found, b.extent(tir.index(size)))


def _by_axis(b: Builder, x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integers that index each axis, broadcast together. A mask indexes several."""
    picked: dict[int, Value] = {}
    axis = 0
    for given in indices:
        if given is not None and given.dtype in (BOOL, "uint8"):
            places = nonzero(b, b.conform(given, x.shape[axis : axis + given.rank]))
            picked |= {axis + own: select(b, places, 0, own) for own in range(given.rank)}
            axis += given.rank - 1
        elif given is not None:
            picked[axis] = b.cast(given, INT64)
        axis += 1
    shape = b.broadcast([value.shape for value in picked.values()])
    return {axis: b.broadcastable(value, shape) for axis, value in picked.items()}


def _as_numpy_orders(axes: Sequence[int], depth: int, rank: int) -> list[int]:
    """Moves the `depth` axes of the indices from the front to the place of adjacent `axes`."""
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return [*range(depth, depth + before), *range(depth), *range(depth + before, rank)]


@converts("index.Tensor _unsafe_index.Tensor")
def index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    picked = _by_axis(b, x, indices)
    axes, values = list(picked), list(picked.values())
    if len(axes) == 1:
        return gather(b, x, values[0], axes[0])
    result = b.call(op.index_tensor, permute(b, x, [*axes, *without(range(x.rank), axes)]), values)
    return permute(b, result, _as_numpy_orders(axes, max(v.rank for v in values), result.rank))


@converts("index_put _unsafe_index_put")
def index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], new: Value, accumulates: bool
) -> Value:
    new, mask = b.cast(new, x.dtype), indices[-1]
    is_fill = is_constant(size(new.shape), 1) and not any(indices[:-1])
    if is_fill and mask is not None and mask.dtype == BOOL:  # no size then depends on data
        trailing = [ONE] * (x.rank - mask.rank - len(indices) + 1)
        fill = add(b, x, b.reshape(new, [])) if accumulates else b.reshape(new, [])
        return where(
            b, b.broadcastable(b.reshape(mask, [*mask.shape, *trailing]), x.shape), fill, x
        )
    picked = _by_axis(b, x, indices)
    axes, values = list(picked), list(picked.values())
    order = [*axes, *without(range(x.rank), axes)]
    grid = b.broadcast([value.shape for value in values])
    shape = [*grid, *without(x.shape, axes)]
    moved = _as_numpy_orders(axes, len(grid), len(shape))
    new = copy(b, Value([shape[axis] for axis in moved], x.dtype), new)
    updates = permute(b, new, np.argsort(moved).tolist())
    result = b.call(op.index_put, permute(b, x, order), values, updates, accumulates)
    return permute(b, result, np.argsort(order).tolist())


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    b: Builder, x: Value, dim: int, indices: Value, source: Operand, *, reduce: str = "update"
) -> Value:
    """The source may be larger than the indices, or a number."""
    indices, new = with_rank(b, indices, 1), as_tensor(b, source, x.dtype)
    for axis, (own, extent) in enumerate(zip(new.shape, indices.shape, strict=False)):
        new = new if b.facts.equal(own, extent) else narrow(b, new, axis, 0, extent)
    operands = with_rank(b, x, 1), indices, b.expand(new, indices.shape)
    how = _COMBINATIONS.get(reduce, reduce)
    return b.reshape(b.call(op.scatter_elements, *operands, axis_of(x, dim), how), x.shape)


converts("scatter_add")(lambda b, *operands: scatter(b, *operands, reduce="add"))


@converts("scatter_reduce.two")
def scatter_reduce(
    b: Builder, x: Value, dim: int, indices: Value, new: Operand, how: str, *, include_self: bool
) -> Value:
    if not include_self:
        neutral = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(how, 0)
        x = scatter(b, x, dim, indices, neutral)  # type: ignore[arg-type]
    if how != "mean":
        return scatter(b, x, dim, indices, new, reduce=how)
    ones = b.expand(b.scalar(1, INT64), x.shape)
    counts = scatter_reduce(b, ones, dim, indices, 1, "sum", include_self=include_self)
    total = scatter(b, x, dim, indices, new, reduce="add")
    return b.call(
        op.divide if x.dtype.is_float else op.floor_divide, total, b.cast(counts, x.dtype)
    )


@converts("index_reduce")
def index_reduce(
    b: Builder, x: Value, dim: int, indices: Value, new: Value, how: str, *, include_self: bool
) -> Value:
    new = with_rank(b, new, 1)
    along = [size(indices.shape), *[ONE] * (new.rank - axis_of(x, dim) - 1)]
    places = b.expand(b.reshape(indices, along), new.shape)
    return scatter_reduce(b, x, dim, places, new, how, include_self=include_self)


@converts("masked_select")
def masked_select(b: Builder, x: Value, mask: Value) -> Value:
    shape = b.broadcast([x.shape, mask.shape])
    x, mask = (flatten(b, b.expand(value, shape), 0, -1) for value in (x, mask))
    return index(b, x, [mask])


@converts("masked_scatter")
def masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Value:
    shape = b.broadcast([x.shape, mask.shape])
    old, chosen = (flatten(b, b.expand(value, shape), 0, -1) for value in (x, mask))
    before = b.call(op.cumsum, b.cast(chosen, INT64), 0, exclusive=True)

    def masked_scatter(*tensors: te.Tensor) -> te.Tensor:
        old, chosen, before, new = tensors

        def element(i: Index) -> PrimExpr:
            taken = new(checked_index(before(*i), new.shape[0], wrap=False))
            return tir.op.if_then_else(chosen(*i), taken, old(*i))

        return te.tabulate(old.shape, element, "masked_scatter")

    return b.reshape(
        b.kernel(masked_scatter, old, chosen, before, flatten(b, source, 0, -1)), shape
    )


@converts("_embedding_bag _embedding_bag_forward_only embedding_bag")
def embedding_bag(
    b: Builder,
    table: Value,
    indices: Value,
    offsets: Value,
    mode: int,
    weights: Value | None,
    has_last_offset: bool,
    padding_index: int | None = None,
) -> list[Value]:
    """The modes are the sum, the mean and the maximum. The other results are for gradients."""
    count = b.extent(offsets.shape[0] - int(has_last_offset))
    rows, places = b.precise(embedding(b, table, indices, -1)), positions(b, indices.shape[0])
    if weights is not None:
        rows = multiply(b, rows, b.reshape(b.precise(weights), [rows.shape[0], ONE]))
    # What belongs in no bag goes to one more, which is then dropped.
    bags = b.call(op.bucketize, places, b.cast(offsets, INT64), False, True)
    bags, spare = subtract(b, bags, b.scalar(1, INT64)), as_tensor(b, count)
    if padding_index is not None and padding_index >= 0:
        bags = where(
            b, b.call(op.equal, indices, b.scalar(padding_index, indices.dtype)), spare, bags
        )
    targets = b.expand(b.reshape(bags, [rows.shape[0], ONE]), rows.shape)
    zeros = b.expand(b.scalar(0, rows.dtype), [count + 1, rows.shape[1]])
    how = ["sum", "mean", "amax"][mode]
    result = scatter_reduce(b, zeros, 0, targets, rows, how, include_self=False)
    return [part(b, result, 0, ZERO, count, inbound=True)]


@converts("embedding_bag.padding_idx")
def padded_embedding_bag(b: Builder, table: Value, *arguments: Any) -> list[Value]:
    """Only here does a negative index of the padding count from the end. Elsewhere it is none."""
    indices, offsets, mode, weights, has_last_offset, padding = arguments
    if padding is not None and padding < 0:
        [rows] = fixed(table.shape[:1], "the length of a table with a negative `padding_idx`")
        padding += rows
    return embedding_bag(b, table, indices, offsets, mode, weights, has_last_offset, padding)
