"""Scaled dot-product attention: `softmax(scale * q @ k + bias) @ v`, with any transposes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from treadle import tir
from treadle.passes.peephole import Graph, Rules, dtype_of, extents, name_of, same_extents, scalar
from treadle.passes.rules.algebra import Product, either_order
from treadle.passes.rules.identities import permutation, reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Expr

_MAX_BIASES = 3
_HEADS_INSIDE = [0, 2, 1, 3]
"""Between [batch, heads, seq, dim], as matmuls want it, and [batch, seq, heads, dim]."""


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
    result = op.nn.attention(*operands, bias, scale=scale)
    if guarded is not None:
        result = _as_if_guarded(graph.bound(result), operands[2])
    return op.permute_dims(result, _HEADS_INSIDE) if rank == 4 else reshaped(result, extents(call))


def _with_nan_as_zero(graph: Graph, expr: Expr) -> Expr | None:
    """`p`, where `expr` is `where(isnan(p), 0, p)`: how PyTorch keeps a masked row from NaN."""
    choice = graph.producer(expr, "where")
    test = choice and graph.producer(choice.args[0], "isnan")
    if choice and test and scalar(choice.args[1]) == 0 and test.args[0] is choice.args[2]:
        return choice.args[2] if same_extents(extents(choice), extents(test)) else None
    return None


def _as_if_guarded(result: Expr, value: Expr) -> Call:
    """Give rows whose weights were NaN what weights of zero would have given them.

    That is zero, or NaN in a column where `value` is not finite. Only there can another row be NaN.
    """
    weightless = op.sum(op.multiply(value, const(0, dtype_of(result))), axis=[1], keepdims=True)
    return op.where(op.isnan(result), weightless, result)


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


RULES: Rules = [("matmul", _attention)]
