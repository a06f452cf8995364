"""Operators that cut, join or pad tensors."""

from __future__ import annotations

from typing import Literal

from treadle import te, tir
from treadle.errors import BadValueError
from treadle.frontend.building.arrangement import concat, part, parts_of
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import BEYOND, Integers, axes_of, integer, integers, spread
from treadle.frontend.building.padding import padded
from treadle.frontend.building.values import Value, static
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.te.topi.shapes import ONE, ZERO, Index, Shape
from treadle.tir import IntImm, PrimExpr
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


converts("Concat", since=4)(concat)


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


@converts("Trilu")
def triangle(b: Builder, data: Value, k: Value | None = None, upper: int = 1) -> Value:
    return b.call(op.triu if upper else op.tril, data, integer(b, k or 0, "the diagonal"))
