"""The fused operators that `nn.MultiheadAttention` and an encoder's layer become at inference."""

from __future__ import annotations

from treadle import tir
from treadle.dtype import BOOL
from treadle.frontend.building.arithmetic import add, multiply, where
from treadle.frontend.building.arrangement import parts_of, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.products import HEADS_AND_POSITIONS, attend, matmul
from treadle.frontend.building.values import Value
from treadle.frontend.torch.operators.normalizations import layer_norm
from treadle.frontend.torch.operators.products import linear
from treadle.frontend.torch.operators.shapes import with_rank
from treadle.frontend.torch.registry import converts
from treadle.relax import op
from treadle.te.topi.shapes import ONE

_OF_KEYS = 1
"""The type of a mask that has a row for each sequence of the batch."""


def _bias(b: Builder, mask: Value, mask_type: int | None, like: Value) -> Value:
    """These kernels hide a key wherever the mask is not zero, even if it holds floats."""
    if mask_type == _OF_KEYS and mask.rank == 2:
        mask = b.reshape(mask, [mask.shape[0], ONE, ONE, mask.shape[1]])
    hidden, shown = b.scalar(-float("inf"), like.dtype), b.scalar(0, like.dtype)
    return where(b, b.cast(with_rank(b, mask, 4), BOOL), hidden, shown)


@converts("_native_multi_head_attention")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    weight: Value,
    shift: Value,
    out_weight: Value,
    out_shift: Value,
    mask: Value | None,
    gives_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> list[Value]:
    """The operands are (batch, position, feature). A query that sees no key gives NaN."""
    thirds = (parts_of(b, x, 0, [tir.index(width)] * 3) for x in (weight, shift))
    q, k, v = (
        b.reshape(linear(b, x, *third), [*x.shape[:2], tir.index(heads), tir.index(width // heads)])
        for x, *third in zip((query, key, value), *thirds, strict=True)
    )
    bias = mask and _bias(b, mask, mask_type, q)
    bias = bias and b.broadcastable(bias, [q.shape[0], q.shape[2], q.shape[1], k.shape[1]])
    mixed = b.reshape(attend(b, q, k, v, bias, may_be_blind=False), query.shape)
    results = [linear(b, mixed, out_weight, out_shift)]
    if gives_weights:
        scores = matmul(b, transpose(b, q, HEADS_AND_POSITIONS), transpose(b, k, [0, 2, 3, 1]))
        scores = multiply(b, scores, b.scalar((width // heads) ** -0.5, scores.dtype))
        weights = b.call(op.nn.softmax, add(b, scores, bias) if bias else scores, -1)
        results.append(b.call(op.mean, weights, [1]) if averages else weights)
    return results


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(
    b: Builder,
    x: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_shift: Value,
    out_weight: Value,
    out_shift: Value,
    uses_gelu: bool,
    is_norm_first: bool,
    epsilon: float,
    first_scale: Value,
    first_shift: Value,
    second_scale: Value,
    second_shift: Value,
    up_weight: Value,
    up_shift: Value,
    down_weight: Value,
    down_shift: Value,
    mask: Value | None,
    mask_type: int | None,
) -> Value:
    def attention(y: Value) -> Value:
        weights = qkv_weight, qkv_shift, out_weight, out_shift
        return multi_head_attention(
            b, y, y, y, width, heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(y: Value) -> Value:
        y = b.call(op.nn.gelu if uses_gelu else op.nn.relu, linear(b, y, up_weight, up_shift))
        return linear(b, b.cast(y, x.dtype), down_weight, down_shift)

    blocks = (attention, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in blocks:
        y = layer_norm(b, x, [width], scale, shift, epsilon) if is_norm_first else x
        x = add(b, x, b.cast(block(y), x.dtype))
        x = x if is_norm_first else layer_norm(b, x, [width], scale, shift, epsilon)
    return x
