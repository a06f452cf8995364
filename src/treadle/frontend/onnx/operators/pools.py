"""Pooling, and its inverse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from treadle import te, tir
from treadle.dtype import INT64
from treadle.frontend.onnx.builder import Builder
from treadle.frontend.onnx.integers import extents
from treadle.frontend.onnx.operators.elementwise import divide
from treadle.frontend.onnx.operators.indexing import scatter_elements
from treadle.frontend.onnx.operators.reductions import Over
from treadle.frontend.onnx.operators.windows import (
    AutoPad,
    Ints,
    Window,
    by_rank,
    flat_position,
    per_axis,
    within,
)
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.values import Value
from treadle.relax import op
from treadle.te.reduction import lowest
from treadle.te.topi.shapes import Index, Shape, size
from treadle.tir import PrimExpr, Select, math

_MAX_POOL = op.nn.max_pool1d, op.nn.max_pool2d, op.nn.max_pool3d
_AVERAGE_POOL = op.nn.avg_pool1d, op.nn.avg_pool2d, op.nn.avg_pool3d


def _pooled(
    x: te.Tensor,
    window: Window,
    before: Shape,
    counts: Shape,
    reducer: Callable[..., Any],
    element: Callable[[Index, Index], PrimExpr],
) -> te.Tensor:
    """Reduce what `element` gives for each window's place and each position in it."""

    def reduced(i: Index) -> Any:
        over = [te.reduce_axis((0, tir.index(side)), "tap") for side in window.sizes]
        at = window.source(i[2:], [tap.var for tap in over], before)
        return reducer(element(i, [*i[:2], *at]), over, where=within(at, x.shape[2:]))

    return te.tabulate([*x.shape[:2], *counts], reduced, "pooled")


@converts("MaxPool")
def max_pool(
    b: Builder,
    data: Value,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints = None,
) -> list[Value]:
    build = by_rank(_MAX_POOL, data)
    window = Window.over(b, data, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    least = lowest(data.dtype).value  # type: ignore[attr-defined]
    plain, image = (window, data) if window.is_fixed else window.padded(b, data, least)
    peaks = b.call(build, image, kernel_shape, ceil_mode=bool(ceil_mode), **plain.attributes)
    if not b.wants(1):
        return [peaks]

    def peak_indices(x: te.Tensor, peak: te.Tensor, before: Shape) -> te.Tensor:
        def candidate(i: Index, at: Index) -> PrimExpr:
            is_peak = tir.op.any(x(*at) == peak(*i), math.isnan(x(*at)))
            return Select(is_peak, flat_position(at, x.shape), tir.op.max_value(INT64))

        first = _pooled(x, window, before, peak.shape[2:], te.min, candidate)
        return _column_major(first, x.shape[2:]) if storage_order else first

    return [peaks, b.kernel(peak_indices, data, peaks, window.before)]


def _column_major(indices: te.Tensor, space: Shape) -> te.Tensor:
    def element(i: Index) -> PrimExpr:
        rest, position = indices(*i), []
        for extent in reversed(space):
            position.append(rest % extent)
            rest = rest // extent
        return rest * size(space) + flat_position(position, space[::-1])

    return te.tabulate(indices.shape, element, "column_major")


@converts("AveragePool")
def average_pool(
    b: Builder,
    data: Value,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    build = by_rank(_AVERAGE_POOL, data)
    window = Window.over(b, data, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    options = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}

    def average(x: Value) -> Value:
        plain, image = (window, x) if window.is_fixed else window.padded(b, x, 0)
        return b.call(build, image, kernel_shape, **plain.attributes, **options)

    if window.is_fixed or count_include_pad:
        return average(data)
    return divide(b, average(data), average(b.stretch(b.scalar(1, data.dtype), data.shape)))


def _lp(b: Builder, data: Value, p: float, total: Callable[[Value], Value]) -> Value:
    powers = b.map("power", lambda x: math.pow(math.abs(x), p), b.precise(data))
    return b.map("root", lambda x: math.pow(x, 1 / p), total(powers), dtype=data.dtype)


@converts("LpPool", since=2)
def lp_pool(
    b: Builder,
    data: Value,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = Window.over(b, data, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    def sum_pool(x: te.Tensor, before: Shape, counts: Shape) -> te.Tensor:
        return _pooled(x, window, before, counts, te.sum, lambda _, at: x(*at))

    [p] = per_axis([p], "p", 1, 1)
    return _lp(b, data, p, lambda x: b.kernel(sum_pool, x, window.before, window.counts))


def _over_space(b: Builder, data: Value) -> Over:
    return Over(b, range(data.axis(1) + 1, data.rank))


converts("GlobalAveragePool")(lambda b, data: _over_space(b, data)(op.mean, data))
converts("GlobalMaxPool")(lambda b, data: _over_space(b, data)(op.max, data))


@converts("GlobalLpPool", since=2)
def global_lp_pool(b: Builder, data: Value, p: int = 2) -> Value:
    [p] = per_axis([p], "p", 1, 1)
    return _lp(b, data, p, lambda x: _over_space(b, data)(op.sum, x))


@converts("MaxUnpool")
def max_unpool(
    b: Builder,
    data: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    axes = len(data.shape[data.axis(1) + 1 :])
    sizes, steps = (
        per_axis(kernel_shape, "kernel_shape", 1, axes),
        per_axis(strides, "strides", 1, axes),
    )
    widths = per_axis(pads, "pads", 0, 2 * axes)
    if output_shape is not None:
        shape = extents(b, output_shape)
    else:
        shape = list(data.shape[:2])
        for axis, extent in enumerate(data.shape[2:]):
            shape.append(
                b.extent((extent - 1) * steps[axis] + sizes[axis] - sum(widths[axis::axes]))
            )
    places, values = (
        b.reshape(x, [size(data.shape)]) for x in (b.conform(indices, data.shape), data)
    )
    zeros = b.stretch(b.scalar(0, data.dtype), [size(shape)])
    return b.reshape(scatter_elements(b, zeros, places, values), shape)
