"""Attention with no cache, as a PrimFunc. MLC LLM's encoders ask for it by TVM's private name."""

from __future__ import annotations

import math
from typing import Any

from treadle import te, tir
from treadle.dtype import INT64
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.nn.scaled_attention import Mask
from treadle.te.topi.shapes import Index
from treadle.tir.math import exp, log2


def sequence_prefill(
    h_kv: int,
    h_q: int,
    d: int,
    dtype: str,
    target: Any,
    causal: int = 0,
    sm_scale: float | None = None,
) -> tir.PrimFunc:
    """The kernel takes queries, keys and values as (batch, token, head, feature), on any target.

    It gives the result, and the base-2 logarithm of each softmax's denominator.
    """
    batch, queries, keys = (tir.SizeVar(name, INT64) for name in ("batch", "queries", "keys"))
    query = te.placeholder([batch, queries, h_q, d], dtype, "query")
    key, value = (te.placeholder([batch, keys, h_kv, d], dtype, name) for name in ("key", "value"))
    mask, group = Mask("BottomRight" if causal else None, None), h_q // h_kv
    scale = d**-0.5 if sm_scale is None else sm_scale
    rows, f, k = query.shape[:3], te.reduce_axis((0, query.shape[3])), te.reduce_axis((0, keys))

    def product(i: Index) -> Any:
        return te.sum(precise(query(*i[:3], f)) * precise(key(i[0], i[3], i[2] // group, f)), f)

    def score(i: Index) -> tir.PrimExpr:
        return mask.applied(products(*i) * scale, i[1], i[3], queries, keys)

    def mixed(i: Index) -> Any:
        return te.sum(weights(*i[:3], k) * precise(value(i[0], k, i[2] // group, i[3])), k)

    products = te.tabulate([*rows, keys], product, "products")
    scores = te.tabulate(products.shape, score, "scores")
    peak = te.tabulate(rows, lambda i: te.max(scores(*i, k), k), "peak")
    weights = te.tabulate(scores.shape, lambda i: exp(scores(*i) - peak(*i[:3])), "weights")
    total = te.tabulate(rows, lambda i: te.sum(weights(*i, k), k), "total")
    sums = te.tabulate(query.shape, mixed, "sums")
    result = te.tabulate(query.shape, lambda i: sums(*i) / total(*i[:3]), "attention")
    lse = te.tabulate(rows, lambda i: peak(*i) / math.log(2) + log2(total(*i)), "lse")
    outputs = (converted(x, query.dtype) for x in (result, lse))
    return te.create_prim_func([query, key, value, *outputs]).without_attr("global_symbol")
