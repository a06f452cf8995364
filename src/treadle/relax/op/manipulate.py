"""Operators that rearrange the elements of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any

from treadle import te, tir
from treadle.dtype import INT64
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr, ShapeExpr
from treadle.relax.op.arrangement import Arrangement, Rearranged, along_axis
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define, shape_operand
from treadle.relax.op.factors import Labels, all_but, broadcasting, in_view, outside_axes
from treadle.relax.op.inference import (
    along,
    common_dtype,
    extents,
    named,
    require_axes,
    require_rank,
    shape_info,
    tensor,
    tensors_in,
)
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi import shapes, transform


@node()
class View(Operator):
    """The same elements in the same order, under another shape."""

    fusion = OpPatternKind.INJECTIVE
    is_view = True
    factors = in_view
    precision = Precision.FOLLOW

    def gradient(self, g: Term, y: Term, x: Term, *shape: Term) -> Partials:
        return g.reshape(x.shape)


@node("relax.reshape")
class Reshape(View):
    def infer(self, x: TensorStructInfo, shape: Expr) -> StructInfo:
        target = shape_info(shape).values
        if target is not None and x.extents is not None:
            transform.require_same_size(x.extents, target)
        return tensor(
            shape if target is None or isinstance(shape, ShapeExpr) else target, x.dtype, x
        )

    def lower(self, x: te.Tensor, shape: Sequence[tir.PrimExpr]) -> te.Tensor:
        return topi.reshape(x, shape)


_reshape = define(Reshape)


def reshape(x: Expr, shape: Expr | Sequence[tir.ExprLike]) -> Call:
    """One extent may be -1, for what is left. In a plain sequence, 0 keeps the extent of `x`."""
    target = shape_operand(shape)
    if not isinstance(target, ShapeExpr):
        return _reshape(x, target)
    new = list(target.values)
    kept = [] if target is shape else [a for a, n in enumerate(new) if shapes.is_constant(n, 0)]
    if not kept and not any(shapes.is_constant(extent, -1) for extent in new):
        return _reshape(x, target)
    old = x.struct_info_.extents if isinstance(x.struct_info_, TensorStructInfo) else None
    if old is None:
        raise BadValueError(
            f"reshape: {shapes.shown(new)} needs the shape of `x`, which is unknown"
        )
    for axis in kept:
        new[axis] = old[shapes.normalize_axis(axis, len(old))]
    return _reshape(x, transform.completed_shape(old, new))


@node("relax.flatten")
class Flatten(View):
    def infer(self, x: TensorStructInfo) -> StructInfo:
        return along(x, None)[0]

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.reshape(x, [shapes.size(x.shape)])


@node("relax.expand_dims")
class ExpandDims(View):
    """Add axes of extent 1, at these positions in the result."""

    axis: Sequence[int]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        if not self.axis or x.ndim == UNKNOWN_NDIM:
            return tensor(UNKNOWN_NDIM, x.dtype, x) if self.axis else x
        rank, shape = x.ndim + len(self.axis), extents(x)
        axes = shapes.normalize_axes(self.axis, rank)
        grown = rank if shape is None else shapes.inserted(shape, axes, repeat(shapes.ONE))
        return tensor(grown, x.dtype, x)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.expand_dims(x, self.axis)

    def rearranged(self, stored: Arrangement, *operands: Expr) -> Rearranged | None:
        if stored.blocks:
            return None
        order = list(range(stored.rank + len(self.axis)))
        old = shapes.without(order, shapes.normalize_axes(self.axis, len(order)))
        for position, axis in zip(old, stored.order, strict=True):
            order[position] = old[axis]
        return Rearranged(self, [stored], Arrangement.permuted(order))


@node("relax.squeeze")
class Squeeze(View):
    """Drop the given axes where their extent is 1; by default, all that have that extent."""

    axis: Sequence[int] | None = None

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_axes(x, self.axis)
        shape = x.extents
        if self.axis is None:
            if shape is None or not all(isinstance(extent, tir.IntImm) for extent in shape):
                return tensor(UNKNOWN_NDIM, x.dtype, x)
        elif not self.axis:
            return x
        elif shape is None:
            return tensor(max(x.ndim - len(self.axis), UNKNOWN_NDIM), x.dtype, x)
        dropped = transform.squeezed_axes(shape, self.axis)
        if not dropped:
            return x
        if extents(x) is None:
            return tensor(UNKNOWN_NDIM if self.axis is None else x.ndim - len(dropped), x.dtype, x)
        return tensor(shapes.without(shape, dropped), x.dtype, x)

    def lower(self, x: te.Tensor) -> te.Tensor:
        if self.axis is None and not all(isinstance(extent, tir.IntImm) for extent in x.shape):
            raise BadValueError(f"name the axes to squeeze: {shapes.shown(x.shape)} is symbolic")
        return topi.squeeze(x, self.axis)

    def rearranged(self, stored: Arrangement, x: Expr) -> Rearranged | None:
        if stored.blocks or (shape := getattr(x.struct_info, "extents", None)) is None:
            return None
        axes = transform.squeezed_axes(shape, self.axis)
        moved = self.replace(axis=sorted(map(stored.position, axes)))
        return Rearranged(moved, [stored], stored.without(axes))


@node("relax.permute_dims")
class PermuteDims(Operator):
    """Axis `n` of the result is axis `axes[n]` of `x`. By default, the axes are reversed."""

    axes: Sequence[int] | None = None

    fusion = OpPatternKind.INJECTIVE
    ignores_extents = True
    kernel_name = "transpose"
    precision = Precision.FOLLOW

    def infer(self, x: TensorStructInfo) -> StructInfo:
        if x.ndim == UNKNOWN_NDIM:
            if self.axes is not None:
                raise BadValueError(
                    f"the order {self.axes} needs the rank of `x`, which is unknown"
                )
            return tensor(UNKNOWN_NDIM, x.dtype, x)
        order, shape = transform.permutation(self.axes, x.ndim), extents(x)
        if order == sorted(order):
            return x
        return tensor(x.ndim if shape is None else [shape[axis] for axis in order], x.dtype, x)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.transpose(x, self.axes)

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        order = transform.permutation(self.axes, x.ndim)
        return g.permute_dims(list(map(order.index, range(x.ndim))))

    def rearranged(self, stored: Arrangement, x: Expr) -> Rearranged | None:
        axes = list(map(stored.position, transform.permutation(self.axes, stored.rank)))
        return None if stored.blocks else Rearranged(self.replace(axes=axes), [stored], None)

    def factors(self, result: shapes.Shape, x: shapes.Shape) -> Labels:
        return [list(map(transform.permutation(self.axes, len(x)).index, range(len(x))))]


@node("relax.layout_transform")
class LayoutTransform(Operator):
    """Move each element to where a one-to-one map sends its index. Gaps hold `pad_value`, or 0.

    The separators group axes for memories of several dimensions, which a CPU does not have.
    """

    index_map: tir.IndexMap
    pad_value: int | float | None = None
    axis_separators: Sequence[int] = ()
    input_axis_separators: Sequence[int] = ()

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_rank(x, len(self.index_map.initial_indices), "x")
        if isinstance(self.pad_value, float) and x.dtype and not x.dtype.is_float:
            raise BadTypeError(f"`pad_value` must fit {x.dtype}, but is {self.pad_value}")
        if x.extents is None:
            return tensor(len(self.index_map.final_indices), x.dtype, x)
        return tensor(self.index_map.map_shape(x.extents), x.dtype, x)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return transform.relayout(x, self.index_map, self.pad_value or 0)

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        move = partial(call, self.replace(pad_value=None))
        return g.where(move(x.ones_like()).equal(1)).routed_back(x, move)


_layout_transform = define(LayoutTransform)


def layout_transform(
    x: Expr,
    index_map: tir.IndexMap | Callable[..., Any],
    pad_value: float | Expr | None = None,
    axis_separators: Sequence[int] | None = None,
    input_axis_separators: Sequence[int] | None = None,
) -> Call:
    """See `LayoutTransform`. The map may be a function, such as `lambda i: (i // 4, i % 4)`."""
    if not isinstance(index_map, tir.IndexMap):
        if not callable(index_map):
            raise BadTypeError(f"`index_map` must be a function, not {type(index_map).__name__}")
        index_map = tir.IndexMap.from_func(index_map)
    wide = index_map.with_dtype(INT64)
    return _layout_transform(x, wide, pad_value, axis_separators, input_axis_separators)


@node("relax.broadcast_to")
class BroadcastTo(Operator):
    fusion = OpPatternKind.BROADCAST
    factors = broadcasting
    precision = Precision.FOLLOW

    def infer(self, x: TensorStructInfo, shape: Expr) -> StructInfo:
        target = shape_info(shape)
        if x.ndim > target.ndim != UNKNOWN_NDIM:
            raise BadValueError(f"`x` has {x.ndim} axes, but `shape` has only {target.ndim}")
        if x.extents is not None and target.values is not None:
            shapes.require_broadcast(x.extents, target.values)
        return tensor(shape, x.dtype, x)

    def lower(self, x: te.Tensor, shape: Sequence[tir.PrimExpr]) -> te.Tensor:
        return topi.broadcast_to(x, shape)

    def gradient(self, g: Term, y: Term, x: Term, shape: Term) -> Partials:
        return g


@node("relax.flip")
class Flip(Operator):
    """Reverse one axis."""

    axis: int

    fusion = OpPatternKind.INJECTIVE
    factors = outside_axes
    precision = Precision.FOLLOW
    rearranged = along_axis

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_axes(data, self.axis)
        return data

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.flip(data, self.axis)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return call(self, g)


@node("relax.concat")
class Concat(Operator):
    """Join a tuple of tensors along an axis. With None for the axis, they must be vectors."""

    axis: int | None = 0

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, tensors: TupleStructInfo) -> StructInfo:
        parts = tensors_in(tensors, "tensors")
        dtype, rank = common_dtype(**named(parts, "tensors")), max(x.ndim for x in parts)
        for name, part in named(parts, "tensors").items():
            require_rank(part, 1 if self.axis is None else rank, name)
            require_axes(part, self.axis or 0)
        known = [x.extents for x in parts if x.extents is not None]
        if len(parts) == 1 or not known:
            return parts[0] if len(parts) == 1 else tensor(rank, dtype, *parts)
        shape, checks = transform.joined_shape(known, shapes.normalize_axis(self.axis or 0, rank))
        is_sure = not checks and all(extents(x) is not None for x in parts)
        return tensor(shape if is_sure else rank, dtype, *parts)

    def lower(self, tensors: Sequence[te.Tensor]) -> te.Tensor:
        return topi.concatenate(tensors, self.axis or 0)

    def gradient(self, g: Term, y: Term, tensors: Term) -> Partials:
        axis = self.axis or 0
        lengths = [x.shape[axis] for x in tensors.fields]
        ends = list(accumulate(lengths))
        if len(ends) > 1 and (cuts := shapes.constants(ends)):
            return g.split(cuts[:-1], axis)
        bounds = pairwise([0, *ends])
        return Term.tuple(
            [g.strided_slice([axis], [a], [b], assume_inbound=True) for a, b in bounds]
        )

    def rearranged(self, stored: Arrangement, tensors: Expr) -> Rearranged | None:
        return Rearranged(self.replace(axis=stored.position(self.axis or 0)), [stored], stored)

    def factors(self, result: shapes.Shape, tensors: Sequence[shapes.Shape]) -> Labels:
        return [all_but(len(result), self.axis or 0)] * len(tensors)


@node("relax.split")
class Split(Operator):
    """Cut an axis into so many sections, or at these positions. One piece comes without a tuple."""

    indices_or_sections: int | Sequence[int]
    axis: int = 0

    fusion = OpPatternKind.INJECTIVE
    factors = outside_axes
    precision = Precision.FOLLOW

    def _finish(self) -> None:
        if self.count < 1:
            raise BadValueError(f"there must be at least one section, not {self.count}")

    @property
    def count(self) -> int:
        cuts = self.indices_or_sections
        return cuts if isinstance(cuts, int) else len(cuts) + 1

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_axes(x, self.axis)
        if self.count == 1:
            return x
        if (shape := extents(x)) is None:
            return TupleStructInfo([tensor(x.ndim, x.dtype, x)] * self.count)
        axis = shapes.normalize_axis(self.axis, x.ndim)
        pieces = transform.sections(shape[axis], self.indices_or_sections)
        return TupleStructInfo(
            [tensor(shapes.replaced(shape, axis, length), x.dtype, x) for _, length in pieces]
        )

    def lower(self, x: te.Tensor) -> Any:
        pieces = topi.split(x, self.indices_or_sections, self.axis)
        return pieces[0] if self.count == 1 else pieces

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        return g if self.count == 1 else g.concat(self.axis)

    def rearranged(self, stored: Arrangement, x: Expr) -> Rearranged | None:
        cuts, block = self.indices_or_sections, stored.block(self.axis)
        cuts = cuts if isinstance(cuts, int) else [cut // block for cut in cuts]
        return Rearranged(Split(cuts, stored.position(self.axis)), [stored], stored)


flatten = define(Flatten)
expand_dims = define(ExpandDims)
squeeze = define(Squeeze)
permute_dims = define(PermuteDims)
broadcast_to = define(BroadcastTo)
flip = define(Flip)
concat = define(Concat)
split = define(Split)
