"""The operators of Llama and its kin: rotary positions, and attention over a cache of keys."""

from __future__ import annotations

from typing import Literal

from treadle import te, tir
from treadle.dtype import INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.arithmetic import add
from treadle.frontend.building.arrangement import parts_of, positions, quotient, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import integer
from treadle.frontend.building.products import HEADS_AND_POSITIONS
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.onnx.operators.attention import joined_heads, with_heads
from treadle.frontend.onnx.operators.caches import attend_to_cache
from treadle.frontend.onnx.operators.normalizations import rms_norm
from treadle.frontend.onnx.precision import in_float32
from treadle.frontend.onnx.registry import MICROSOFT, converts
from treadle.relax.caches import appended_cache
from treadle.relax.expr import ShapeExpr
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import ONE, ZERO, Index, size
from treadle.tir import PrimExpr, Select
from treadle.tir.builtin import checked_index
from treadle.tir.op import if_then_else

# It is ONNX Runtime's, but is written in the default domain.
converts("SimplifiedLayerNormalization")(rms_norm)


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
@in_float32
def skip_rms_norm(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    if b.wants(1) or b.wants(2):
        raise UnsupportedError("the outputs for training are not supported")
    total = add(b, x, skip, *([bias] if bias else []))
    return [rms_norm(b, total, gamma, epsilon=epsilon), None, None, total]


def _pair_count(cos: Value) -> int:
    [count] = fixed(cos.extents(2, "`cos_cache`")[1:], "the width of `cos_cache`")
    if not count:
        raise BadValueError("`cos_cache` is empty")
    return count


def _rotated(
    b: Builder, x: Value, places: Value, cos: Value, sin: Value, interleaved: int
) -> Value:
    """Turn the leading features of (batch, position, head, feature) by the tables' angles.

    The two features of a pair are adjacent if `interleaved` is 1, or else half the width apart.
    """
    half, is_adjacent = _pair_count(cos), interleaved == 1
    b.require(x.shape[3] >= 2 * half, f"cannot rotate {2 * half} of %d features", x.shape[3])

    def rotary(x: te.Tensor, places: te.Tensor, cos: te.Tensor, sin: te.Tensor) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            row, own = checked_index(places(*i[:2]), cos.shape[0], False), i[3]
            is_first, angle = (own % 2 == 0, own // 2) if is_adjacent else (own < half, own % half)
            other = own + 1 - own % 2 * 2 if is_adjacent else (own + half) % (2 * half)
            along = precise(x(*i)) * precise(cos(row, angle))
            across = precise(x(*i[:3], other)) * precise(sin(row, angle))
            turned = Select(is_first, along - across, along + across).astype(x.dtype)
            return if_then_else(own < 2 * half, turned, x(*i))

        return te.tabulate(x.shape, element, "rotary")

    return b.kernel(rotary, x, b.conform(places, x.shape[:2]), cos, b.conform(sin, cos.shape))


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if scale != 1:
        raise UnsupportedError("`scale` is not supported")
    half = _pair_count(cos_cache)
    if x.rank == 3 and not num_heads:
        heads = quotient(b, x.shape[2], 2 * half, "the width")
        split = b.reshape(x, [*x.shape[:2], heads, tir.index(2 * half)])
    else:
        split = with_heads(b, x, num_heads)
    turned = tir.index(rotary_embedding_dim) if rotary_embedding_dim else split.shape[3]
    b.require_equal(tir.index(2 * half), turned, "twice the width of `cos_cache`")
    if position_ids.rank < 2:  # the first position alone
        counted = add(b, positions(b, split.shape[1]), b.single(position_ids, "`position_ids`"))
        position_ids = b.expand(counted, split.shape[:2])
    result = _rotated(b, split, position_ids, cos_cache, sin_cache, interleaved)
    return joined_heads(b, result) if x.rank == 3 else transpose(b, result, HEADS_AND_POSITIONS)


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 1e-6,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 1e-6,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Value]:
    """Each sequence of the batch has a past of its own length, and is padded on the right.

    The epsilons concern only the inputs that normalise the query and the key, which are refused.
    """
    if not causal and local_window_size != -1:
        raise BadValueError("`local_window_size` needs `causal`")
    if softcap > 0 or position_ids or head_sink:
        raise UnsupportedError("`softcap`, `position_ids` and `head_sink` are not supported")
    q, k, v = _projections(b, query, key, value, num_heads, kv_num_heads)
    batch, length = q.shape[:2]
    total = b.extent(integer(b, total_sequence_length, "the total length"), "the total length")
    b.require(total >= length, "the total length of %d is below the query's %d", total, length)
    held = past_key.extents(4, "`past_key`")[2] if past_key else ZERO
    room = b.extent(tir.op.maximum(total, held))
    b.require_equal(size(seqlens_k.shape), batch, "the length of `seqlens_k`")
    lasts = b.reshape(seqlens_k, [batch])
    starts = b.kernel(_starts, lasts, length, total, held)
    if do_rotary == 1:
        places = add(b, b.reshape(starts, [batch, ONE]), positions(b, length))
        if not (cos_cache and sin_cache):
            raise BadValueError("`do_rotary` needs `cos_cache` and `sin_cache`")
        q, k = (_rotated(b, x, places, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    present = []
    for past, new in (past_key, k), (past_value, v):
        shape = [batch, new.shape[2], held, new.shape[3]]
        old = b.conform(past, shape) if past else b.expand(b.scalar(0, new.dtype), shape)
        present.append(b.call(appended_cache, old, new, starts, ShapeExpr([room])))

    if local_window_size == 0:  # no key is seen
        return [b.expand(b.scalar(0, q.dtype), [batch, length, size(q.shape[2:])]), *present]
    if attention_bias:
        *_, keys = attention_bias.extents(4, "`attention_bias`")
        b.require(keys >= total, "`attention_bias` covers %d of %d keys", keys, total)
        attention_bias = b.broadcastable(attention_bias, [batch, q.shape[2], length, keys])
    lengths = add(b, b.cast(lasts, INT64), b.scalar(1, INT64))
    layout = total, lengths, starts if causal else None
    window = local_window_size if local_window_size > 0 else None
    result = attend_to_cache(b, q, present, attention_bias, *layout, window, scale or None)
    return [joined_heads(b, result), *present]


def _projections(
    b: Builder, query: Value, key: Value | None, value: Value | None, heads: int, shared: int
) -> list[Value]:
    """The query, key and value, by heads. Without the last two, the first holds all three."""
    (batch, length, width), counts = query.extents(3, "the query"), (heads, shared, shared)
    depth = quotient(b, width, heads if key else sum(counts), "the query's width")
    widths = [b.simplify(depth * count) for count in counts]
    parts = [query, key, value] if key and value else parts_of(b, query, 2, widths)
    return [
        with_heads(b, b.conform(part, [batch, length, own]), count)
        for part, own, count in zip(parts, widths, counts, strict=True)
    ]


def _starts(lasts: te.Tensor, length: PrimExpr, total: PrimExpr, held: PrimExpr) -> te.Tensor:
    """Where each sequence's new keys go: after its past, which the first prompt does not have."""

    def element(i: Index) -> PrimExpr:
        start = Select(total == length, ZERO, lasts(*i).astype(INT64) + 1 - length)
        return checked_index(start, tir.op.minimum(held, total - length) + 1, False)

    return te.tabulate(lasts.shape, element, "starts")
