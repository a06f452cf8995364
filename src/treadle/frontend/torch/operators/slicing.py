"""Operators that cut, join or pad tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from treadle import te, tir
from treadle.dtype import DataType
from treadle.frontend.building.arrangement import concat, part, parts_of, stack
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import BEYOND
from treadle.frontend.building.padding import padded
from treadle.frontend.building.values import Value
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.shapes import unsqueeze
from treadle.frontend.torch.registry import Ints, Operand, Size, converts
from treadle.relax import op
from treadle.relax.sections import Section
from treadle.te.topi.shapes import ZERO, Index, is_constant, replaced, size, without
from treadle.tir import PrimExpr
from treadle.tir.op import ceildiv, maximum, minimum

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _bounds(b: Builder, extent: PrimExpr, start: Size | None, end: Size | None) -> list[PrimExpr]:
    """Counted from the front, and cut off at the ends of the axis."""
    ends = [ZERO if start is None else start, BEYOND if end is None else end]
    bounds = []
    for at in ends:
        if isinstance(at, int) and abs(at) >= BEYOND:
            bounds.append(extent if at > 0 else ZERO)
        else:
            at = tir.index(at)
            bounds.append(b.extent(b.choose(at < 0, maximum(at + extent, 0), minimum(at, extent))))
    return bounds


def _count(b: Builder, first: PrimExpr, last: PrimExpr, step: int) -> PrimExpr:
    return b.extent(ceildiv(maximum(last - first, 0), step))


@converts("slice.Tensor")
def slice_(
    b: Builder, x: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    extent = x.shape[axis := x.axis(dim)]
    first, last = _bounds(b, extent, start, end)
    if step == 1 and is_constant(first, 0) and b.facts.equal(last, extent):
        return x
    if isinstance(start, int) and 0 < start < BEYOND:
        first = tir.index(start)  # a start beyond the end needs no clamping, as nothing is read
    count = _count(b, first, last, step)
    if b.keeps_state:
        return b.call(Section.sliced(x.shape, axis, first, count, step).read, x)
    return b.kernel(_sliced, x, axis, first, count, step)


def _sliced(x: te.Tensor, axis: int, first: PrimExpr, count: PrimExpr, step: int) -> te.Tensor:
    def element(i: Index) -> PrimExpr:
        return x(*replaced(i, axis, first + i[axis] * step))

    return te.tabulate(replaced(x.shape, axis, count), element, "slice")


def _position(b: Builder, index: Size, extent: PrimExpr, count: Size = 1) -> PrimExpr:
    """Where so many elements start, counted from the front. They must lie inside the axis."""
    at = tir.index(index)
    rule = "the index %d is outside an axis of extent %d"
    first = b.choose(at < 0, at + extent, at)
    b.require(tir.op.all(first >= 0, first + count <= extent), rule, at, extent)
    return b.signed(first)


@converts("narrow")
def narrow(b: Builder, x: Value, dim: int, start: Size, length: Size) -> Value:
    axis, count = x.axis(dim), b.extent(tir.index(length))
    first = _position(b, start, x.shape[axis], count)
    if b.keeps_state and x.elements is None:
        return b.call(Section.sliced(x.shape, axis, first, count).read, x)
    return part(b, x, axis, first, first + count, inbound=True)


@converts("select.int")
def select(b: Builder, x: Value, dim: int, index: Size) -> Value:
    return b.reshape(narrow(b, x, dim, index, 1), without(x.shape, [x.axis(dim)]))


@converts("slice_scatter")
def slice_scatter(
    b: Builder, x: Value, source: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    first, last = _bounds(b, x.shape[axis := x.axis(dim)], start, end)
    shape = replaced(x.shape, axis, _count(b, first, last, step))
    return _overlay(b, x, b.expand(b.cast(source, x.dtype), shape), axis, first, step)


def _overlay(b: Builder, old: Value, new: Value, axis: int, first: PrimExpr, step: int) -> Value:
    if b.keeps_state:
        return b.call(Section.sliced(old.shape, axis, first, new.shape[axis], step).write, old, new)
    return b.kernel(_overlaid, old, new, axis, first, step)


def _overlaid(old: te.Tensor, new: te.Tensor, axis: int, first: PrimExpr, step: int) -> te.Tensor:
    def element(i: Index) -> PrimExpr:
        past = i[axis] - first
        is_new = tir.op.all(past >= 0, past % step == 0, past // step < new.shape[axis])
        return tir.op.if_then_else(is_new, new(*replaced(i, axis, past // step)), old(*i))

    return te.tabulate(old.shape, element, "slice_scatter")


@converts("select_scatter")
def select_scatter(b: Builder, x: Value, source: Value, dim: int, index: Size) -> Value:
    first = _position(b, index, x.shape[axis := x.axis(dim)])
    row = b.expand(b.cast(source, x.dtype), without(x.shape, [axis]))
    return _overlay(b, x, unsqueeze(b, row, axis), axis, first, 1)


@converts("split_with_sizes split.sizes unsafe_split_with_sizes")
def split_as(b: Builder, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    return parts_of(b, x, x.axis(dim), list(map(tir.index, sizes)))


@converts("split.Tensor unsafe_split.Tensor")
def split(b: Builder, x: Value, width: Size, dim: int, *, node: fx.Node) -> list[Value]:
    """The number of parts was settled by the export."""
    whole, each = len(node.meta["val"]) - 1, tir.index(width)
    rest = x.shape[x.axis(dim)] - each * whole
    b.require(rest <= each, f"the axis must split into {whole + 1} parts, as it did on export")
    return split_as(b, x, [*[each] * whole, rest], dim)


@converts("chunk unsafe_chunk")
def chunk(b: Builder, x: Value, count: int, dim: int, *, node: fx.Node) -> list[Value]:
    return split(b, x, b.simplify(ceildiv(x.shape[x.axis(dim)], count)), dim, node=node)


@converts("unbind.int")
def unbind(b: Builder, x: Value, dim: int, *, node: fx.Node) -> list[Value]:
    rows = split_as(b, x, [1] * len(node.meta["val"]), dim)
    return [b.reshape(row, without(x.shape, [x.axis(dim)])) for row in rows]


@converts("cat concat concatenate")
def cat(b: Builder, parts: Sequence[Value], dim: int, *, dtype: DataType) -> Value:
    """An empty vector may stand among tensors of any rank."""
    kept = [x for x in parts if not (x.rank == 1 and is_constant(x.shape[0], 0))]
    return concat(b, *(b.cast(x, dtype) for x in kept), axis=dim) if kept else parts[0]


@converts("stack")
def stacked(b: Builder, parts: Sequence[Value], dim: int, *, dtype: DataType) -> Value:
    return stack(b, [b.cast(x, dtype) for x in parts], dim)


@converts("roll")
def roll(b: Builder, x: Value, shifts: Sequence[Size], dims: Ints) -> Value:
    rolled = x if dims else b.reshape(x, [size(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = b.kernel(_rolled, rolled, rolled.axis(dim), tir.index(shift))
    return b.reshape(rolled, x.shape)


def _rolled(x: te.Tensor, axis: int, shift: PrimExpr) -> te.Tensor:
    def element(i: Index) -> PrimExpr:
        return x(*replaced(i, axis, (i[axis] - shift) % maximum(x.shape[axis], 1)))

    return te.tabulate(x.shape, element, "roll")


@converts("pad")
def pad(b: Builder, x: Value, widths: Sequence[Size], mode: str, fill: Operand | None) -> Value:
    """`widths` has a pair for the last axis, then for the one before it, and so on."""
    sides = [*map(tir.index, widths), *[ZERO] * (2 * x.rank - len(widths))]
    before, after = sides[-2::-2], sides[::-2]
    value = as_tensor(b, 0 if fill is None else fill, x.dtype)
    if mode in ("constant", "circular"):
        return padded(b, x, before, after, value, _MODES[mode])
    # These modes read what a negative width removes, so that is cut off last.
    for limit, how in (maximum, _MODES[mode]), (minimum, "constant"):
        front, back = ([b.simplify(limit(n, 0)) for n in side] for side in (before, after))
        x = padded(b, x, front, back, value, how)
    return x


converts("constant_pad_nd")(lambda b, x, widths, fill: pad(b, x, widths, "constant", fill))
for _rank in (1, 2, 3):
    converts(f"reflection_pad{_rank}d")(lambda b, x, widths: pad(b, x, widths, "reflect", 0))
    converts(f"replication_pad{_rank}d")(lambda b, x, widths: pad(b, x, widths, "replicate", 0))

converts("tril")(lambda b, x, diagonal: b.call(op.tril, x, tir.index(diagonal)))
converts("triu")(lambda b, x, diagonal: b.call(op.triu, x, tir.index(diagonal)))
