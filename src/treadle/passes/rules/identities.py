"""Calls that change nothing, or that one cheaper call can stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.passes.peephole import (
    VIEW,
    Graph,
    Rules,
    dtype_of,
    extents,
    scalar,
    sole_number,
)
from treadle.relax import op
from treadle.relax.expr import Call, Expr, ShapeExpr, Tuple


def reshaped(tensor: Expr, shape: Sequence[tir.ExprLike]) -> Call:
    return op.reshape(tensor, ShapeExpr(shape))


def lengthened(tensor: Expr, rank: int, more: int) -> Call:
    """With so many zeros at the end of its last axis."""
    return op.nn.pad(tensor, [*[0] * (2 * rank - 1), more])


def permutation(call: Call) -> list[int]:
    """For each axis of the result of a `permute_dims`, the operand's axis that it is."""
    rank = len(extents(call))
    assert call.attrs is not None
    axes = call.attrs["axes"]
    return list(reversed(range(rank))) if axes is None else [axis % rank for axis in axes]


def merge_views(graph: Graph, call: Call) -> Expr | None:
    source = call.args[0]
    if dtype_of(source) != dtype_of(call):
        return None
    if same_extents(extents(source), extents(call)):
        return source
    inner = graph.producer(source, VIEW)
    if inner is not None and dtype_of(inner.args[0]) == dtype_of(call):
        return reshaped(inner.args[0], extents(call))
    return None


def _transpose_between_views(graph: Graph, call: Call) -> Expr | None:
    """Merging the batch axes, transposing the matrices and splitting the batch again."""
    middle = graph.sole_producer(call.args[0], "permute_dims")
    first = middle and graph.producer(middle.args[0], VIEW)
    if middle is None or first is None:
        return None
    source, shape = first.args[0], extents(first.args[0])
    if min(len(shape), len(extents(first))) < 2 or dtype_of(source) != dtype_of(first):
        return None
    if (
        permutation(middle) == _last_two_swapped(len(extents(first)))
        and same_extents(shape[-2:], extents(first)[-2:])
        and same_extents([*shape[:-2], shape[-1], shape[-2]], extents(call))
    ):
        return op.permute_dims(source, _last_two_swapped(len(shape)))
    return None


def _matmul_between_views(graph: Graph, call: Call) -> Expr | None:
    """Rows that were flattened only for a matmul, whose epilogue the second view cuts off."""
    source, bias = call.args[0], None
    if (total := graph.sole_producer(source, "add")) is not None:
        source, bias = sorted(total.args, key=lambda operand: -len(extents(operand)))
    product = graph.sole_producer(source, "matmul")
    if product is None or graph.producer(product.args[0], VIEW) is None:
        return None
    (rows, weight), shape = product.args, extents(call)
    if len(extents(rows)) != 2 or len(extents(weight)) != 2 or len(shape) < 3:
        return None
    columns = extents(weight)[1:]
    if not same_extents(shape[-1:], columns) or (bias and not same_extents(extents(bias), columns)):
        return None
    # With no columns, equal sizes would not show that the rows are equal in number.
    if not same_extents([math.prod(shape[:-1])], extents(rows)[:1]):
        return None
    product = product.replace(args=[reshaped(rows, [*shape[:-1], extents(rows)[1]]), weight])
    return product if bias is None else op.add(product, bias)


def _last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _permute(graph: Graph, call: Call) -> Expr | None:
    source, axes = call.args[0], permutation(call)
    if (inner := graph.producer(source, "permute_dims")) is not None:
        before = permutation(inner)
        return op.permute_dims(inner.args[0], [before[axis] for axis in axes])
    moving = [axis for axis in axes if extents(source)[axis] != 1]
    return reshaped(source, extents(call)) if moving == sorted(moving) else None


def _cast(graph: Graph, call: Call) -> Expr | None:
    return call.args[0] if dtype_of(call) == dtype_of(call.args[0]) else None


def _broadcast(graph: Graph, call: Call) -> Expr | None:
    source, shape = extents(call.args[0]), extents(call)
    adds_nothing = same_extents([*[1] * (len(shape) - len(source)), *source], shape)
    return reshaped(call.args[0], shape) if adds_nothing else None


def _whole_slice(graph: Graph, call: Call) -> Expr | None:
    """TensorFlow's exporter slices each axis of a tensor in turn, and keeps all of most."""
    is_forward = all(
        isinstance(strides, Tuple)
        and all((sole_number(Tuple([x])) or 0) > 0 for x in strides.fields)
        for strides in call.args[4:]
    )
    return (
        call.args[0] if is_forward and same_extents(*map(extents, (call, call.args[0]))) else None
    )


def _concat(graph: Graph, call: Call) -> Expr | None:
    parts = call.args[0]
    return parts.fields[0] if isinstance(parts, Tuple) and len(parts) == 1 else None


def _power(graph: Graph, call: Call) -> Expr | None:
    base, exponent = call.args[0], scalar(call.args[1])
    if exponent in (2, 3):
        square = op.multiply(base, base)
        return square if exponent == 2 else op.multiply(square, base)
    return base if exponent == 1 else None


def _by_one(graph: Graph, call: Call) -> Expr | None:
    return call.args[0] if scalar(call.args[1]) == 1 else None


def _one_times(graph: Graph, call: Call) -> Expr | None:
    return call.args[1] if scalar(call.args[0]) == 1 else None


RULES: Rules = [
    (VIEW, merge_views),
    (VIEW, _transpose_between_views),
    (VIEW, _matmul_between_views),
    ("permute_dims", _permute),
    ("astype", _cast),
    ("broadcast_to", _broadcast),
    ("strided_slice", _whole_slice),
    ("concat", _concat),
    ("power", _power),
    ("multiply", _by_one),
    ("multiply", _one_times),
    ("divide", _by_one),
]
