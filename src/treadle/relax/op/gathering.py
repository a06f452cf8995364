"""Operators that read and write at positions that come from data.

A negative position counts from the end, and one outside its axis is an error at run time.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle import te, tir
from treadle.dtype import INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.node import node
from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged, along_axis
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.inference import (
    broadcast,
    common_dtype,
    extents,
    require_axes,
    require_integer,
    require_rank,
    tensor,
    tensors_in,
)
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import (
    UNKNOWN_NDIM,
    PrimStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.te import topi
from treadle.te.topi import gathering, shapes


def _elements(data: TensorStructInfo, indices: TensorStructInfo, axis: int) -> TensorStructInfo:
    require_integer(indices, "indices")
    require_axes(data, axis)
    if data.ndim == UNKNOWN_NDIM:
        return tensor(UNKNOWN_NDIM, data.dtype, data, indices)
    require_rank(indices, data.ndim, "indices")
    if data.extents is not None and indices.extents is not None:
        gathering.require_elements_within(data.extents, indices.extents, axis % data.ndim)
    return tensor(data.ndim if indices.shape is None else indices.shape, data.dtype, data, indices)


def _slices(data: TensorStructInfo, indices: TensorStructInfo, batch_dims: int) -> TensorStructInfo:
    require_integer(indices, "indices")
    if data.ndim == UNKNOWN_NDIM or indices.extents is None:
        return tensor(UNKNOWN_NDIM, data.dtype, data, indices)
    length = gathering.tuple_length(indices.extents, -1, data.ndim, batch_dims)
    if data.extents is None:
        return tensor(indices.ndim - 1 + data.ndim - batch_dims - length, data.dtype, data, indices)
    shape, _ = gathering.selected_shape(data.extents, indices.extents, -1, batch_dims)
    return tensor(shape, data.dtype, data, indices)


def _indexed(data: TensorStructInfo, indices: TupleStructInfo) -> TensorStructInfo:
    parts = tensors_in(indices, "indices")
    for position, part in enumerate(parts):
        require_integer(part, f"indices[{position}]")
    outer = broadcast(data.dtype, *parts)
    if data.ndim != UNKNOWN_NDIM:
        gathering.require_index_count(len(parts), data.ndim)
    if UNKNOWN_NDIM in (data.ndim, outer.ndim):
        return tensor(UNKNOWN_NDIM, data.dtype, data, outer)
    if data.extents is None or outer.extents is None:
        return tensor(outer.ndim + data.ndim - len(parts), data.dtype, data, outer)
    return tensor([*outer.extents, *data.extents[len(parts) :]], data.dtype, data, outer)


@node()
class Gather(Operator):
    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def gradient(self, g: Term, y: Term, data: Term, indices: Term) -> Partials:
        return g.routed_back(data, lambda x: call(self, x, indices))


@node("relax.gather_elements")
class GatherElements(Gather):
    """Each index replaces its own coordinate along `axis`."""

    axis: int = 0

    rearranged = along_axis

    def infer(self, data: TensorStructInfo, indices: TensorStructInfo) -> StructInfo:
        return _elements(data, indices, self.axis)

    def lower(self, data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        return topi.gather(data, self.axis, indices)


@node("relax.gather_nd")
class GatherND(Gather):
    """The last axis of `indices` holds coordinates, for the axes that follow the batch axes."""

    batch_dims: int = 0

    def infer(self, data: TensorStructInfo, indices: TensorStructInfo) -> StructInfo:
        return _slices(data, indices, self.batch_dims)

    def lower(self, data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        return topi.gather_nd(data, indices, self.batch_dims, coordinate_axis=-1)


@node("relax.index_tensor")
class IndexTensor(Gather):
    """NumPy's `data[a, b]`, for a tuple of integer tensors that broadcast against each other."""

    def infer(self, data: TensorStructInfo, indices: TupleStructInfo) -> StructInfo:
        return _indexed(data, indices)

    def lower(self, data: te.Tensor, indices: Sequence[te.Tensor]) -> te.Tensor:
        return topi.index_tensor(data, indices)


def _updated(
    data: TensorStructInfo, updates: TensorStructInfo, selected: TensorStructInfo
) -> StructInfo:
    common_dtype(data=data, updates=updates)
    if selected.ndim != UNKNOWN_NDIM:
        require_rank(updates, selected.ndim, "updates")
    if selected.extents is not None and updates.extents is not None:
        shapes.require_shape(updates.extents, selected.extents, "updates")
    return data.replace(vdevice=tensor(0, data.dtype, selected, updates).vdevice)


def _scatter_gradient(
    write: Operator, read: Operator, reduction: str, g: Term, indices: Term
) -> Partials:
    """`read` gathers from where `write` scatters to."""
    picked = call(read, g, indices)
    if reduction == "add":
        return [g, None, picked]
    if reduction != "update":
        raise UnsupportedError(f"{write.op.name} has no gradient for the reduction {reduction!r}")
    turns = picked.positions()
    is_last = call(read, call(write, g.zeros_like(INT64), indices, turns), indices).equal(turns)
    return [call(write, g, indices, picked.zeros_like()), None, picked.where(is_last)]


