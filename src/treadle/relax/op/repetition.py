"""Operators that make a tensor from copies of others, and the sums that undo a broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from treadle import te, tir
from treadle.errors import BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged, along_axis
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import Label, Labels, Leading
from treadle.relax.op.inference import (
    along,
    common_dtype,
    extents,
    named,
    require_rank,
    shape_info,
    tensor,
    tensors_in,
)
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi import repetition, shapes


@node("relax.repeat")
class Repeat(Operator):
    """Each element `repeats` times over. Without `axis`, the tensor is flattened."""

    repeats: int
    axis: int | None = None

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW
    rearranged = along_axis

    def infer(self, data: TensorStructInfo) -> StructInfo:
        repetition.require_counts([self.repeats])
        x, axis = along(data, self.axis)
        if self.repeats == 1:
            return x
        if (shape := extents(x)) is None:
            return tensor(x.ndim, x.dtype, x)
        grown = shapes.simplified(shape[axis] * self.repeats)
        return tensor(shapes.replaced(shape, axis, grown), x.dtype, x)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.repeat(data, self.repeats, self.axis)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        shape = [data.count(None)] if self.axis is None else data.shape
        axis = (self.axis or 0) % len(shape) + 1
        copies = g.reshape([*shape[:axis], self.repeats, *shape[axis:]])
        return copies.sum(axis).reshape(data.shape)

    def factors(self, result: shapes.Shape, data: shapes.Shape) -> Labels:
        labels: list[Label] = [Leading(axis) for axis in range(len(data))]
        return [] if self.axis is None else [labels]


@node("relax.tile")
class Tile(Operator):
    """The whole tensor so many times along each of the last axes, with new first axes as needed."""

    repeats: Sequence[int]

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, data: TensorStructInfo) -> StructInfo:
        if (shape := extents(data)) is not None:
            return tensor(repetition.tiled_shape(shape, self.repeats), data.dtype, data)
        repetition.require_counts(self.repeats)
        rank = data.ndim if data.ndim == UNKNOWN_NDIM else max(data.ndim, len(self.repeats))
        return tensor(rank, data.dtype, data)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.tile(data, self.repeats)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return g.routed_back(data, partial(call, self))

    def rearranged(self, stored: Arrangement, data: Expr) -> Rearranged | None:
        if stored.blocks or len(self.repeats) > stored.rank:
            return None
        repeats = [*[1] * (stored.rank - len(self.repeats)), *self.repeats]
        return Rearranged(Tile([repeats[axis] for axis in stored.order]), [stored], stored)


@node("relax.stack")
class Stack(Operator):
    """Join a tuple of tensors of one shape along a new axis."""

    axis: int = 0

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, tensors: TupleStructInfo) -> StructInfo:
        parts = tensors_in(tensors, "tensors")
        dtype, rank = common_dtype(**named(parts, "tensors")), max(x.ndim for x in parts)
        if rank == UNKNOWN_NDIM:
            return tensor(UNKNOWN_NDIM, dtype, *parts)
        for name, part in named(parts, "tensors").items():
            require_rank(part, rank, name)
        known = [shape for shape in map(extents, parts) if shape is not None]
        if len(known) < len(parts):
            shapes.normalize_axis(self.axis, rank + 1)
            return tensor(rank + 1, dtype, *parts)
        return tensor(repetition.stacked_shape(known, self.axis)[0], dtype, *parts)

    def lower(self, tensors: Sequence[te.Tensor]) -> te.Tensor:
        return topi.stack(tensors, self.axis)

    def gradient(self, g: Term, y: Term, tensors: Term) -> Partials:
        return Term.tuple([g.take(n, self.axis) for n in range(len(tensors.fields))])

    def factors(self, result: shapes.Shape, tensors: Sequence[shapes.Shape]) -> Labels:
        new = shapes.normalize_axis(self.axis, len(result))
        return [shapes.without(range(len(result)), [new])] * len(tensors)


@node("relax.meshgrid")
class Meshgrid(Operator):
    """Each vector, repeated along the axes of the others. "xy" swaps the first two axes."""

    indexing: str = "ij"

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, tensors: TupleStructInfo) -> StructInfo:
        parts = tensors_in(tensors, "tensors")
        for name, part in named(parts, "tensors").items():
            if part.ndim > 1:
                raise BadValueError(f"`{name}` must be a vector, but has {part.ndim} axes")
        given = (extents(parts[n]) for n in repetition.grid_axes(len(parts), self.indexing))
        sides = [shapes.size(shape) for shape in given if shape is not None]
        dtype = common_dtype(**named(parts, "tensors"))
        grid = tensor(sides if len(sides) == len(parts) else len(parts), dtype, *parts)
        return TupleStructInfo([grid] * len(parts))

    def lower(self, tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
        return topi.meshgrid(tensors, self.indexing)

    def gradient(self, g: Term, y: Term, tensors: Term) -> Partials:
        axes = repetition.grid_axes(len(g.fields), self.indexing)
        return Term.tuple([grid.summed_to([n]) for grid, n in zip(g.fields, axes, strict=True)])


def _require_collapse(shape: shapes.Shape, target: shapes.Shape) -> None:
    shapes.require_broadcast(target, shape)
    for old, new in zip(reversed(shape), reversed(target), strict=False):
        if not (
            isinstance(old, tir.IntImm) or isinstance(new, tir.IntImm) or shapes.equal(old, new)
        ):
            raise BadValueError(
                f"it is not known whether {shapes.shown(old)} collapses to {shapes.shown(new)}"
            )


@node("relax.collapse_sum_to")
class CollapseSumTo(Operator):
    """Sum over the axes along which a tensor of this shape would be broadcast to `data`."""

    fusion = OpPatternKind.COMM_REDUCE
    kernel_name = "collapse_sum"

    def infer(self, data: TensorStructInfo, shape: Expr) -> StructInfo:
        target = shape_info(shape).values
        if data.extents is not None and target is not None:
            _require_collapse(data.extents, target)
        return tensor(shape, data.dtype, data)

    def lower(self, data: te.Tensor, shape: shapes.Shape) -> te.Tensor:
        return topi.collapse_sum(data, shape)

    def gradient(self, g: Term, y: Term, data: Term, shape: Term) -> Partials:
        return g.broadcast_to(data.shape)


@node("relax.collapse_sum_like")
class CollapseSumLike(Operator):
    """`collapse_sum_to` the shape of another tensor."""

    fusion = OpPatternKind.COMM_REDUCE
    kernel_name = "collapse_sum"

    def infer(self, data: TensorStructInfo, collapse_target: TensorStructInfo) -> StructInfo:
        like = collapse_target
        if data.extents is not None and like.extents is not None:
            _require_collapse(data.extents, like.extents)
        return tensor(like.ndim if like.shape is None else like.shape, data.dtype, data, like)

    def lower(self, data: te.Tensor, collapse_target: te.Tensor) -> te.Tensor:
        return topi.collapse_sum(data, collapse_target.shape)

    def gradient(self, g: Term, y: Term, data: Term, collapse_target: Term) -> Partials:
        return g.broadcast_to(data.shape)


repeat = define(Repeat)
tile = define(Tile)
stack = define(Stack)
meshgrid = define(Meshgrid)
collapse_sum_to = define(CollapseSumTo)
collapse_sum_like = define(CollapseSumLike)
