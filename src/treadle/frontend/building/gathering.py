"""Operations that read or find elements at positions that come from data."""

from __future__ import annotations

from treadle.dtype import INT64
from treadle.errors import BadIndexError
from treadle.frontend.building.arrangement import part
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import integer, sizes
from treadle.frontend.building.values import Value
from treadle.relax import op
from treadle.te.topi import sets
from treadle.te.topi.shapes import ZERO
from treadle.tir import IntImm


def gather(b: Builder, data: Value, indices: Value, axis: int = 0) -> Value:
    axis = data.axis(axis)
    known, extent = indices.array, data.shape[axis]
    if known is not None and isinstance(extent, IntImm):
        outside = known[(known < -extent.value) | (known >= extent.value)]
        if outside.size:
            raise BadIndexError(
                f"the index {outside[0]} is outside an axis of extent {extent.value}"
            )
        if data.elements is not None and indices.elements is not None:
            return Value.tracked(data.elements.take(known, axis), data.dtype)
    return b.call(op.take, data, indices, axis)


def nonzero(b: Builder, data: Value) -> Value:
    [count] = sizes(b, b.kernel(sets.count_nonzero, data))
    return b.kernel(sets.nonzero, data, count)


def top_k(
    b: Builder, data: Value, k: Value | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """The result is always sorted, which is one of the orders that `sorted=0` allows."""
    axis, count = data.axis(axis), b.extent(integer(b, k, "`k`"), "`k`")
    b.require(count <= data.shape[axis], "cannot pick %d of %d elements", count, data.shape[axis])
    if isinstance(count, IntImm) and count.value > 0:
        both = op.topk(b.expr(data), count.value, axis, "both", bool(largest), INT64)
        return [Value.of(field) for field in b.fields(b.emit(both))]
    order = b.call(op.argsort, data, axis, bool(largest), INT64)
    indices = part(b, order, axis, ZERO, count, inbound=True)
    return [b.call(op.gather_elements, data, indices, axis), indices]
