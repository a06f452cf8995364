"""Scaled dot-product attention."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from treadle import tir
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import cast, precise
from treadle.te.topi.nn.normalization import softmax
from treadle.te.topi.options import require_option
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr, op


@dataclass(frozen=True)
class Mask:
    """If causal, a query sees the key at its own position and those before: `window_size` at most.

    The positions line up at the start ("TopLeft") or at the end ("BottomRight").
    """

    causal_mask: str | None
    window_size: int | None

    def __post_init__(self) -> None:
        require_option("causal_mask", self.causal_mask, [None, "TopLeft", "BottomRight"])
        if self.window_size is not None and (self.causal_mask is None or self.window_size < 1):
            raise BadValueError(
                f"`window_size` must be positive and have a `causal_mask`, but they are "
                f"{self.window_size} and {self.causal_mask}"
            )

    def own_key(self, row: PrimExpr, queries: PrimExpr, keys: PrimExpr) -> PrimExpr:
        return row + (keys - queries) if self.causal_mask == "BottomRight" else row

    def applied(
        self, score: PrimExpr, row: PrimExpr, column: PrimExpr, queries: PrimExpr, keys: PrimExpr
    ) -> PrimExpr:
        if self.causal_mask is None:
            return score
        age = self.own_key(row, queries, keys) - column
        seen = op.all(age >= 0, self.window_size is None or age < self.window_size)
        return tir.Select(seen, score, tir.const(-inf, score.dtype))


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
    """`softmax(query · key × scale + bias) · value`, over the keys that a `Mask` shows."""
    mask = Mask(causal_mask, window_size)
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
        return mask.applied(result, i[2], i[3], queries, keys)

    weights = softmax(tabulate(grid, score, "attention_score"))

    def mixed(i: Index) -> PrimExpr:
        b, row, h, feature = i
        term = weights(b, h, row, k) * precise(value(b, k, h // sharing, feature))
        return reduction.sum(term, k)  # type: ignore[no-any-return]

    result = tabulate(shape, mixed, "attention")
    return result if result.dtype is query.dtype else cast(result, query.dtype)
