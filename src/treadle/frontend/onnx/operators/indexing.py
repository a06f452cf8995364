"""Operators that pick, cut, join or pad tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from treadle import tir
from treadle.errors import BadIndexError, BadTypeError, BadValueError, UnsupportedError
from treadle.frontend.onnx.builder import (
    Builder,
    Integers,
    Value,
    constant_integers,
    is_trackable,
    normal_axes,
    plainest,
    symbolic_integers,
)
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.te.topi.shapes import replaced, shown
from treadle.tir import IntImm, PrimExpr


@converts("Gather")
def gather(b: Builder, data: Value, indices: Value, axis: int = 0) -> Value:
    axis = data.axis(axis)
    if not indices.dtype.is_int:
        raise BadTypeError(f"the indices must be integers, not {indices.dtype}")
    known, extent = indices.array, data.shape[axis]
    if known is not None and isinstance(extent, IntImm):
        outside = known[(known < -extent.value) | (known >= extent.value)]
        if outside.size:
            raise BadIndexError(
                f"the index {outside[0]} is outside an axis of extent {extent.value}"
            )
        if data.elements is not None and indices.elements is not None:
            return Value.tracked(data.elements.take(known, axis), data.dtype)
    return b.call(op.take, data, indices, axis)


@converts("Slice")
def slice_(
    b: Builder,
    data: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts, lasts = symbolic_integers(starts, "the starts"), symbolic_integers(ends, "the ends")
    cut = normal_axes(range(len(firsts)) if axes is None else axes, data.rank)
    strides = [1] * len(firsts) if steps is None else constant_integers(steps, "the steps")
    if not len(firsts) == len(lasts) == len(cut) == len(strides):
        raise BadValueError("the starts, ends, axes and steps must have one length")
    if 0 in strides:
        raise BadValueError("a step cannot be 0")
    for axis, first, last, step in zip(cut, firsts, lasts, strides, strict=True):
        if step < 0 and not b.facts.prove(first >= -1):
            # Going backward from before the first element, Python takes nothing; ONNX takes that.
            first = b.simplify(tir.op.maximum(first, -data.shape[axis]))
        data = _part(b, data, axis, first, last, step)
    return data


def _part(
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
    axis, count = data.axis(axis), b.output_count
    extent = data.shape[axis]
    if split is not None:
        sizes = symbolic_integers(split, "the sizes")
    elif num_outputs is None:
        sizes = [extent // count] * count
    else:
        most = tir.op.ceildiv(extent, count)
        sizes = [*[most] * (count - 1), extent - most * (count - 1)]
    if len(sizes) != count or num_outputs not in (None, count):
        raise BadValueError(f"it has {count} outputs, but {num_outputs or len(sizes)} parts")
    sizes = [b.nonnegative(size, "the size of a part") for size in sizes]
    edges = [b.simplify(n) for n in itertools.accumulate(sizes, initial=tir.index(0))]
    data = b.conform(data, replaced(data.shape, axis, edges[-1]))
    return [_part(b, data, axis, *ends, inbound=True) for ends in itertools.pairwise(edges)]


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
    return b.call(op.concat, joined, axis) if len(joined) > 1 else joined[0]


@converts("Pad", since=2)
def pad(
    b: Builder,
    data: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Integers | None = None,
    mode: str = "constant",
) -> Value:
    if mode != "constant":
        raise UnsupportedError(f"the mode {mode!r} is not supported")
    fill = value.array if isinstance(value, Value) else np.array(value or 0)
    if fill is None or fill.size != 1:
        raise UnsupportedError("the padding value must be one constant")
    padded = normal_axes(range(data.rank) if axes is None else axes, data.rank)
    widths = constant_integers(pads, "the pads")
    if len(widths) != 2 * len(padded):
        raise BadValueError(f"expected {2 * len(padded)} pads, but got {len(widths)}")
    added = [0] * (2 * data.rank)
    for axis, before, after in zip(padded, widths, widths[len(padded) :], strict=False):
        added[2 * axis : 2 * axis + 2] = max(before, 0), max(after, 0)
    if any(added):
        data = b.call(op.nn.pad, data, added, pad_value=fill.item())
    for axis, before, after in zip(padded, widths, widths[len(padded) :], strict=False):
        if min(before, after) < 0:  # a negative pad crops
            first = tir.index(max(-before, 0))
            kept = b.nonnegative(data.shape[axis] - first + min(after, 0), "the padded extent")
            data = _part(b, data, axis, first, b.simplify(first + kept), inbound=True)
    return data


@converts("Trilu")
def triangle(b: Builder, data: Value, k: Value | None = None, upper: int = 1) -> Value:
    diagonal: Sequence[PrimExpr] = symbolic_integers([0] if k is None else k, "the diagonal")
    if len(diagonal) != 1:
        raise BadValueError(f"the diagonal is one integer, not {shown(diagonal)}")
    return b.call(op.triu if upper else op.tril, data, diagonal[0])
