"""Attention over a cache in which each sequence of the batch has a length of its own.

A bias of minus infinity would hide a key only while that is finite. So each sequence is moved to
end where the others do. One causal mask then serves them all, and the unused places hold zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from treadle import te, tir
from treadle.frontend.building.arithmetic import subtract
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.products import attend
from treadle.frontend.building.values import Value
from treadle.relax.caches import aligned_cache, is_used
from treadle.relax.expr import ShapeExpr
from treadle.te.topi.shapes import ONE, Index, broadcast_index
from treadle.tir import PrimExpr
from treadle.tir.op import if_then_else


def attend_to_cache(
    b: Builder,
    query: Value,
    cache: Sequence[Value],
    bias: Value | None,
    span: PrimExpr,
    lengths: Value,
    starts: Value | None,
    window_size: int | None,
    scale: float | None,
) -> Value:
    """The cache is (batch, head, position, feature), and `bias` has an element for each position.

    Of each sequence, the first `lengths` keys count. With `starts`, which says where its first
    query stands, attention is causal. No length, and no query's position, lies beyond `span`.
    """
    batch, queries = query.shape[:2]
    shifts = b.scalar(0, lengths.dtype)
    if starts is not None:
        shifts = subtract(b, Value.tracked(span - queries), starts)
    layout = b.expand(shifts, [batch]), b.expand(lengths, [batch])
    key, value = (b.call(aligned_cache, x, *layout, ShapeExpr([span])) for x in cache)
    bias = b.kernel(_aligned_bias, bias, *layout, span, bias.dtype if bias else query.dtype)
    corner = None if starts is None else "BottomRight"
    return attend(
        b, query, key, value, bias, scale=scale, causal_mask=corner, window_size=window_size
    )


def _aligned_bias(
    bias: te.Tensor | None, shifts: te.Tensor, lengths: te.Tensor, span: PrimExpr, dtype: str
) -> te.Tensor:
    rows = [shifts.shape[0], *(bias.shape[1:3] if bias else [ONE, ONE])]

    def element(i: Index) -> PrimExpr:
        place = i[3] - shifts(i[0])
        own = tir.const(0, dtype)
        if bias:
            own = bias(*broadcast_index(bias.shape[:3], rows, i[:3]), place)
        is_held = is_used(place, lengths(i[0]), bias.shape[3] if bias else span)
        return if_then_else(is_held, own, tir.const(-inf, dtype))

    return te.tabulate([*rows, span], element, "aligned_bias")
