"""Operators that sort, rank or count elements."""

from __future__ import annotations

from collections.abc import Callable

from treadle import relax, tir
from treadle.dtype import INT64, DataType
from treadle.frontend.building.arithmetic import where
from treadle.frontend.building.arrangement import concat, positions
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import top_k
from treadle.frontend.building.integers import integer, sizes
from treadle.frontend.building.values import Value
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.elementwise import apply, promoted
from treadle.frontend.torch.operators.indexing import gather_elements, scatter
from treadle.frontend.torch.operators.shapes import axis_of, with_rank
from treadle.frontend.torch.operators.slicing import narrow, select
from treadle.frontend.torch.registry import Operand, Size, converts
from treadle.relax import op
from treadle.te.topi import scan, sets, sorting
from treadle.te.topi.shapes import ONE
from treadle.tir import PrimExpr


@converts("argsort argsort.stable")
def argsort(b: Builder, x: Value, dim: int, descending: bool) -> Value:
    return b.reshape(b.call(op.argsort, with_rank(b, x, 1), dim, descending, INT64), x.shape)


@converts("sort sort.stable")
def sort(b: Builder, x: Value, dim: int, descending: bool) -> list[Value]:
    order = argsort(b, x, dim, descending)
    return [gather_elements(b, x, dim, order), order]


@converts("topk")
def extremes(b: Builder, x: Value, k: Size, dim: int, largest: bool, sorted: bool) -> list[Value]:
    both = top_k(b, with_rank(b, x, 1), Value.tracked(tir.index(k)), dim, largest)
    return both if x.rank else [b.single(value, "the result") for value in both]


@converts("kthvalue")
def kth_value(b: Builder, x: Value, k: Size, dim: int, keep: bool) -> list[Value]:
    b.require(tir.index(k) >= 1, "`k` counts from 1, but is %d", tir.index(k))
    both = sort(b, with_rank(b, x, 1), dim, False)
    if keep and x.rank:
        return [narrow(b, value, dim, k - 1, 1) for value in both]
    return [select(b, value, dim, k - 1) for value in both]


@converts("searchsorted.Tensor searchsorted.Scalar")
def search(
    b: Builder,
    bounds: Value,
    values: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
) -> Value:
    bounds = bounds if sorter is None else gather_elements(b, bounds, -1, sorter)
    operands = (as_tensor(b, x, promoted(bounds, values)) for x in (bounds, values))
    return b.kernel(sorting.searchsorted, *operands, right or side == "right")


def _running(name: str, better: Callable[[PrimExpr, PrimExpr], PrimExpr]) -> None:
    @converts(name)
    def convert(b: Builder, x: Value, dim: int) -> list[Value]:
        """Of equal elements, the last counts."""
        rows, axis = with_rank(b, x, 1), axis_of(x, dim)
        best = b.kernel(scan.scanop, rows, better, 0, name, axis)
        is_best = b.call(op.equal, rows, best)
        if x.dtype.is_float:
            is_best = b.call(op.logical_or, is_best, b.call(op.isnan, rows))
        places = positions(b, rows.shape[axis], rows.rank - axis - 1)
        places = where(b, is_best, places, b.scalar(0, INT64))
        latest = b.kernel(scan.scanop, places, tir.op.maximum, 0, name, axis)
        return [b.reshape(value, x.shape) for value in (best, latest)]


_running("cummax", tir.op.maximum)
_running("cummin", tir.op.minimum)


@converts("_unique2")
def unique(b: Builder, x: Value, sorted: bool, has_inverse: bool, has_counts: bool) -> list[Value]:
    """The result is always sorted, as it is in PyTorch on a CPU."""
    count, inverse = b.kernels(sets.groups, x, None, True)
    values, _, counts = b.kernels(sets.unique, x, inverse, *sizes(b, count), None)
    empty = b.stretch(b.scalar(0, INT64), [tir.index(0)])
    return [
        values,
        b.reshape(inverse, x.shape) if has_inverse else empty,
        counts if has_counts else empty,
    ]


def _bound(b: Builder, build: Callable[..., relax.Expr], x: Value) -> PrimExpr:
    """The least or the greatest of zero and a vector of integers."""
    joined = concat(b, b.cast(x, INT64), b.stretch(b.scalar(0, INT64), [ONE]), axis=0)
    return integer(b, b.call(build, joined), "a bound")


def _require_counts(b: Builder, x: Value, role: str) -> None:
    least = _bound(b, op.min, x)
    b.require(least >= 0, f"{role} cannot be negative, but is %d", least)


@converts("bincount")
def bin_count(
    b: Builder, x: Value, weights: Value | None, least: Size, *, dtype: DataType
) -> Value:
    bins = apply(b, op.add, INT64, x, 1)
    _require_counts(b, x, "a bin")
    count = b.extent(tir.op.maximum(_bound(b, op.max, bins), tir.index(least)))
    zeros = b.stretch(b.scalar(0, dtype), [count])
    return scatter(b, zeros, 0, b.cast(x, INT64), weights or 1, reduce="add")


@converts("repeat_interleave.Tensor")
def repeated_positions(b: Builder, counts: Value, *, output_size: Size | None) -> Value:
    _require_counts(b, counts, "a count")
    counts = b.cast(counts, INT64)
    total = b.extent(integer(b, b.call(op.sum, counts), "the sum of the counts"))
    if output_size is not None:
        b.require_equal(total, tir.index(output_size), "the sum of the counts")
        total = b.extent(tir.index(output_size))
    return b.kernel(sorting.searchsorted, b.call(op.cumsum, counts, 0), positions(b, total), True)
