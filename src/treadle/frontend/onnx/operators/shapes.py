"""Operators that read a shape, or give the same elements in another."""

from __future__ import annotations

import functools
from typing import Literal

from treadle import tir
from treadle.errors import BadValueError
from treadle.frontend.building.arrangement import (
    inferred,
    misfit,
    quotient,
    reshaped,
    tiled,
    transpose,
)
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import (
    Integers,
    axes_of,
    extents,
    integers,
    normal_axes,
    spread,
    with_axes,
    without_axes,
)
from treadle.frontend.building.values import Value, static
from treadle.frontend.onnx.registry import converts
from treadle.runtime.program import PIN_IT
from treadle.te.topi.shapes import (
    ONE,
    ZERO,
    Shape,
    inserted,
    size,
    without,
)


@converts("Shape")
def shape_of(b: Builder, data: Value, start: int = 0, end: int | None = None) -> Value:
    return Value.tracked([b.measured(extent) for extent in data.shape[start:end]])


@converts("Size")
def size_of(b: Builder, data: Value) -> Value:
    return Value.tracked(size(data.shape))


@converts("Expand")
def expand(b: Builder, data: Value, shape: Value) -> Value:
    wanted = extents(b, shape)
    result = b.broadcast([wanted, data.shape])
    for extent, chosen in zip(wanted[::-1], result[::-1], strict=False):
        if extent is not chosen:
            b.require_broadcast(extent, chosen)
    return b.expand(data, result)


@converts("Tile", since=6)
def tile(b: Builder, data: Value, repeats: Value) -> Value:
    counts = extents(b, repeats, "the repeats")
    if len(counts) != data.rank:
        raise BadValueError(f"expected {data.rank} repeats, but got {len(counts)}")
    return tiled(b, data, counts)


@converts("Reshape", since=5)
def reshape(b: Builder, data: Value, shape: Value, allowzero: int = 0) -> Value:
    wanted = integers(b, shape, "the shape")
    if not all(isinstance(n, tir.IntImm) or b.is_natural(n) for n in wanted):
        return _reshape_by_data(b, data, wanted, bool(allowzero))
    copied = [axis for axis, extent in enumerate(wanted) if extent == 0 and not allowzero]
    if max(copied, default=-1) >= data.rank:
        raise misfit(data.shape, wanted)
    for extent, own in zip(wanted, () if allowzero else data.shape, strict=False):
        if not (isinstance(extent, tir.IntImm) or b.facts.equal(extent, own)):
            # To copy the extent then would cost every run the knowledge that this is `extent`.
            rule = "a size in the new shape cannot be 0, which would stand for the input's %d"
            b.require(tir.op.any(extent != 0, own == 0), f"{rule}: {PIN_IT}", own)
    given = [data.shape[axis] if axis in copied else n for axis, n in enumerate(wanted)]
    return reshaped(b, data, inferred(b, data.shape, given))


def _reshape_by_data(b: Builder, data: Value, wanted: Shape, allowzero: bool) -> Value:
    """Only the run tells which extent is -1, and which are 0."""
    given = list(wanted)
    for axis, own in enumerate(() if allowzero else data.shape[: len(wanted)]):
        given[axis] = b.choose(wanted[axis] == 0, own, wanted[axis])
    free = sum((b.choose(extent == -1, ONE, ZERO) for extent in wanted), ZERO)
    b.require(free <= 1, "only one extent may be -1")
    stated = [b.extent(b.choose(n == -1, ONE, own)) for n, own in zip(wanted, given, strict=True)]
    total = size(data.shape)
    # Dividing, where multiplying could wrap around.
    rest = functools.reduce(lambda left, n: left // tir.op.maximum(n, 1), stated, total)
    b.require(tir.op.any(total == 0, rest > 0), "the shape must not have too many elements")
    pairs = zip(wanted, stated, strict=True)
    return reshaped(b, data, [b.extent(b.choose(n == -1, rest, own)) for n, own in pairs])


@converts("Flatten")
def flatten(b: Builder, data: Value, axis: int = 1) -> Value:
    split = axis if axis == data.rank else data.axis(axis)
    return b.reshape(data, [size(data.shape[:split]), size(data.shape[split:])])


@converts("Squeeze")
def squeeze(b: Builder, data: Value, axes: Integers | None = None) -> Value:
    named = axes_of(b, axes, data.rank)
    if axes is None:
        for extent in data.shape:
            if not isinstance(extent, tir.IntImm):
                rule = "with no `axes`, a symbolic extent of 1 would change the rank"
                b.require(extent != 1, f"{rule}: {PIN_IT}")
        named = [tir.index(axis) for axis, extent in enumerate(data.shape) if extent == 1]
    shape = spread(b, named, [ONE] * len(named), data.shape)
    if (dropped := static(named)) is not None:
        return b.reshape(b.conform(data, shape), without(shape, dropped))
    for own, extent in zip(data.shape, shape, strict=True):
        b.require_equal(own, extent, "the extent of a squeezed axis")
    return b.reshape(data, without_axes(b, data.shape, named))


@converts("Unsqueeze")
def unsqueeze(b: Builder, data: Value, axes: Integers) -> Value:
    given = integers(b, axes, "the axes")
    named = normal_axes(b, given, data.rank + len(given))
    if (added := static(named)) is not None:
        return b.reshape(data, inserted(data.shape, added, [ONE] * len(added)))
    return b.reshape(data, with_axes(b, data.shape, named))


converts("Transpose")(transpose)


_Blocks = Literal["DCR", "CRD"]


@converts("DepthToSpace")
def depth_to_space(b: Builder, data: Value, blocksize: int, mode: _Blocks = "DCR") -> Value:
    (batch, depth, height, width), side = data.extents(4, "the input"), tir.index(blocksize)
    channels = quotient(b, quotient(b, depth, blocksize, "the depth"), blocksize, "the depth")
    split = [side, side, channels] if mode == "DCR" else [channels, side, side]
    order = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    moved = transpose(b, b.reshape(data, [batch, *split, height, width]), order)
    return b.reshape(moved, [batch, channels, size([height, side]), size([width, side])])


@converts("SpaceToDepth")
def space_to_depth(b: Builder, data: Value, blocksize: int, mode: _Blocks = "DCR") -> Value:
    (batch, channels, *space), side = data.extents(4, "the input"), tir.index(blocksize)
    height, width = (quotient(b, extent, blocksize, "a spatial extent") for extent in space)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = transpose(b, b.reshape(data, [batch, channels, height, side, width, side]), order)
    return b.reshape(moved, [batch, size([channels, side, side]), height, width])
