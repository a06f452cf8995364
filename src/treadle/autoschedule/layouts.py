"""Puts the channels of images last, where a vector of them is contiguous.

Each convolution is wrapped in two permutations. The one that follows it sinks through whatever can
work in either layout, until it meets the next convolution's and the two cancel.
"""

from __future__ import annotations

from treadle.ir.node import NODE_TYPES
from treadle.ir.transform import Pass
from treadle.passes.peephole import Graph, Rule, extents, peephole_pass
from treadle.passes.rules import identities
from treadle.relax import op
from treadle.relax.expr import Call, Expr, ShapeExpr
from treadle.relax.op.binary import Binary, Where
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.activation import Activation
from treadle.relax.op.nn.convolution import Conv
from treadle.relax.op.nn.pooling import Pool
from treadle.relax.op.statistical import Reduction
from treadle.relax.op.unary import Clip, Unary
from treadle.relax.struct_info import TensorStructInfo
from treadle.te.topi.shapes import normalize_axes


def ChannelsLast() -> Pass:
    families: list[tuple[type | tuple[type, ...], Rule]] = [
        (Conv, _convolution),
        (Pool, _pooling),
        (Reduction, _reduction),
        ((Unary, Binary, Activation, Clip, Where), _elementwise),
    ]
    rules = [(name, rule) for base, rule in families for name in operator_names(base)]
    return peephole_pass("ChannelsLast", identities.RULES, rules)


def operator_names(base: type | tuple[type, ...]) -> list[str]:
    """The operators of a family, as rules name them."""
    return [key.removeprefix("relax.") for key, cls in NODE_TYPES.items() if issubclass(cls, base)]


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _source(graph: Graph, value: Expr) -> Expr | None:
    """The channels-last tensor of which `value` is the channels-first permutation."""
    permute = graph.producer(value, "permute_dims")
    if permute is None or (rank := len(extents(value))) < 3:
        return None
    return permute.args[0] if identities.permutation(permute) == _to_first(rank) else None


def _convolution(graph: Graph, call: Call) -> Expr | None:
    conv = operator_of(call)
    assert isinstance(conv, Conv)
    layout, rank = conv.data_layout, conv.rank + 2
    if layout[:2] != "NC" or len(layout) != rank or conv.out_layout != layout:
        return None
    last = f"N{layout[2:]}C"
    moved = conv.replace(data_layout=last, out_layout=last)
    return op.permute_dims(
        moved(op.permute_dims(call.args[0], _to_last(rank)), call.args[1]), _to_first(rank)
    )


def _pooling(graph: Graph, call: Call) -> Expr | None:
    pool = operator_of(call)
    assert isinstance(pool, Pool)
    layout, source = pool["layout"], _source(graph, call.args[0])
    if (
        source is None
        or layout[:2] != "NC"
        or len(layout) != pool.rank + 2
        or pool["out_layout"] != layout
    ):
        return None
    last = f"N{layout[2:]}C"
    return op.permute_dims(pool.replace(layout=last, out_layout=last)(source), _to_first(len(last)))


def _reduction(graph: Graph, call: Call) -> Expr | None:
    reduction, source = operator_of(call), _source(graph, call.args[0])
    assert isinstance(reduction, Reduction)
    if source is None:
        return None
    where = _to_first(len(extents(source)))
    axes = [where[axis] for axis in normalize_axes(reduction.axis, len(where))]
    reduced = reduction.replace(axis=axes, keepdims=True)(source)
    return op.reshape(op.permute_dims(reduced, where), ShapeExpr(extents(call)))


def _elementwise(graph: Graph, call: Call) -> Expr | None:
    rank = len(extents(call))
    sources = [_source(graph, arg) for arg in call.args]
    if not any(x is not None and len(extents(x)) == rank for x in sources):
        return None
    moved = [_channels_last(arg, rank) for arg in call.args]
    return op.permute_dims(call.replace(args=moved), _to_first(rank))


def _channels_last(operand: Expr, rank: int) -> Expr:
    if not isinstance(operand.struct_info, TensorStructInfo) or not extents(operand):
        return operand
    padded = op.reshape(
        operand, ShapeExpr([*[1] * (rank - len(extents(operand))), *extents(operand)])
    )
    return op.permute_dims(padded, _to_last(rank))
