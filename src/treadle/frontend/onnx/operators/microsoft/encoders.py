"""The operators that the optimiser puts into BERT and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from treadle.dtype import BOOL, INT32, INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.arithmetic import add, multiply, where
from treadle.frontend.building.arrangement import concat, parts_of, positions, quotient, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import gather
from treadle.frontend.building.products import HEADS_AND_POSITIONS, matmul
from treadle.frontend.building.values import Value
from treadle.frontend.onnx.operators.activations import gelu
from treadle.frontend.onnx.operators.attention import joined_heads, with_heads
from treadle.frontend.onnx.operators.normalizations import layer_norm
from treadle.frontend.onnx.registry import MICROSOFT, converts
from treadle.relax import op
from treadle.te.topi.shapes import ONE, shown, size, wide
from treadle.tir import PrimExpr

converts("Gelu", domain=MICROSOFT)(lambda b, x: gelu(b, x))


@converts("BiasGelu", domain=MICROSOFT)
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return gelu(b, add(b, x, bias))


@converts("FastGelu", domain=MICROSOFT)
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, add(b, x, bias) if bias else x, "tanh")


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(b: Builder, x: Value, alpha: float = 1.702) -> Value:
    return multiply(b, x, b.call(op.sigmoid, multiply(b, x, b.scalar(alpha, x.dtype))))


@converts("SkipLayerNormalization", domain=MICROSOFT)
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
    terms = [gather(b, word_embedding, input_ids), gather(b, position_embedding, places)]
    if segment_ids and segment_embedding:
        terms.append(gather(b, segment_embedding, segment_ids))
    total = add(b, *terms)
    if mask is None:
        lengths = b.stretch(b.scalar(0, INT32), [batch])
    else:
        lengths = b.call(op.sum, b.cast(b.cast(mask, BOOL), INT32), [1])
    return [layer_norm(b, total, gamma, beta, epsilon=epsilon)[0], lengths, total]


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
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    if past is not None:
        raise UnsupportedError("`past` is not supported")
    product = matmul(b, x, weights)
    width = product.extents(3, "the input")[2]
    if qkv_hidden_sizes and len(qkv_hidden_sizes) != 3:
        raise BadValueError(f"`qkv_hidden_sizes` must have 3 values, not {qkv_hidden_sizes}")
    widths = wide(qkv_hidden_sizes or ()) or [quotient(b, width, 3, "the width")] * 3
    query, key, value = parts_of(b, add(b, product, bias) if bias else product, 2, widths)
    return multi_head_attention(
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
    )[0]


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
    terms = [attention_bias] if attention_bias else []
    if key_padding_mask:
        zero, low = (b.scalar(number, q.dtype) for number in (0, mask_filter_value))
        terms.append(where(b, _visible(b, key_padding_mask, batch, queries, keys), zero, low))
    total = b.broadcastable(add(b, *terms), [batch, heads, queries, keys]) if terms else None
    causal = "BottomRight" if unidirectional else None
    if unidirectional:
        past = past_key.shape[2] if past_key else 0
        b.require_equal(keys - past, queries, "with `unidirectional`, the number of new keys")
    result = b.call(op.nn.attention, q, k, v, total, scale=scale or None, causal_mask=causal)
    return [joined_heads(b, result), *present]


def _visible(b: Builder, mask: Value, batch: PrimExpr, queries: PrimExpr, keys: PrimExpr) -> Value:
    """Which keys count, from each sequence's length or from a flag for each key."""
    if mask.rank == 1:
        counts = b.reshape(b.conform(mask, [batch]), [batch, ONE, ONE, ONE])
        return b.call(op.less, positions(b, keys), b.cast(counts, INT64))
    if mask.rank > 3:
        raise UnsupportedError(f"a mask of the shape {shown(mask.shape)} is not supported")
    rows = [queries] if mask.rank == 3 else []
    flags = b.conform(mask, [batch, *rows, keys])
    return b.cast(b.reshape(flags, [batch, ONE, *(rows or [ONE]), keys]), BOOL)
