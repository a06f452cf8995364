"""Operators that read a shape, or give the same elements in another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

from treadle import tir
from treadle.errors import BadValueError
from treadle.frontend.onnx.builder import Builder
from treadle.frontend.onnx.integers import (
    Integers,
    axes_of,
    extents,
    integers,
    normal_axes,
    spread,
    with_axes,
    without_axes,
)
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.values import Value, is_static, static
from treadle.relax import op
from treadle.te.topi.shapes import ONE, ZERO, Shape, inserted, normalize_axes, shown, size, without
from treadle.tir import PrimExpr


@converts("Shape")
def shape_of(b: Builder, data: Value, start: int = 0, end: int | None = None) -> Value:
    return Value.tracked([b.simplify(extent) for extent in data.shape[start:end]])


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
    return b.stretch(data, result)


@converts("Tile", since=6)
def tile(b: Builder, data: Value, repeats: Value) -> Value:
    counts = extents(b, repeats, "the repeats")
    if len(counts) != data.rank:
        raise BadValueError(f"expected {data.rank} repeats, but got {len(counts)}")
    pairs = list(zip(counts, data.shape, strict=True))
    once = b.reshape(data, [extent for own in data.shape for extent in (ONE, own)])
    copies = b.stretch(once, [extent for pair in pairs for extent in pair])
    return b.reshape(copies, list(map(size, pairs)))


@converts("Reshape", since=5)
def reshape(b: Builder, data: Value, shape: Value, allowzero: int = 0) -> Value:
    wanted = integers(b, shape, "the shape")
    if not all(isinstance(n, tir.IntImm) or b.facts.prove(n >= 0) for n in wanted):
        return _reshape_by_data(b, data, wanted, bool(allowzero))
    free = [axis for axis, extent in enumerate(wanted) if extent == -1]
    copied = [axis for axis, extent in enumerate(wanted) if extent == 0 and not allowzero]
    if len(free) > 1 or max(copied, default=-1) >= data.rank:
        raise _misfit(data, wanted)
    for extent, own in zip(wanted, () if allowzero else data.shape, strict=False):
        if not (isinstance(extent, tir.IntImm) or b.facts.equal(extent, own)):
            # To copy the extent then would cost every run the knowledge that this is `extent`.
            rule = "a size in the new shape cannot be 0, which would stand for the input's %d"
            b.require(tir.op.any(extent != 0, own == 0), rule, own)
    given = [
        data.shape[axis] if axis in copied else b.extent(extent)
        for axis, extent in enumerate(wanted)
        if axis not in free
    ]
    total = size(data.shape)
    if free:
        rest = size(given)
        if rest == 0:
            raise _misfit(data, wanted)
        quotient = b.simplify(total // rest)
        if not b.facts.equal(quotient * rest, total):  # the division is left for run time
            quotient = b.simplify(total // tir.op.maximum(rest, 1))
        given.insert(free[0], quotient)
    if is_static([size(given), total]) and size(given) != total:
        raise _misfit(data, wanted)
    return reshaped(b, data, given)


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


def reshaped(b: Builder, data: Value, shape: Shape) -> Value:
    """The same elements in a shape that must hold them."""
    b.require_equal(size(shape), size(data.shape), "the number of elements in the new shape")
    return b.reshape(data, shape)


def _misfit(data: Value, wanted: Shape) -> BadValueError:
    return BadValueError(f"cannot reshape {shown(data.shape)} to {shown(wanted)}")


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
                rule = "with no `axes`, a symbolic extent of 1 would change the rank: pin it"
                b.require(extent != 1, rule)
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


@converts("Transpose")
def transpose(b: Builder, data: Value, perm: Sequence[int] | None = None) -> Value:
    order = list(range(data.rank))[::-1] if perm is None else normalize_axes(perm, data.rank)
    if len(order) != data.rank:
        raise BadValueError(f"{order} is no permutation of {data.rank} axes")
    if data.elements is not None:
        return Value.tracked(data.elements.transpose(order), data.dtype)
    return b.call(op.permute_dims, data, order)


def quotient(b: Builder, extent: PrimExpr, parts: int, role: str) -> PrimExpr:
    """An extent that must divide into so many parts."""
    if parts < 1:
        raise BadValueError(f"{role} cannot be divided by {parts}")
    b.require(extent % parts == 0, f"{role} must be a multiple of {parts}, but is %d", extent)
    return b.simplify(extent // parts)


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
