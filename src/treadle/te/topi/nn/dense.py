"""Layers that are made of matrix products."""

from __future__ import annotations

from math import inf

from treadle import tir
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import linear_algebra, shapes
from treadle.te.topi.elementwise import add, cast, precise
from treadle.te.topi.nn.normalization import softmax
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr, op

CAUSAL_MASKS = (None, "TopLeft", "BottomRight")


def matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    product = linear_algebra.matmul(tensor_a, tensor_b, transpose_a, transpose_b, out_dtype)
    return product if bias is None else add(product, bias)


def dense(
    data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None
) -> Tensor:
    return matmul(data, weight, bias, out_dtype, transpose_b=True)


def attention_shape(
    query: Shape, key: Shape, value: Shape, bias: Shape = ()
) -> tuple[list[PrimExpr], Checks]:
    """The operands are (batch, position, head, feature). Heads of the query may share a key."""
    ranks = [len(query), len(key), len(value)]
    if ranks != [4, 4, 4]:
        raise BadValueError(f"the query, key and value must have four axes each, not {ranks}")
    batch, queries, heads, depth = query
    message = "%d heads of the query cannot share %d heads of the key"
    return [batch, queries, heads, value[3]], [
        *shapes.require_shape(key, [batch, *key[1:3], depth], "key"),
        *shapes.require_shape(value, [*key[:3], value[3]], "value"),
        *shapes.require(heads % key[2] == 0, message, heads, key[2]),
        *shapes.require_broadcast(bias, [batch, heads, queries, key[1]]),
    ]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: int | None = None,
) -> Tensor:
    """`softmax(query · key × scale + bias) · value`.

    Under a causal mask a query sees the key at its own position, and those before it: in all,
    `window_size` at most. The positions line up at the start ("TopLeft") or at the end.
    """
    shape, checks = attention_shape(query.shape, key.shape, value.shape, bias.shape if bias else ())
    (batch, queries, heads, depth), keys = query.shape, key.shape[1]
    sharing = shapes.ONE if shapes.equal(heads, key.shape[2]) else heads // key.shape[2]
    grid = [batch, heads, queries, keys]
    d, k = reduction.reduce_axis((0, depth), "d"), reduction.reduce_axis((0, keys), "k")

    def product(i: Index) -> PrimExpr:
        b, h, row, column = i
        term = precise(query(b, row, h, d)) * precise(key(b, column, h // sharing, d))
        return reduction.sum(term, d)  # type: ignore[no-any-return]

    products = tabulate(grid, product, "attention_product", checks)
    factor = tir.math.rsqrt(depth.astype(products.dtype)) if scale is None else scale

    def score(i: Index) -> PrimExpr:
        result = products(*i) * factor
        if bias is not None:
            result += bias(*shapes.broadcast_index(bias.shape, grid, i)).astype(result.dtype)
        if causal_mask is None:
            return result
        age = i[2] + (keys - queries if causal_mask == "BottomRight" else 0) - i[3]
        seen = op.all(age >= 0, window_size is None or age < window_size)
        return tir.Select(seen, result, tir.const(-inf, result.dtype))

    weights = softmax(tabulate(grid, score, "attention_score"))

    def mixed(i: Index) -> PrimExpr:
        b, row, h, feature = i
        term = weights(b, h, row, k) * precise(value(b, k, h // sharing, feature))
        return reduction.sum(term, k)  # type: ignore[no-any-return]

    result = tabulate(shape, mixed, "attention")
    return result if result.dtype is query.dtype else cast(result, query.dtype)
