"""Batch norm at inference is a scale and a shift, and both fold into a convolution's constants."""

from __future__ import annotations

from functools import reduce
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
    is_inference = norm is not None and norm.attrs is not None and not norm.attrs["training"]
    return _at_inference(graph, item) if is_inference else None


def after_convolution(graph: Graph, item: TupleGetItem) -> Expr | None:
    """The result of a batch norm that follows a convolution, as at inference."""
    norm = graph.producer(item.tuple_value, "nn.batch_norm")
    return norm and _biased_convolution(graph, norm.args[0])[1] and _at_inference(graph, item)


def _at_inference(graph: Graph, item: TupleGetItem) -> Expr | None:
    norm = graph.producer(item.tuple_value, "nn.batch_norm")
    if norm is None or norm.attrs is None or item.index != 0:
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
        scale, shift = (part.reshape(shape).astype(dtype_of(x).numpy) for part in (scale, shift))
    if not np.isfinite([scale, shift]).all():
        return None
    is_sole = graph.sole_producer(item.tuple_value, "nn.batch_norm")
    folded = is_sole and _into_convolution(graph, x, scale, shift)
    return folded or op.add(op.multiply(x, const(scale)), const(shift))


def _with_constant(graph: Graph, call: Call) -> Expr | None:
    """One step of a scale and a shift that are spelled out."""
    name = name_of(call)
    for source, other in either_order(call) if name in ("add", "multiply") else [call.args]:
        if not isinstance(other, Constant) or dtype_of(call) not in _WIDE:
            continue
        operand = other.data.array
        if name == "add":
            # A lone bias is the form that the rest folds into.
            has_bias = graph.producer(source, "add")
            return has_bias and _into_convolution(graph, source, None, operand)
        if name == "subtract":
            return _into_convolution(graph, source, None, -operand)
        with np.errstate(all="ignore"):
            return _into_convolution(graph, source, 1 / operand if name == "divide" else operand)
    return None


def _into_convolution(
    graph: Graph, source: Expr, scale: NDArray[Any] | None, shift: NDArray[Any] | None = None
) -> Expr | None:
    """`source * scale + shift`, where `source` is a convolution and perhaps its bias."""
    result, conv, bias = _biased_convolution(graph, source)
    if conv is None or not all(x is None or _is_per_channel(conv, x) for x in (scale, shift)):
        return None
    if scale is not None:
        if (scaled := _scaled(conv, scale)) is None:
            return None
        result, bias = scaled, None if bias is None else bias * scale
    terms = [term for term in (bias, shift) if term is not None]
    return op.add(result, const(reduce(np.add, terms))) if terms else result


def _biased_convolution(graph: Graph, expr: Expr) -> tuple[Expr, Call | None, NDArray[Any] | None]:
    total = graph.sole_producer(expr, "add")
    for convolved, bias in either_order(total) if total else ():
        conv = graph.sole_producer(convolved, *_CONVOLUTIONS)
        if conv and isinstance(bias, Constant) and _is_per_channel(conv, bias.data.array):
            return convolved, conv, bias.data.array
    return expr, graph.sole_producer(expr, *_CONVOLUTIONS), None


def _is_per_channel(conv: Call, array: NDArray[Any]) -> bool:
    """Whether `array` is finite, and varies along no axis of the result but the channel."""
    assert conv.attrs is not None
    layout = conv.attrs["out_layout"]
    varying = {axis for axis, n in zip(layout[::-1], array.shape[::-1], strict=False) if n != 1}
    fits = layout.isalpha() and array.ndim <= len(layout) and varying <= {"C"}
    return fits and bool(np.isfinite(array).all())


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
    with np.errstate(all="ignore"):
        folded = weight.data.array * scale.reshape([-1 if axis == "O" else 1 for axis in layout])
    return conv.replace(args=[data, const(folded)]) if np.isfinite(folded).all() else None


RULES: Rules = [
    (ITEM, _batch_norm),
    *((name, _with_constant) for name in ("add", "subtract", "multiply", "divide")),
]
