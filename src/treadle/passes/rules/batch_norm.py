"""Batch norm at inference is a scale and a shift, and both fold into a convolution's constants."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.passes.peephole import ITEM, Graph, Rules, dtype_of, extents, name_of
from treadle.passes.rules.algebra import either_order
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, TupleGetItem

_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
_WIDE = ("float32", "float64")
"""In a narrower type, a product of constants could lose what the steps one by one would keep."""


def _batch_norm(graph: Graph, item: TupleGetItem) -> Expr | None:
    norm = graph.producer(item.tuple_value, "nn.batch_norm")
    if norm is None or norm.attrs is None or item.index != 0 or norm.attrs["training"]:
        return None
    x, *statistics = norm.args
    arrays = [c.data.array.astype("float64") for c in statistics if isinstance(c, Constant)]
    if len(arrays) < len(statistics) or dtype_of(x) not in _WIDE:
        return None
    gamma, beta, mean, variance = arrays
    rank = len(extents(x))
    shape = [-1, *[1] * (rank - 1 - norm.attrs["axis"] % rank)]
    with np.errstate(all="ignore"):
        scale = (gamma if norm.attrs["scale"] else 1) / np.sqrt(variance + norm.attrs["epsilon"])
        shift = (beta if norm.attrs["center"] else 0) - mean * scale
    if not np.isfinite([scale, shift]).all():
        return None
    scaled = op.multiply(x, const(scale.reshape(shape), dtype_of(x)))
    return op.add(scaled, const(shift.reshape(shape), dtype_of(x)))


def _into_convolution(graph: Graph, call: Call) -> Expr | None:
    """A step with a constant for each channel, after a convolution and perhaps its bias."""
    name, dtype = name_of(call), dtype_of(call)
    orders = either_order(call) if name in ("add", "multiply") else [call.args]
    for source, constant in orders if dtype in _WIDE else ():
        convolved, conv, bias = _biased_convolution(graph, source)
        if conv is None or (operand := _per_channel(conv, constant)) is None:
            continue
        if name in ("add", "subtract"):
            if bias is None:
                return op.add(convolved, const(-operand)) if name == "subtract" else None
            return op.add(convolved, const(bias + operand if name == "add" else bias - operand))
        with np.errstate(all="ignore"):
            scale = operand if name == "multiply" else 1 / operand
            if (scaled := _scaled(conv, scale)) is not None:
                return scaled if bias is None else op.add(scaled, const(bias * scale))
    return None


def _biased_convolution(graph: Graph, expr: Expr) -> tuple[Expr, Call | None, NDArray[Any] | None]:
    total = graph.sole_producer(expr, "add")
    for convolved, constant in either_order(total) if total else ():
        conv = graph.sole_producer(convolved, *_CONVOLUTIONS)
        if conv is not None and (bias := _per_channel(conv, constant)) is not None:
            return convolved, conv, bias
    return expr, graph.sole_producer(expr, *_CONVOLUTIONS), None


def _per_channel(conv: Call, expr: Expr) -> NDArray[Any] | None:
    """The elements of a finite constant that varies along no axis of the result but the channel."""
    assert conv.attrs is not None
    layout = conv.attrs["out_layout"] or conv.attrs["data_layout"]
    if not isinstance(expr, Constant) or not layout.isalpha() or len(expr.data.shape) > len(layout):
        return None
    array = expr.data.array
    varying = {axis for axis, n in zip(layout[::-1], array.shape[::-1], strict=False) if n != 1}
    return array if varying <= {"C"} and np.isfinite(array).all() else None


def _scaled(conv: Call, scale: NDArray[Any]) -> Call | None:
    assert conv.attrs is not None
    data, weight = conv.args
    layout = conv.attrs["kernel_layout"]
    if (
        not isinstance(weight, Constant)
        or weight.data.dtype != scale.dtype.name
        or not layout.isalpha()
    ):
        return None
    if scale.size not in (1, weight.data.shape[layout.index("O")]):
        return None
    folded = weight.data.array * scale.reshape([-1 if axis == "O" else 1 for axis in layout])
    return conv.replace(args=[data, const(folded)]) if np.isfinite(folded).all() else None


RULES: Rules = [
    (ITEM, _batch_norm),
    *((name, _into_convolution) for name in ("add", "subtract", "multiply", "divide")),
]
