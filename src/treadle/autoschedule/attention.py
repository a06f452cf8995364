"""Attention in tiles of queries, with the queries along the lanes of a vector.

Keys and values are then read where they lie, one broadcast element at a time, and the softmax
runs down each lane with no horizontal step. Each tile is scheduled as one task, so the matrix of
scores never exists whole.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle import te, tir
from treadle.ir.node import node
from treadle.lowering.elementary import DECAY
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.reduction import lowest
from treadle.te.topi import shapes
from treadle.te.topi.nn.scaled_attention import Mask
from treadle.te.topi.shapes import Index
from treadle.tir import PrimExpr, op

_greatest = te.comm_reducer(lambda a, b: tir.Select(b > a, b, a), lowest, "greatest")
"""A maximum that passes over NaN, which is cheaper. A score of NaN still has a weight of NaN."""


@node("relax.treadle.tiled_attention")
class TiledAttention(Operator):
    """`nn.attention` whose `bias` comes as (batch, head, key, query)."""

    scale: float
    width: int
    causal_mask: str | None = None
    window_size: int | None = None

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE

    def infer(
        self,
        query: TensorStructInfo,
        key: TensorStructInfo,
        value: TensorStructInfo,
        bias: TensorStructInfo | None = None,
    ) -> StructInfo:
        return tensor([*(query.extents or ())[:3], *(value.extents or ())[3:]], query.dtype, query)

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, bias: te.Tensor | None = None
    ) -> te.Tensor:
        (batch, queries, heads, depth), keys, features = query.shape, key.shape[1], value.shape[3]
        tiles, lanes = [batch, heads, op.ceildiv(queries, self.width)], tir.index(self.width)
        sharing = shapes.ONE if shapes.equal(heads, key.shape[2]) else heads // key.shape[2]
        zero = tir.const(0, query.dtype)

        def at_query(i: Index, element: PrimExpr) -> PrimExpr:
            """The last tile may reach past the last query."""
            return op.if_then_else(position(i) < queries, element, zero)

        def position(i: Index) -> PrimExpr:
            return i[2] * self.width + i[-1]

        def scaled(i: Index) -> PrimExpr:
            return at_query(i, query(i[0], position(i), i[1], i[3])) * tir.const(
                self.scale, query.dtype
            )

        def product(i: Index) -> PrimExpr:
            d = te.reduce_axis((0, depth), "d")
            return te.sum(key(i[0], i[3], i[1] // sharing, d) * columns(*i[:3], d, i[4]), d)  # type: ignore[no-any-return]

        def biased(i: Index) -> PrimExpr:
            if bias is None:
                return products(*i)
            where = [i[0], i[1], i[3], position(i)]
            term = bias(*shapes.broadcast_index(bias.shape, [batch, heads, keys, queries], where))
            return products(*i) + (
                term if shapes.is_constant(bias.shape[3], 1) else at_query(i, term)
            )

        def score(i: Index) -> PrimExpr:
            mask = Mask(self.causal_mask, self.window_size)
            return mask.applied(biased(i), position(i), i[3], queries, keys)

        def over_keys(reducer: Callable[..., PrimExpr], source: te.Tensor, name: str) -> te.Tensor:
            k = te.reduce_axis((0, keys), "k")
            return te.tabulate([*tiles, lanes], lambda i: reducer(source(*i[:3], k, i[3]), k), name)

        def mixed(i: Index) -> PrimExpr:
            k = te.reduce_axis((0, keys), "k")
            return te.sum(value(i[0], k, i[1] // sharing, i[3]) * weights(*i[:3], k, i[4]), k)  # type: ignore[no-any-return]

        def result(i: Index) -> PrimExpr:
            return normalised(i[0], i[2], i[1] // self.width, i[3], i[1] % self.width)

        grid, narrow = [*tiles, keys, lanes], [*tiles, features, lanes]
        columns = te.tabulate([*tiles, depth, lanes], scaled, "queries")
        products = te.tabulate(grid, product, "products")
        is_plain = bias is None and self.causal_mask is None
        scores = products if is_plain else te.tabulate(grid, score, "scores")
        peak = over_keys(_greatest, scores, "peak")
        weights = te.tabulate(
            grid,
            lambda i: tir.builtin.call_intrin(query.dtype, DECAY, scores(*i) - peak(*i[:3], i[4])),
            "weights",
        )
        total = over_keys(te.sum, weights, "total")
        # The total is at least one, the peak's own weight, unless there are no keys at all.
        share = te.tabulate(total.shape, lambda i: 1.0 / op.maximum(total(*i), 1.0), "share")
        sums = te.tabulate(narrow, mixed, "mixed")
        normalised = te.tabulate(narrow, lambda i: sums(*i) * share(*i[:3], i[4]), "normalised")
        return te.tabulate([batch, queries, heads, features], result, "attention")


define(TiledAttention)
