"""The operators that the optimiser puts into BERT and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from treadle import te, tir
from treadle.dtype import INT32, INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.arithmetic import add, multiply, where
from treadle.frontend.building.arrangement import concat, parts_of, positions, quotient, transpose
from treadle.frontend.building.builder import Builder, precise_dtype
from treadle.frontend.building.products import HEADS_AND_POSITIONS, precise_matmul
from treadle.frontend.building.values import Value
from treadle.frontend.onnx.operators.activations import gelu
from treadle.frontend.onnx.operators.attention import joined_heads, with_heads
from treadle.frontend.onnx.operators.normalizations import layer_norm
from treadle.frontend.onnx.precision import in_float32, widened
from treadle.frontend.onnx.registry import MICROSOFT, converts
from treadle.relax import op
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import ONE, ZERO, Index, is_constant, shown, size, wide
from treadle.tir import PrimExpr
from treadle.tir.builtin import checked_index

converts("Gelu", domain=MICROSOFT)(lambda b, x: gelu(b, x))


@converts("BiasGelu", domain=MICROSOFT)
@in_float32
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return gelu(b, add(b, x, bias))


@converts("FastGelu", domain=MICROSOFT)
@in_float32
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, add(b, x, bias) if bias else x, "tanh")


@converts("QuickGelu", domain=MICROSOFT)
@in_float32
def quick_gelu(b: Builder, x: Value, alpha: float = 1.702) -> Value:
    return multiply(b, x, b.call(op.sigmoid, multiply(b, x, b.scalar(alpha, x.dtype))))


@converts("SkipLayerNormalization", domain=MICROSOFT)
@in_float32
def skip_layer_norm(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = add(b, x, skip, *([bias] if bias else []))
    return [*layer_norm(b, total, gamma, beta, epsilon=epsilon), total]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Value]:
    batch, length = input_ids.extents(2, "`input_ids`")
    places = position_ids or positions(b, length)
    tables = [(word_embedding, input_ids), (position_embedding, places)]
    if segment_ids and segment_embedding:
        tables.append((segment_embedding, segment_ids))
    total = add(b, *(b.kernel(_embedded, *pair) for pair in tables))
    if mask is None:
        lengths = b.expand(b.scalar(0, INT32), [batch])
    else:
        lengths = b.call(
            op.sum, b.cast(b.call(op.equal, mask, b.scalar(1, mask.dtype)), INT32), [1]
        )
    normal = layer_norm(b, total, gamma, beta, epsilon=epsilon)[0]
    return [b.cast(normal, gamma.dtype), lengths, b.cast(total, gamma.dtype)]


def _embedded(table: te.Tensor, ids: te.Tensor) -> te.Tensor:
    """Rows of a table, in float32 at least. A negative id is an error."""
    if table.ndim != 2:
        raise BadValueError(f"an embedding must be a matrix, not of the shape {shown(table.shape)}")

    def element(i: Index) -> PrimExpr:
        row = checked_index(ids(*i[:-1]).astype(INT64), table.shape[0], wrap=False)
        return precise(table(row, i[-1]))

    return te.tabulate([*ids.shape, table.shape[1]], element, "embedded")


@converts("Attention", domain=MICROSOFT)
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    """`rotary_embedding_dim` concerns only `do_rotary`."""
    product = precise_matmul(b, x, weights)
    projected = add(b, product, b.precise(bias)) if bias else product
    options = num_heads, mask_filter_value, scale, unidirectional, attention_bias, qkv_hidden_sizes
    return b.cast(self_attention(b, projected, mask_index, past, *options), x.dtype)


def self_attention(
    b: Builder,
    projected: Value,
    mask_index: Value | None,
    past: Value | None,
    num_heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    attention_bias: Value | None = None,
    qkv_hidden_sizes: Sequence[int] | None = None,
) -> Value:
    """`projected` has the query, the key and the value side by side."""
    if past is not None or b.wants(1):
        raise UnsupportedError("`past` and `present` are not supported")
    width = projected.extents(3, "the input")[2]
    if qkv_hidden_sizes and len(qkv_hidden_sizes) != 3:
        raise BadValueError(f"`qkv_hidden_sizes` must have 3 values, not {qkv_hidden_sizes}")
    widths = wide(qkv_hidden_sizes or ()) or [quotient(b, width, 3, "the width")] * 3
    query, key, value = parts_of(b, projected, 2, widths)
    if mask_index and mask_index.rank == 2 and is_constant(mask_index.shape[1], 1):
        mask_index = None  # it treats all keys alike
    result, *_ = multi_head_attention(
        b,
        query,
        key,
        value,
        key_padding_mask=mask_index,
        attention_bias=attention_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return result


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """A key and a value that are already split by heads have had their bias."""
    query.extents(3, "the query")
    dtype = query.dtype
    if bias:
        query, key, value, bias, past_key, past_value = widened(
            b, [query, key, value, bias, past_key, past_value]
        )
    q, k, v = parts = [with_heads(b, x, num_heads) for x in (query, key, value)]
    if bias:
        offsets = parts_of(b, bias, 0, [size(x.shape[2:]) for x in parts])
        q, k, v = (
            add(b, x, b.reshape(offset, x.shape[2:])) if given.rank == 3 else x
            for x, offset, given in zip(parts, offsets, (query, key, value), strict=True)
        )
    present = [transpose(b, x, HEADS_AND_POSITIONS) for x in (k, v)]
    if past_key or past_value:
        if not (past_key and past_value):
            raise BadValueError("give both `past_key` and `past_value`")
        present = [
            concat(b, past_key, present[0], axis=2),
            concat(b, past_value, present[1], axis=2),
        ]
        k, v = (transpose(b, x, HEADS_AND_POSITIONS) for x in present)
    (batch, queries, heads, depth), keys = q.shape, k.shape[1]
    k, v = b.conform(k, [batch, keys, heads, depth]), b.conform(v, [batch, keys, *v.shape[2:]])
    terms = [b.precise(attention_bias)] if attention_bias else []
    if key_padding_mask:
        zero, low = (b.scalar(number, precise_dtype(dtype)) for number in (0, mask_filter_value))
        terms.append(where(b, _visible(b, key_padding_mask, batch, queries, keys), zero, low))
    total = b.broadcastable(add(b, *terms), [batch, heads, queries, keys]) if terms else None
    causal = "BottomRight" if unidirectional == 1 else None
    if causal:
        new = keys - (past_key.shape[2] if past_key else 0)
        rule = "with `unidirectional`, %d queries cannot have %d new keys"
        b.require(tir.op.any(queries == 1, queries == new), rule, queries, new)
    result = b.call(op.nn.attention, q, k, v, total, scale=scale or None, causal_mask=causal)
    return [b.cast(x, dtype) for x in (joined_heads(b, result), *present)]


def _visible(b: Builder, mask: Value, batch: PrimExpr, queries: PrimExpr, keys: PrimExpr) -> Value:
    """Which keys count, from each sequence's bounds or from a flag for each key."""
    if mask.rank == 1:
        count, rule = mask.shape[0], "a mask of %d bounds does not fit a batch of %d"
        fits = (count == n for n in (batch, batch * 2, batch * 3 + 2))
        b.require(tir.op.any(*fits), rule, count, batch)
        return b.kernel(_between, mask, batch, keys)
    if mask.rank > 3:
        raise UnsupportedError(f"a mask of the shape {shown(mask.shape)} is not supported")
    rows = [queries] if mask.rank == 3 else []
    flags = b.conform(mask, [batch, *rows, keys])
    flags = b.reshape(flags, [batch, ONE, *(rows or [ONE]), keys])
    return b.call(op.greater, flags, b.scalar(0, mask.dtype))


def _between(bounds: te.Tensor, batch: PrimExpr, keys: PrimExpr) -> te.Tensor:
    """The bounds start with where each sequence ends. If as many follow, they are its starts."""

    def element(i: Index) -> PrimExpr:
        has_starts = bounds.shape[0] == batch * 2
        start = tir.op.if_then_else(has_starts, bounds(batch + i[0]).astype(INT64), ZERO)
        return tir.op.all(i[3] >= start, i[3] < bounds(i[0]).astype(INT64))

    return te.tabulate([batch, ONE, ONE, keys], element, "visible")
