"""Products of matrices and tensors, and attention. Each stays whole, to reach its own kernel."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters

from treadle.dtype import DataType
from treadle.frontend.building.arithmetic import add, multiply
from treadle.frontend.building.arrangement import transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.products import HEADS_AND_POSITIONS, attend, mask_as_bias, matmul
from treadle.frontend.building.values import Value
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.activations import dropout
from treadle.frontend.torch.operators.elementwise import scaled
from treadle.frontend.torch.operators.shapes import flatten, unsqueeze, with_rank
from treadle.frontend.torch.registry import Operand, converts
from treadle.relax import op
from treadle.te.topi.shapes import ONE, Shape, is_constant, size

converts("matmul linalg_matmul mm bmm mv dot")(matmul)
converts("outer")(lambda b, x, y: multiply(b, unsqueeze(b, x, 1), b.cast(y, x.dtype)))


@converts("linear")
def linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(b, x, transpose(b, weight))
    return product if bias is None else add(b, product, bias)


@converts("addmm baddbmm addmv")
def add_product(
    b: Builder, bias: Value, x: Value, y: Value, *, beta: Operand, alpha: Operand, dtype: DataType
) -> Value:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    product = as_tensor(b, scaled(b, matmul(b, x, y), alpha, dtype))
    if isinstance(beta, int | float) and beta == 0:
        return product
    return add(b, product, as_tensor(b, scaled(b, bias, beta, dtype)))


@converts("einsum")
def einsum(b: Builder, equation: str, operands: Sequence[Value], *, dtype: DataType) -> Value:
    return b.call(op.einsum, [b.cast(x, dtype) for x in operands], equation.replace(" ", ""))


@converts("bilinear")
def bilinear(b: Builder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    halves = linear(b, y, flatten(b, weight, 0, 1), None)
    halves = b.reshape(halves, [*y.shape[:-1], *weight.shape[:2]])
    product = flatten(b, matmul(b, halves, unsqueeze(b, x, -1)), -2, -1)
    return product if bias is None else add(b, product, bias)


@converts("_trilinear")
def trilinear(
    b: Builder,
    x: Value,
    y: Value,
    z: Value,
    lacks_x: Sequence[int],
    lacks_y: Sequence[int],
    lacks_z: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int,
) -> Value:
    """What `bilinear` decomposes into: a product of three, each of which lacks some axes."""
    letters = ascii_letters[: x.rank + len(lacks_x)]

    def without(axes: Sequence[int]) -> str:
        return "".join(letter for letter in letters if letter not in {letters[n] for n in axes})

    inputs = ",".join(map(without, [lacks_x, lacks_y, lacks_z]))
    return b.call(op.einsum, [x, y, z], f"{inputs}->{without(summed)}")


@converts("scaled_dot_product_attention")
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropped: float,
    is_causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool = False,
    corner: str = "TopLeft",
) -> Value:
    """The operands are (..., head, position, feature), and all before the head is one batch."""
    rank = max(x.rank for x in (query, key, value))
    q, k, v = (with_rank(b, x, max(rank, 4)) for x in (dropout(b, query, dropped), key, value))
    batch = b.broadcast([x.shape[:-3] for x in (q, k, v)])
    [shared] = b.broadcast([x.shape[-3:-2] for x in (k, v)])
    heads = shared if is_constant(q.shape[-3], 1) else q.shape[-3]
    if not isinstance(scale, int | float | None):
        q, scale = as_tensor(b, scaled(b, q, scale, q.dtype)), 1

    def batched(x: Value, inner: Shape) -> Value:
        return b.reshape(b.stretch(x, [*batch, *inner]), [size(batch), *inner])

    bias = mask and with_rank(b, mask_as_bias(b, mask, q.dtype), q.rank)
    if bias is not None:
        bias = b.broadcastable(bias, [*batch, heads, q.shape[-2], k.shape[-2]])
        is_shared = all(is_constant(extent, 1) for extent in bias.shape[:-3])
        inner = bias.shape[-3:]
        bias = b.reshape(bias, [ONE, *inner]) if is_shared else batched(bias, inner)
    q, k, v = (
        transpose(b, batched(x, [count, *x.shape[-2:]]), HEADS_AND_POSITIONS)
        for x, count in ((q, heads), (k, shared), (v, shared))
    )
    result = attend(b, q, k, v, bias, scale=scale, causal_mask=corner if is_causal else None)
    result = transpose(b, result, HEADS_AND_POSITIONS)
    return b.reshape(result, [*batch, *result.shape[1:]][-rank:])


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropped: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value]:
    """Its second result is for gradients."""
    return [attention(b, query, key, value, attn_mask, dropped, is_causal, scale=scale)]


@converts("_scaled_dot_product_flash_attention")
def flash_attention_for_cuda(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropped: float,
    is_causal: bool,
    *,
    scale: Operand | None,
) -> list[Value]:
    """This one alone lines a causal mask up with the last query and the last key."""
    operands = query, key, value, None
    return [attention(b, *operands, dropped, is_causal, scale=scale, corner="BottomRight")]


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention_for_cuda(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    keeps_sums: bool,
    dropped: float,
    is_causal: bool,
    *,
    scale: Operand | None,
) -> list[Value]:
    """The sums and its other results are for gradients."""
    return [attention(b, query, key, value, bias, dropped, is_causal, scale=scale)]
