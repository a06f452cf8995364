"""Operators that count: distinct elements, histograms, repetitions and runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf

from torch import fx, int64

from treadle import relax, tir
from treadle.dtype import BOOL, FLOAT64, INT64, DataType
from treadle.errors import UnsupportedError
from treadle.frontend.building.arithmetic import add, divide, minimum, multiply, subtract, where
from treadle.frontend.building.arrangement import concat, positions
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import integer
from treadle.frontend.building.statistics import Over
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.control import assertion
from treadle.frontend.torch.operators.creation import linspace
from treadle.frontend.torch.operators.elementwise import apply
from treadle.frontend.torch.operators.indexing import scatter
from treadle.frontend.torch.operators.shapes import flatten
from treadle.frontend.torch.operators.slicing import narrow, pad, roll, select, slice_
from treadle.frontend.torch.registry import Floats, Ints, Operand, Size, converts
from treadle.relax import op
from treadle.te.topi import sets, sorting
from treadle.te.topi.shapes import ONE, ZERO, is_constant, replaced, size, without
from treadle.tir import PrimExpr


def _bound(b: Builder, build: Callable[..., relax.Expr], x: Value) -> PrimExpr:
    """The least or the greatest of zero and a vector of integers."""
    joined = concat(b, b.cast(x, INT64), b.expand(b.scalar(0, INT64), [ONE]), axis=0)
    return integer(b, b.call(build, joined), "a bound")


def _require_counts(b: Builder, x: Value, role: str) -> None:
    least = _bound(b, op.min, x)
    b.require(least >= 0, f"{role} cannot be negative, but is %d", least)


def _distinct(b: Builder, x: Value, groups: Value, axis: int | None, *wanted: bool) -> list[Value]:
    """A slice from each group, then if they are wanted each slice's group and each group's size."""
    count = b.extent(_bound(b, op.max, apply(b, op.add, INT64, groups, 1)))
    values, _, counts = b.kernels(sets.unique, x, groups, count, axis)
    inverse = b.reshape(groups, x.shape) if axis is None else groups
    empty = b.expand(b.scalar(0, INT64), [ZERO])
    return [
        values,
        *(v if keep else empty for v, keep in zip((inverse, counts), wanted, strict=True)),
    ]


def _require_traced_indices(node: fx.Node) -> None:
    """PyTorch 2.10 traces the inverse and the counts with the dtype of the input."""
    used = (field.meta["val"] for field in node.users if field.users and field.args[1])
    if any(traced.dtype != int64 for traced in used):
        raise UnsupportedError("this PyTorch traces a wrong dtype for `unique`: update it")


@converts("_unique2")
def unique(
    b: Builder, x: Value, sorted: bool, has_inverse: bool, has_counts: bool, *, node: fx.Node
) -> list[Value]:
    """The result is always sorted, as it is in PyTorch on a CPU. Each NaN is distinct."""
    _require_traced_indices(node)
    _, groups = b.kernels(sets.groups, x, None, True)
    if x.dtype.is_float:
        is_nan = b.call(op.isnan, flatten(b, x, 0, -1))
        earlier = b.call(op.cumsum, b.cast(is_nan, INT64), 0, exclusive=True)
        groups = where(b, is_nan, add(b, groups, earlier), groups)
    return _distinct(b, x, groups, None, has_inverse, has_counts)


@converts("unique_dim")
def unique_slices(b: Builder, x: Value, dim: int, *options: bool, node: fx.Node) -> list[Value]:
    """On a CPU, PyTorch gives all three results whatever it is asked for."""
    _require_traced_indices(node)
    _, groups = b.kernels(sets.groups, x, x.axis(dim), True)
    return _distinct(b, x, groups, x.axis(dim), True, True)


@converts("unique_consecutive")
def unique_runs(
    b: Builder, x: Value, has_inverse: bool, has_counts: bool, dim: int | None, *, node: fx.Node
) -> list[Value]:
    _require_traced_indices(node)
    if dim is not None and node.meta["val"][0].ndim != x.rank:
        raise UnsupportedError(
            f"PyTorch traced a wrong shape for `dim={dim}`: count from the front"
        )
    rows, axis = (flatten(b, x, 0, -1), 0) if dim is None else (x, x.axis(dim))
    differs = b.cast(b.call(op.not_equal, rows, roll(b, rows, [1], [axis])), INT64)
    changes = Over(b, without(range(rows.rank), [axis]), False)(op.sum, differs)
    places = positions(b, rows.shape[axis])
    starts = b.cast(apply(b, op.logical_and, BOOL, changes, places), INT64)
    groups = b.call(op.cumsum, starts, 0)
    if dim is None:
        return _distinct(b, x, groups, None, has_inverse, has_counts)
    return _distinct(b, rows, groups, axis, True, True)


def _tally(b: Builder, bins: Value, count: PrimExpr, weights: Value | None) -> Value:
    """The sum of the weights in each bin, in a type that counts exactly."""
    zeros = b.expand(b.scalar(0, INT64 if weights is None else FLOAT64), [count])
    return scatter(b, zeros, 0, b.cast(bins, INT64), weights or 1, reduce="add")


@converts("bincount")
def bin_count(
    b: Builder, x: Value, weights: Value | None, least: Size, *, dtype: DataType
) -> Value:
    if weights is not None and not dtype.is_float:
        raise UnsupportedError("this PyTorch traces a weighted bincount as integers: update it")
    bins = apply(b, op.add, INT64, x, 1)
    _require_counts(b, x, "a bin")
    count = b.extent(tir.op.maximum(_bound(b, op.max, bins), tir.index(least)))
    return _tally(b, x, count, weights)


@converts("repeat_interleave.Tensor")
def repeated_positions(b: Builder, counts: Value, *, output_size: Size | None) -> Value:
    _require_counts(b, counts, "a count")
    counts = b.cast(counts, INT64)
    total = b.extent(integer(b, b.call(op.sum, counts), "the sum of the counts"))
    if output_size is not None:
        b.require_equal(total, tir.index(output_size), "the sum of the counts")
        total = b.extent(tir.index(output_size))
    return b.kernel(sorting.searchsorted, b.call(op.cumsum, counts, 0), positions(b, total), True)


@converts("segment_reduce")
def reduce_segments(
    b: Builder,
    x: Value,
    how: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Value:
    """Each row of `offsets` or `lengths` cuts `axis` into runs. The mean of none is `initial`."""
    axis, x = x.axis(axis), b.precise(x)
    if offsets is None:
        assert lengths is not None
        offsets = b.call(op.cumsum, pad(b, b.cast(lengths, INT64), [1, 0], "constant", 0), axis)
    count = b.extent(offsets.shape[axis] - 1)
    places = b.expand(positions(b, x.shape[axis]), x.shape[: axis + 1])
    # What lies before the first run or after the last goes to one more, which is then dropped.
    runs = b.kernel(sorting.searchsorted, b.cast(offsets, INT64), places, True)
    runs = b.expand(b.reshape(runs, [*runs.shape, *[ONE] * (x.rank - axis - 1)]), x.shape)

    def combined(start: float, terms: Operand, how: str) -> Value:
        starts = b.expand(b.scalar(start, x.dtype), replaced(x.shape, axis, count + 2))
        return narrow(b, scatter(b, starts, axis, runs, terms, reduce=how), axis, 1, count)

    neutral = {"prod": 1, "max": -inf, "min": inf}.get(how, 0)
    result = combined(neutral if initial is None else initial, x, "sum" if how == "mean" else how)
    if how != "mean":
        return result
    terms = combined(0, 1, "sum")
    return divide(b, result, terms if initial is None else apply(b, op.maximum, x.dtype, terms, 1))


def _range(b: Builder, x: Value, given: Floats, margin: float) -> list[Value]:
    """The ends of a histogram, by default those of the vector `x`. Equal ones move apart."""
    if given or is_constant(x.shape[0], 0):
        low, high = (as_tensor(b, end, FLOAT64) for end in given or (0, 1))
    else:
        low, high = (b.cast(b.call(build, x), FLOAT64) for build in (op.min, op.max))
        is_finite = b.call(op.isfinite, subtract(b, high, low))
        is_empty = as_tensor(b, x.shape[0] == 0, BOOL)
        message = "the range of a histogram must be finite"
        assertion(b, apply(b, op.logical_or, BOOL, is_finite, is_empty), message)
    gap = where(b, b.call(op.equal, low, high), b.scalar(margin, FLOAT64), b.scalar(0, FLOAT64))
    return [b.cast(end, x.dtype) for end in (subtract(b, low, gap), add(b, high, gap))]


def _is_between(b: Builder, x: Value, low: Value, high: Value) -> Value:
    return b.map("between", lambda x, lo, hi: (lo <= x) & (x <= hi), x, low, high, dtype=BOOL)


def _binned(
    b: Builder, bins: Value, is_inside: Value, count: PrimExpr, weights: Value | None = None
) -> Value:
    """What belongs in no bin goes to one more, which is then dropped."""
    bins = where(b, is_inside, bins, as_tensor(b, count))
    return narrow(b, _tally(b, bins, count + 1, weights), 0, 0, count)


@converts("histc")
def even_histogram(b: Builder, x: Value, count: int, least: float, most: float) -> Value:
    """The steps are PyTorch's, in the operand's dtype, since their rounding decides a bin."""
    x = flatten(b, x, 0, -1)
    low, high = _range(b, x, None if least == most else [least, most], 1)
    scaled = multiply(b, subtract(b, x, low), as_tensor(b, count, x.dtype))
    bins = b.cast(divide(b, scaled, subtract(b, high, low)), INT64)
    bins = minimum(b, bins, b.scalar(count - 1, INT64))
    return _binned(b, bins, _is_between(b, x, low, high), tir.index(count))


def _columns(b: Builder, x: Value) -> list[Value]:
    """Each coordinate of the points that lie along the last axis."""
    [rank] = fixed(x.shape[-1:], "the number of coordinates")
    return [flatten(b, select(b, x, -1, axis), 0, -1) for axis in range(rank)]


@converts("_histogramdd_bin_edges")
def bin_edges(
    b: Builder,
    x: Value,
    counts: Ints,
    *,
    range: Floats,
    weight: Value | None = None,
    density: bool = False,
) -> list[Value]:
    """The weights and the density do not move them."""
    edges = []
    for axis, (column, count) in enumerate(zip(_columns(b, x), counts, strict=True)):
        low, high = _range(b, column, range and range[2 * axis : 2 * axis + 2], 0.5)
        edges.append(linspace(b, low, high, count + 1, dtype=x.dtype))
    return edges


@converts("_histogramdd_from_bin_tensors")
def histogram_of_points(
    b: Builder, x: Value, edges: Sequence[Value], *, weight: Value | None, density: bool
) -> Value:
    """A bin holds its lower edge, and the last its upper one too."""
    shape = [b.extent(each.shape[0] - 1) for each in edges]
    bins, is_inside, volumes = b.scalar(0, INT64), b.scalar(True, BOOL), b.scalar(1, FLOAT64)
    for column, each, count in zip(_columns(b, x), edges, shape, strict=True):
        own = b.kernel(sorting.searchsorted, slice_(b, each, 0, 1, -1, 1), column, True)
        bins = add(b, apply(b, op.multiply, INT64, bins, count), own)
        is_between = _is_between(b, column, select(b, each, 0, 0), select(b, each, 0, -1))
        is_inside = apply(b, op.logical_and, BOOL, is_inside, is_between)
        ends = narrow(b, each, 0, 1, count), narrow(b, each, 0, 0, count)
        widths = apply(b, op.subtract, FLOAT64, *ends)
        volumes = multiply(b, b.reshape(volumes, [*volumes.shape, ONE]), widths)
    weights = weight and flatten(b, weight, 0, -1)
    counts = b.reshape(_binned(b, bins, is_inside, size(shape), weights), shape)
    if not density:
        return counts
    return divide(b, apply(b, op.divide, FLOAT64, counts, b.call(op.sum, counts)), volumes)


@converts("_histogramdd_from_bin_cts")
def even_histogram_of_points(
    b: Builder, x: Value, counts: Ints, *, range: Floats, weight: Value | None, density: bool
) -> Value:
    edges = bin_edges(b, x, counts, range=range)
    return histogram_of_points(b, x, edges, weight=weight, density=density)


@converts("histogram.bins_tensor histogram.bin_ct")
def histogram(
    b: Builder,
    x: Value,
    bins: Value | int,
    *,
    range: Floats = None,
    weight: Value | None,
    density: bool,
) -> list[Value]:
    points = b.reshape(x, [size(x.shape), ONE])
    edges = [bins] if isinstance(bins, Value) else bin_edges(b, points, [bins], range=range)
    return [histogram_of_points(b, points, edges, weight=weight, density=density), *edges]
