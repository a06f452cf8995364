"""Scaled dot-product attention: `softmax(scale * q @ k + bias) @ v`, with any transposes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from treadle import te, tir
from treadle.arith.facts import same_extents
from treadle.ir.node import node
from treadle.passes.peephole import (
    VIEW,
    Graph,
    Rules,
    dtype_of,
    extents,
    name_of,
    scalar,
)
from treadle.passes.rules.algebra import Product, either_order
from treadle.passes.rules.identities import permutation, reshaped
from treadle.relax import op
from treadle.relax.expr import Call, Constant, Expr
from treadle.relax.op.definition import define
from treadle.relax.op.nn.scaled_attention import Attention
from treadle.te.topi.shapes import Index

_MAX_BIASES = 3
_HEADS_INSIDE = [0, 2, 1, 3]
"""Between [batch, heads, seq, dim], as matmuls want it, and [batch, seq, heads, dim]."""


@node("relax.treadle.guarded_attention")
class GuardedAttention(Attention):
    """Attention in which weights of NaN count as zero, as a wholly masked row's do in PyTorch.

    Such a row is zero, or NaN in a column where `value` is not finite: only there can another be.
    """

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, bias: te.Tensor | None = None
    ) -> te.Tensor:
        plain, k = super().lower(query, key, value, bias), te.reduce_axis((0, key.shape[1]), "k")
        sharing = query.shape[2] // key.shape[2]
        weightless = te.tabulate(
            [value.shape[0], *value.shape[2:]],
            lambda i: te.sum(value(i[0], k, i[1], i[2]) * 0.0, k),
            "weightless",
        )

        def element(i: Index) -> tir.PrimExpr:
            other = weightless(i[0], i[2] // sharing, i[3])
            return tir.Select(tir.math.isnan(plain(*i)), other, plain(*i))

        return te.tabulate(plain.shape, element, "guarded")


guarded_attention = define(GuardedAttention)


@dataclass(frozen=True)
class _Scores:
    product: Call
    scale: float
    biases: list[Expr]


def _attention(graph: Graph, call: Call) -> Expr | None:
    weights, value = call.args
    guarded = _with_nan_as_zero(graph, weights)
    softmax = graph.producer(guarded or weights, "nn.softmax")
    rank, dtype = len(extents(call)), dtype_of(call)
    if softmax is None or softmax.attrs is None or rank not in (3, 4) or not dtype.is_float:
        return None
    scores = _scores(graph, softmax.args[0], _MAX_BIASES)
    if scores is None or softmax.attrs["axis"] not in (-1, rank - 1):
        return None
    query, key = scores.product.args
    shape = extents(scores.product)
    for operand in (query, key, value):
        if dtype_of(operand) != dtype or not same_extents(
            extents(operand)[:-2], extents(call)[:-2]
        ):
            return None
    if dtype_of(softmax) != dtype or not same_extents(extents(softmax), shape):
        return None
    if not graph.encloses(call, [query, key, value, *scores.biases]):
        return None

    query, query_scale = _unscaled(graph, query, [*range(rank)])
    key, key_scale = _unscaled(graph, key, [*range(rank - 2), rank - 1, rank - 2])
    scale = scores.scale * query_scale * key_scale
    if not scale or not math.isfinite(scale):
        return None
    operands = [_sequence_first(graph, x) for x in (query, key, value)]
    bias = _bias(graph, scores.biases, rank)
    result = (op.nn.attention if guarded is None else guarded_attention)(*operands, bias, scale)
    return op.permute_dims(result, _HEADS_INSIDE) if rank == 4 else reshaped(result, extents(call))


def _with_nan_as_zero(graph: Graph, expr: Expr) -> Expr | None:
    """`p`, where `expr` is `where(isnan(p), 0, p)`: how PyTorch keeps a masked row from NaN."""
    choice = graph.producer(expr, "where")
    test = choice and graph.producer(choice.args[0], "isnan")
    if choice and test and scalar(choice.args[1]) == 0 and test.args[0] is choice.args[2]:
        return choice.args[2] if same_extents(extents(choice), extents(test)) else None
    return None


def _scores(graph: Graph, expr: Expr, biases_left: int) -> _Scores | None:
    product = Product.of(graph, expr)
    factors = product.plain_factors()
    if len(factors) == 1 and (matmul := graph.producer(factors[0], "matmul")) is not None:
        return _Scores(matmul, product.coefficient, [])
    total = graph.sole_producer(expr, "add") if biases_left else None
    for inner, bias in either_order(total) if total else ():
        if (scores := _scores(graph, inner, biases_left - 1)) is not None:
            return _Scores(scores.product, scores.scale, [*scores.biases, bias])
    return None


def _unscaled(graph: Graph, expr: Expr, axes: list[int]) -> tuple[Expr, float]:
    """`expr` permuted by `axes`, as a tensor and a constant that it is multiplied by."""
    scale = 1.0
    while (call := graph.producer(expr, "permute_dims", "multiply", "divide")) is not None:
        if name_of(call) == "permute_dims":
            expr, axes = call.args[0], [permutation(call)[axis] for axis in axes]
            continue
        tensor, other = call.args
        if name_of(call) == "multiply" and scalar(tensor) is not None:
            tensor, other = other, tensor
        if not (number := scalar(other)) or len(extents(tensor)) != len(axes):
            break
        expr, scale = tensor, scale / number if name_of(call) == "divide" else scale * number
    return op.permute_dims(expr, axes), scale


def _sequence_first(graph: Graph, expr: Expr) -> Expr:
    tensor = graph.bound(expr)
    if len(shape := extents(tensor)) == 3:
        return graph.bound(reshaped(tensor, [*shape[:2], 1, shape[2]]))
    return graph.bound(op.permute_dims(tensor, _HEADS_INSIDE))


def _bias(graph: Graph, terms: list[Expr], rank: int) -> Expr | None:
    """The sum of `terms`, which broadcast to scores of this rank, with four axes."""
    if not terms:
        return None
    total = graph.bound(reduce(op.add, terms))
    shape: list[tir.ExprLike] = [*[1] * (rank - len(extents(total))), *extents(total)]
    return reshaped(total, shape if rank == 4 else [shape[0], 1, *shape[1:]])


def _shared_heads(graph: Graph, call: Call) -> Expr | None:
    """Keys and values that were repeated for each head of a group, which attention can share."""
    query, key, value, *bias = call.args
    key_once, value_once = _unrepeated(graph, key), _unrepeated(graph, value)
    if not (key_once and value_once and same_extents([key_once[1]], [value_once[1]])):
        return None
    return call.replace(args=[query, key_once[0], value_once[0], *bias])


def _unrepeated(graph: Graph, heads: Expr) -> tuple[Expr, tir.PrimExpr] | None:
    """The heads that these repeat, before or after a transpose, and how many they are."""
    moved = graph.producer(heads, "permute_dims")
    merged = graph.producer(moved.args[0] if moved else heads, VIEW)
    repeated = merged and graph.producer(merged.args[0], "broadcast_to")
    if not (merged and repeated) or len(extents(repeated)) != 5:
        return None
    if (moved and permutation(moved) != _HEADS_INSIDE) or dtype_of(repeated) != dtype_of(merged):
        return None
    source, axis = repeated.args[0], 1 if moved else 2
    before, after = extents(merged)[:axis], extents(merged)[axis + 1 :]
    groups, copies = extents(repeated)[axis : axis + 2]
    is_repeat = same_extents(extents(source), [*before, groups, 1, *after])
    if not (is_repeat and same_extents(extents(repeated), [*before, groups, copies, *after])):
        return None
    once = reshaped(source, [*before, groups, *after])
    return op.permute_dims(once, _HEADS_INSIDE) if moved else once, groups


def _narrow_bias(graph: Graph, call: Call) -> Expr | None:
    """A mask that was broadcast, as attention does itself. One that hides nothing goes."""
    if len(call.args) < 4:
        return None
    *operands, bias = call.args
    if scalar(bias) == 0:
        return call.replace(args=operands)
    choice = graph.producer(bias, "where")
    wide = graph.producer(choice.args[0] if choice else bias, "broadcast_to")
    if wide is None or (choice and any(map(extents, choice.args[1:]))):
        return None
    bias = wide.args[0]
    if choice:
        shows_all = isinstance(bias, Constant) and bias.data.array.all()
        bias = choice.args[1] if shows_all else op.where(bias, *choice.args[1:])
    return call.replace(args=[*operands, bias if scalar(bias) == 0 else _bias(graph, [bias], 4)])


_KINDS = "nn.attention", "treadle.guarded_attention", "treadle.safe_attention"
RULES: Rules = [
    ("matmul", _attention),
    *((kind, rule) for kind in _KINDS for rule in (_shared_heads, _narrow_bias)),
]