@node("relax.scatter_elements")
class ScatterElements(Operator):
    """A copy of `data`, updated where `gather_elements` reads. Of several updates, the last wins.

    With the `reduction` "add", "mul", "min", "max" or "mean", all combine with the old value.
    """

    axis: int = 0
    reduction: str = "update"

    rearranged = along_axis

    def infer(
        self, data: TensorStructInfo, indices: TensorStructInfo, updates: TensorStructInfo
    ) -> StructInfo:
        gathering.require_reduction(self.reduction)
        return _updated(data, updates, _elements(data, indices, self.axis))

    def lower(self, data: te.Tensor, indices: te.Tensor, updates: te.Tensor) -> te.Tensor:
        return topi.scatter_elements(data, indices, updates, self.axis, self.reduction)

    def gradient(self, g: Term, y: Term, data: Term, indices: Term, updates: Term) -> Partials:
        return _scatter_gradient(self, GatherElements(self.axis), self.reduction, g, indices)


@node("relax.scatter_nd")
class ScatterND(Operator):
    """A copy of `data`, updated where `gather_nd` reads. See `ScatterElements`."""

    reduction: str = "update"

    def infer(
        self, data: TensorStructInfo, indices: TensorStructInfo, updates: TensorStructInfo
    ) -> StructInfo:
        gathering.require_reduction(self.reduction)
        return _updated(data, updates, _slices(data, indices, 0))

    def lower(self, data: te.Tensor, indices: te.Tensor, updates: te.Tensor) -> te.Tensor:
        return topi.scatter_nd(data, indices, updates, self.reduction, coordinate_axis=-1)

    def gradient(self, g: Term, y: Term, data: Term, indices: Term, updates: Term) -> Partials:
        return _scatter_gradient(self, GatherND(), self.reduction, g, indices)

    def rearranged(
        self, stored: Arrangement, data: Expr, indices: Expr, updates: Expr
    ) -> Rearranged | None:
        """Only axes that no index selects may move, and they must be those of the updates too."""
        shape = getattr(indices.struct_info, "extents", None)
        if stored.blocks or not shape or not shapes.is_constant(shape[-1], len(shape) - 1):
            return None
        selected = list(range(len(shape) - 1))
        is_still = stored.order[: len(selected)] == selected
        return Rearranged(self, [stored, None, stored], stored) if is_still else None


@node("relax.index_put")
class IndexPut(Operator):
    """A copy of `data`, with `values` broadcast to where `index_tensor` reads, or added there."""

    accumulate: bool = False

    def infer(
        self, data: TensorStructInfo, indices: TupleStructInfo, values: TensorStructInfo
    ) -> StructInfo:
        common_dtype(data=data, values=values)
        selected = _indexed(data, indices)
        if selected.extents is not None and values.extents is not None:
            shapes.require_broadcast(values.extents, selected.extents)
        return data.replace(vdevice=tensor(0, data.dtype, selected, values).vdevice)

    def lower(self, data: te.Tensor, indices: Sequence[te.Tensor], values: te.Tensor) -> te.Tensor:
        return topi.index_put(data, indices, values, self.accumulate)

    def gradient(self, g: Term, y: Term, data: Term, indices: Term, values: Term) -> Partials:
        reduction = "add" if self.accumulate else "update"
        return _scatter_gradient(self, IndexTensor(), reduction, g, indices)


@node("relax.one_hot")
class OneHot(Operator):
    """A new axis of `depth` values, with `on_value` at the index if that lies in `[0, depth)`."""

    depth: int
    axis: int = -1

    fusion = OpPatternKind.INJECTIVE

    def infer(
        self, indices: TensorStructInfo, on_value: PrimStructInfo, off_value: PrimStructInfo
    ) -> StructInfo:
        require_integer(indices, "indices")
        if self.depth < 1:
            raise BadValueError(f"`depth` must be positive, not {self.depth}")
        dtype = common_dtype(on_value=on_value, off_value=off_value)
        if indices.ndim == UNKNOWN_NDIM:
            return tensor(UNKNOWN_NDIM, dtype, indices)
        axis = shapes.normalize_axis(self.axis, indices.ndim + 1)
        if (shape := extents(indices)) is None:
            return tensor(indices.ndim + 1, dtype, indices)
        return tensor(shapes.inserted(shape, [axis], [tir.index(self.depth)]), dtype, indices)

    def lower(
        self, indices: te.Tensor, on_value: tir.PrimExpr, off_value: tir.PrimExpr
    ) -> te.Tensor:
        return topi.one_hot(indices, on_value, off_value, self.depth, self.axis, on_value.dtype)


gather_elements = define(GatherElements)
gather_nd = define(GatherND)
index_tensor = define(IndexTensor)
scatter_elements = define(ScatterElements)
scatter_nd = define(ScatterND)
index_put = define(IndexPut)
one_hot = define(OneHot)
