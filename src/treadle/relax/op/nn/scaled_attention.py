"""Scaled dot-product attention."""

from __future__ import annotations

from math import inf

from treadle import te, tir
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, Precision, define
from treadle.relax.op.factors import Labels, Leading, aligned
from treadle.relax.op.inference import (
    common_dtype,
    require_float,
    require_integer,
    require_rank,
    tensor,
)
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.nn.scaled_attention import Mask, attention_shape, ragged_attention_shape


@node("relax.nn.attention")
class Attention(Operator):
    """`softmax(query · key × scale + bias) · value`, on (batch, position, head, feature).

    `scale` defaults to one over the root of the number of features. `bias` broadcasts to (batch,
    head, query, key). `causal_mask` is "TopLeft" or "BottomRight", and `window_size` limits it.
    """

    scale: float | None = None
    causal_mask: str | None = None
    window_size: int | None = None

    precision = Precision.HALF

    def infer(
        self,
        query: TensorStructInfo,
        key: TensorStructInfo,
        value: TensorStructInfo,
        bias: TensorStructInfo | None = None,
    ) -> StructInfo:
        Mask(self.causal_mask, self.window_size)
        require_float(query, "query")
        dtype = common_dtype(query=query, key=key, value=value)
        for name, x in ("query", query), ("key", key), ("value", value):
            require_rank(x, 4, name)
        operands = [x for x in (query, key, value, bias) if x is not None]
        known = [x.extents for x in operands if x.extents is not None]
        shape = attention_shape(*known)[0] if len(known) == len(operands) else 4
        return tensor(shape, dtype, *operands)

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, bias: te.Tensor | None = None
    ) -> te.Tensor:
        return topi.nn.attention(query, key, value, bias, **dict(self.items()))

    def weights(self, scores: Term) -> Term:
        return scores.softmax()

    def gradient(
        self, g: Term, y: Term, query: Term, key: Term, value: Term, *bias: Term
    ) -> Partials:
        (batch, queries, heads, depth), (_, keys, groups, _) = query.shape, key.shape
        sharing = shapes.ONE if shapes.equal(heads, groups) else shapes.simplified(heads // groups)

        def by_head(x: Term, count: tir.PrimExpr) -> Term:
            return x.precise().swapped(1, 2).reshape([batch, groups, count, x.shape[1], x.shape[3]])

        def by_position(x: Term, like: Term) -> Term:
            return x.reshape(like.swapped(1, 2).shape).swapped(1, 2)

        q, g = by_head(query, sharing), by_head(g, sharing)
        k, v = by_head(key, shapes.ONE), by_head(value, shapes.ONE)
        scale = q.full_like(q.like(depth)).rsqrt() if self.scale is None else self.scale
        products = (q * scale).matmul(k.swapped())
        scores = products.reshape([batch, heads, queries, keys])
        scores = scores + bias[0].astype(q.dtype) if bias else scores
        if self.causal_mask is not None:
            own = Mask(self.causal_mask, self.window_size).own_key(shapes.ZERO, queries, keys)
            seen = call("ones", [queries, keys], "bool").tril(own)
            seen = seen.triu(own - (self.window_size - 1)) if self.window_size else seen
            scores = scores.where(seen, -inf)
        weights, for_weights = self.weights(scores).reshape(products.shape), g.matmul(v.swapped())
        for_scores = weights * (for_weights - (for_weights * weights).sum([-1], True))
        return [
            by_position(for_scores.matmul(k) * scale, query),
            by_position(for_scores.swapped().matmul(q * scale).sum([2]), key),
            by_position(weights.swapped().matmul(g).sum([2]), value),
            for_scores.reshape(scores.shape),
        ]

    def factors(self, result: shapes.Shape, *operands: shapes.Shape) -> Labels:
        """The batch; heads, in groups that share keys; queries, unless their positions matter."""
        _, key, value, *bias = operands
        heads, queries = Leading(2), 1 if self.causal_mask is None else None
        return [
            [0, queries, heads, None],
            *(aligned(shape, [0, None, heads, None]) for shape in (key, value)),
            *(aligned(shape, [0, heads, queries, None]) for shape in bias),
        ]


@node("relax.treadle.safe_attention")
class SafeAttention(Attention):
    """Attention as PyTorch and ONNX define it: a query that may see no key gives zeros."""

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, bias: te.Tensor | None = None
    ) -> te.Tensor:
        return topi.nn.attention(query, key, value, bias, **dict(self.items()), is_safe=True)

    def weights(self, scores: Term) -> Term:
        return scores.softmax().where(scores.max([-1], True).not_equal(-inf), 0)


@node("relax.nn.attention_var_len")
class AttentionVarLen(Operator):
    """`Attention` within each of several sequences that lie end to end in a batch of one.

    `seqstart_q` and `seqstart_k` say where each starts, and last where the last one ends. The
    greatest lengths are hints, which the lowering does not need.
    """

    scale: float | None = None
    causal_mask: str | None = None
    window_size: int | None = None

    def infer(
        self,
        queries: TensorStructInfo,
        keys: TensorStructInfo,
        values: TensorStructInfo,
        seqstart_q: TensorStructInfo,
        max_seqlen_q: TensorStructInfo,
        seqstart_k: TensorStructInfo,
        max_seqlen_k: TensorStructInfo,
    ) -> StructInfo:
        require_integer(seqstart_q, "seqstart_q")
        require_integer(seqstart_k, "seqstart_k")
        operands = queries, keys, values, seqstart_q, seqstart_k
        known = [x.extents for x in operands if x.extents is not None]
        if len(known) == len(operands):
            ragged_attention_shape(*known)
        return Attention(**dict(self.items())).infer(queries, keys, values)

    def lower(self, *operands: te.Tensor) -> te.Tensor:
        query, key, value, query_starts, _, key_starts, _ = operands
        starts = query_starts, key_starts
        return topi.nn.attention_var_len(query, key, value, *starts, **dict(self.items()))


attention = attention_bias = define(Attention)
safe_attention = define(SafeAttention)
_attention_var_len = define(AttentionVarLen)


def attention_var_len(
    queries: Expr,
    keys: Expr,
    values: Expr,
    seqstart_q: Expr,
    max_seqlen_q: Expr,
    seqstart_k: Expr | None = None,
    max_seqlen_k: Expr | None = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: int | None = None,
) -> Call:
    """See `AttentionVarLen`. By default the keys are divided as the queries are."""
    starts = seqstart_q if seqstart_k is None else seqstart_k
    longest = max_seqlen_q if max_seqlen_k is None else max_seqlen_k
    division = seqstart_q, max_seqlen_q, starts, longest
    return _attention_var_len(queries, keys, values, *division, scale, causal_mask, window_size)
