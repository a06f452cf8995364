"""The operators of ONNX Runtime's own domain that its optimiser puts into BERT and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from treadle import tir
from treadle.dtype import BOOL, INT32
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.arithmetic import add, where
from treadle.frontend.building.arrangement import parts_of, positions, quotient
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import gather
from treadle.frontend.building.products import matmul
from treadle.frontend.building.values import Value
from treadle.frontend.onnx.operators.activations import gelu
from treadle.frontend.onnx.operators.attention import joined_heads, with_heads
from treadle.frontend.onnx.operators.normalizations import layer_norm
from treadle.frontend.onnx.registry import MICROSOFT, converts
from treadle.relax import op
from treadle.te.topi.shapes import ONE, shown, wide

converts("Gelu", domain=MICROSOFT)(lambda b, x: gelu(b, x))


@converts("BiasGelu", domain=MICROSOFT)
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return gelu(b, add(b, x, bias))


@converts("FastGelu", domain=MICROSOFT)
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, add(b, x, bias) if bias else x, "tanh")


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
    (batch, length, width), heads = product.extents(3, "the input"), tir.index(num_heads)
    if qkv_hidden_sizes and len(qkv_hidden_sizes) != 3:
        raise BadValueError(f"`qkv_hidden_sizes` must have 3 values, not {qkv_hidden_sizes}")
    widths = wide(qkv_hidden_sizes or ()) or [quotient(b, width, 3, "the width")] * 3
    parts = parts_of(b, add(b, product, bias) if bias else product, 2, widths)
    terms = [attention_bias] if attention_bias else []
    if mask_index:
        zero, low = (b.scalar(number, x.dtype) for number in (0, mask_filter_value))
        terms.append(where(b, _visible(b, mask_index, batch, length), zero, low))
    total = b.broadcastable(add(b, *terms), [batch, heads, length, length]) if terms else None
    result = b.call(
        op.nn.attention,
        *(with_heads(b, part, num_heads) for part in parts),
        total,
        scale=scale or None,
        causal_mask="TopLeft" if unidirectional else None,
    )
    return joined_heads(b, result)


def _visible(b: Builder, mask: Value, batch: tir.PrimExpr, length: tir.PrimExpr) -> Value:
    """Which keys count, from each sequence's length or from a flag for each key."""
    if mask.rank == 1:
        counts = b.reshape(b.conform(mask, [batch]), [batch, ONE, ONE, ONE])
        return b.call(op.less, positions(b, length), counts)
    if mask.rank > 3:
        raise UnsupportedError(f"a mask of the shape {shown(mask.shape)} is not supported")
    rows = ONE if mask.rank == 2 else length
    flags = b.conform(mask, [batch, *[length] * (mask.rank - 1)])
    return b.cast(b.reshape(flags, [batch, ONE, rows, length]), BOOL)
