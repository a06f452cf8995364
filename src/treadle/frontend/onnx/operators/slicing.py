"""Operators that cut, join or pad tensors."""

from __future__ import annotations

import itertools
from typing import Literal

import numpy as np

from treadle import te, tir
from treadle.errors import BadValueError
from treadle.frontend.onnx.builder import Builder
from treadle.frontend.onnx.integers import BEYOND, Integers, axes_of, integer, integers, spread
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.sizes import plainest
from treadle.frontend.onnx.values import Value, is_trackable, static
from treadle.relax import op
from treadle.te.topi.shapes import ONE, ZERO, Index, Shape, equal, is_constant, replaced, shown
from treadle.tir import IntImm, PrimExpr, Select
from treadle.tir.op import maximum, minimum


@converts("Slice")
def slice_(
    b: Builder,
    data: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts, lasts = integers(b, starts, "the starts"), integers(b, ends, "the ends")
    cut = axes_of(b, axes, data.rank, len(firsts))
    strides = integers(b, [1] * len(firsts) if steps is None else steps, "the steps")
    if not len(firsts) == len(lasts) == len(cut) == len(strides):
        raise BadValueError("the starts, ends, axes and steps must have one length")
    for stride in strides:
        b.require(stride != 0, "a step cannot be 0")
    known_axes, known_strides = static(cut), static(strides)
    if known_axes is None or known_strides is None or b.is_from_data(*firsts, *lasts):
        return _slice_by_data(b, data, cut, firsts, lasts, strides)
    for axis, first, last, step in zip(known_axes, firsts, lasts, known_strides, strict=True):
        if step < 0 and not b.facts.prove(first >= -1):
            # Going backward from before the first element, Python takes nothing; ONNX takes that.
            first = b.simplify(maximum(first, -data.shape[axis]))
        data = part(b, data, axis, first, last, step)
    return data


def _slice_by_data(b: Builder, data: Value, axes: Shape, *bounds: Shape) -> Value:
    wholes = [ZERO] * data.rank, data.shape, [ONE] * data.rank
    columns = (
        spread(b, axes, list(map(_bounded, own)), whole)
        for own, whole in zip(bounds, wholes, strict=True)
    )
    shape, starts, strides = [], [], []
    for extent, first, last, step in zip(data.shape, *columns, strict=True):
        first, last = (b.choose(at < 0, at + extent, at) for at in (first, last))
        top = b.choose(step > 0, extent, extent - 1)
        first = minimum(maximum(first, 0), top)
        last = minimum(maximum(last, b.choose(step > 0, ZERO, tir.index(-1))), top)
        span = maximum(b.choose(step > 0, last - first, first - last), 0)
        shape.append(b.extent(tir.op.ceildiv(span, maximum(maximum(step, -step), 1))))
        starts.append(b.extent(maximum(first, 0)))
        strides.append(b.signed(step))
    return b.kernel(_strided, data, shape, starts, strides)


def _bounded(number: PrimExpr) -> PrimExpr:
    return minimum(maximum(number, -BEYOND), BEYOND) if isinstance(number, IntImm) else number


def _strided(data: te.Tensor, shape: Shape, starts: Shape, strides: Shape) -> te.Tensor:
    def element(i: Index) -> PrimExpr:
        return data(*(first + k * step for k, first, step in zip(i, starts, strides, strict=True)))

    return te.tabulate(shape, element, "slice")


def part(
    b: Builder,
    data: Value,
    axis: int,
    first: PrimExpr,
    last: PrimExpr,
    step: int = 1,
    inbound: bool = False,
) -> Value:
    """Python's `first:last:step` on one axis."""
    if data.elements is not None and isinstance(first, IntImm) and isinstance(last, IntImm):
        picked = np.arange(data.elements.shape[axis])[first.value : last.value : step]
        return Value.tracked(data.elements.take(picked, axis), data.dtype)
    return b.call(op.strided_slice, data, [axis], [first], [last], [step], inbound)


@converts("Split", since=2)
def split(
    b: Builder,
    data: Value,
    split: Integers | None = None,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Value]:
    extent, count = data.shape[data.axis(axis)], len(b.outputs)
    if split is not None:
        sizes = integers(b, split, "the sizes")
    elif num_outputs is None:
        sizes = [extent // count] * count
    else:
        most = tir.op.ceildiv(extent, count)
        sizes = [*[most] * (count - 1), extent - most * (count - 1)]
    if len(sizes) != count or num_outputs not in (None, count):
        raise BadValueError(f"it has {count} outputs, but {num_outputs or len(sizes)} parts")
    return parts_of(b, data, data.axis(axis), sizes)


def parts_of(b: Builder, data: Value, axis: int, sizes: Shape) -> list[Value]:
    """Consecutive parts of an axis, which they must fill."""
    sizes = [b.extent(size, "the size of a part") for size in sizes]
    edges = [b.simplify(n) for n in itertools.accumulate(sizes, initial=tir.index(0))]
    b.require_equal(edges[-1], data.shape[axis], "the sum of the parts' sizes")
    return [part(b, data, axis, *ends, inbound=True) for ends in itertools.pairwise(edges)]


@converts("Concat", since=4)
def concat(b: Builder, *parts: Value, axis: int) -> Value:
    axis = parts[0].axis(axis)
    if any(part.rank != parts[0].rank or part.dtype != parts[0].dtype for part in parts):
        listed = ", ".join(f"{part.dtype}{shown(part.shape)}" for part in parts)
        raise BadValueError(f"the parts must have one rank and dtype, but are {listed}")
    shared = [plainest(column) for column in zip(*(part.shape for part in parts), strict=True)]
    joined = [b.conform(p, replaced(shared, axis, p.shape[axis])) for p in parts]
    tracked = [part.elements for part in joined if part.elements is not None]
    if len(tracked) == len(parts):
        elements = np.concatenate(tracked, axis)
        if is_trackable(elements.shape, parts[0].dtype):
            return Value.tracked(elements, parts[0].dtype)
    if len(joined) == 1:
        return joined[0]
    result = b.call(op.concat, joined, axis)
    result.parts = joined if result.rank == 1 else ()
    return result


@converts("Pad", since=2)
def pad(
    b: Builder,
    data: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Integers | None = None,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:
    """A negative pad crops, and what is left is then padded."""
    named, widths = axes_of(b, axes, data.rank, data.rank), integers(b, pads, "the pads")
    if len(widths) != 2 * len(named):
        raise BadValueError(f"expected {2 * len(named)} pads, but got {len(widths)}")
    sides = widths[: len(named)], widths[len(named) :]
    before, after = (spread(b, named, side, [ZERO] * data.rank) for side in sides)
    fill = value if isinstance(value, Value) else b.scalar(value or 0, data.dtype)
    return padded(b, data, before, after, b.single(fill, "the padding value"), mode)


def padded(
    b: Builder, data: Value, before: Shape, after: Shape, fill: Value, mode: str = "constant"
) -> Value:
    widths = static([width for pair in zip(before, after, strict=True) for width in pair])
    if widths is not None and not any(widths):
        return data
    if mode == "constant" and widths and min(widths) >= 0 and fill.array is not None:
        return b.call(op.nn.pad, data, widths, pad_value=fill.array.item())
    shape, shifts, lows, highs = [], [], [], []
    for extent, front, back in zip(data.shape, map(b.signed, before), after, strict=True):
        shape.append(b.extent(extent + front + back, "the padded extent"))
        shifts.append(front)
        lows.append(b.extent(maximum(-front, 0)))
        highs.append(b.signed(extent + minimum(back, 0)))
        if mode != "constant":
            is_fed = tir.op.any(lows[-1] < highs[-1], shape[-1] == 0)
            b.require(is_fed, f"the mode {mode!r} cannot pad an axis that has no elements")
    return b.kernel(_padding, data, fill, shape, shifts, lows, highs, mode)


def _padding(
    data: te.Tensor,
    fill: te.Tensor,
    shape: Shape,
    shifts: Shape,
    lows: Shape,
    highs: Shape,
    mode: str,
) -> te.Tensor:
    """`lows` and `highs` bound what is kept of each axis."""
    moved = [
        axis
        for axis, (old, new) in enumerate(zip(data.shape, shape, strict=True))
        if not (is_constant(shifts[axis], 0) and equal(old, new))
    ]

    def element(i: Index) -> PrimExpr:
        at, inside = list(i), []
        for axis in moved:
            at[axis] = i[axis] - shifts[axis]
            inside += [at[axis] >= 0, at[axis] < data.shape[axis]]
            if mode != "constant":
                kept = highs[axis] - lows[axis]
                at[axis] = lows[axis] + _folded(at[axis] - lows[axis], kept, mode)
        if mode == "constant" and inside:
            return tir.op.if_then_else(tir.op.all(*inside), data(*at), fill())
        return data(*at)

    return te.tabulate(shape, element, "padded")


def _folded(position: PrimExpr, extent: PrimExpr, mode: str) -> PrimExpr:
    """The element of an axis that stands at a position outside it."""
    if mode == "edge":
        return minimum(maximum(position, 0), extent - 1)
    if mode == "wrap":
        return position % maximum(extent, 1)
    phase = position % maximum(2 * extent - 2, 1)
    return Select(phase < extent, phase, 2 * extent - 2 - phase)


@converts("Trilu")
def triangle(b: Builder, data: Value, k: Value | None = None, upper: int = 1) -> Value:
    return b.call(op.triu if upper else op.tril, data, integer(b, k or 0, "the diagonal"))
