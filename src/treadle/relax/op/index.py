"""Operators that pick entries or slices out of a tensor, or put a slice back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import te, tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr, PrimValue, Tuple
from treadle.relax.op.arrangement import Arrangement, Rearranged
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import Label, Labels, all_but
from treadle.relax.op.inference import (
    Operand,
    common_dtype,
    extents,
    rank,
    require_axes,
    require_integer,
    require_rank,
    tensor,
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
from treadle.te.topi import indexing, shapes
from treadle.te.topi.options import require_option


@node("relax.take")
class Take(Operator):
    """The entries at `indices` along an axis. A negative index counts from the end.

    An index outside the axis is an error at run time, unless `mode` is "wrap", "clip" or "nan".
    In the mode "strict", so is a negative index.
    """

    axis: int | None = None
    mode: str = "fast"

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, x: TensorStructInfo, indices: Operand) -> StructInfo:
        require_integer(indices, "indices")
        require_option("mode", self.mode, indexing.TAKE_MODES)
        if self.axis is None and x.ndim != 1:
            raise BadValueError(f"without `axis`, `x` must be a vector, but it has {x}")
        if UNKNOWN_NDIM in (x.ndim, rank(indices)):
            return tensor(UNKNOWN_NDIM, x.dtype, x, indices)
        axis = shapes.normalize_axis(self.axis or 0, x.ndim)
        shape, picked = extents(x), extents(indices)
        if shape is None or picked is None:
            return tensor(x.ndim - 1 + rank(indices), x.dtype, x, indices)
        return tensor(shapes.replaced(shape, axis, *picked), x.dtype, x, indices)

    def lower(self, x: te.Tensor, indices: te.Tensor | tir.PrimExpr) -> te.Tensor:
        return topi.take(x, indices, self.axis, mode=self.mode)

    def gradient(self, g: Term, y: Term, x: Term, indices: Term) -> Partials:
        if self.mode == "fast" and isinstance(indices.expr.struct_info, TensorStructInfo):
            return g.take_backward(x, indices, self.axis)
        if self.mode == "nan":
            g = g.where(call(self, x.ones_like(), indices).equal(1))
        take = self.replace(mode="clip") if self.mode == "nan" else self
        return g.routed_back(x, lambda data: call(take, data, indices))

    def factors(self, result: shapes.Shape, x: shapes.Shape, indices: Any) -> Labels:
        axis, picked = shapes.normalize_axis(self.axis or 0, len(x)), len(result) - len(x) + 1
        own: list[Label] = [*range(axis), None, *range(axis + picked, len(result))]
        return [own, range(axis, axis + picked)] if isinstance(indices, Sequence) else [own]


def _integers(values: TupleStructInfo) -> list[tir.PrimExpr] | None:
    """The integers in a tuple, if all are known."""
    fields = [x for x in values.fields if isinstance(x, PrimStructInfo) and x.dtype.is_int]
    if len(fields) != len(values.fields):
        raise BadTypeError(f"the axes and bounds must be tuples of integers, not {values}")
    known = [x.value for x in fields if x.value is not None]
    return known if len(known) == len(fields) else None


def _constants(axes: Sequence[tir.PrimExpr] | None) -> list[int]:
    if axes is None or (known := shapes.constants(axes)) is None:
        raise BadTypeError("`axes` must be constants")
    return known


@node("relax.strided_slice")
class StridedSlice(Operator):
    """Python's `begin:end:stride` on each of `axes`.

    `assume_inbound` gives a simpler shape; a slice that leaves its axis is then an error.
    """

    assume_inbound: bool = False

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(
        self,
        x: TensorStructInfo,
        axes: TupleStructInfo,
        begin: TupleStructInfo,
        end: TupleStructInfo,
        strides: TupleStructInfo | None = None,
    ) -> StructInfo:
        named, first, last = _constants(_integers(axes)), _integers(begin), _integers(end)
        steps = [shapes.ONE] * len(named) if strides is None else _integers(strides)
        if x.extents is None or first is None or last is None or steps is None:
            return tensor(x.ndim, x.dtype, x) if named else x
        cut = indexing.Slice(x.extents, named, first, last, steps, self.assume_inbound)
        return tensor(cut.shape, x.dtype, x)

    def lower(
        self, x: te.Tensor, axes: Any, begin: Any, end: Any, strides: Any = None
    ) -> te.Tensor:
        named = _constants(axes)
        return topi.strided_slice(x, begin, end, strides, named, assume_inbound=self.assume_inbound)

    def gradient(self, g: Term, y: Term, x: Term, *bounds: Term) -> Partials:
        axes, begin, end, *strides = ([field.value for field in given.fields] for given in bounds)
        steps = strides[0] if strides else None
        cut = indexing.Slice(x.shape, _constants(axes), begin, end, steps, self.assume_inbound)
        sides = zip(cut.starts, cut.shape, x.shape, strict=True)
        gaps = [
            shapes.simplified(n)
            for start, kept, whole in sides
            for n in (start, whole - start - kept)
        ]
        if all(step == 1 for step in cut.strides) and (widths := shapes.constants(gaps)):
            return g.pad(widths)
        return g.routed_back(x, lambda data: call(self, data, *bounds))

    def rearranged(
        self, stored: Arrangement, x: Expr, axes: Expr, *bounds: Expr
    ) -> Rearranged | None:
        if stored.blocks or not isinstance(axes.struct_info, TupleStructInfo):
            return None
        moved = Tuple(
            [PrimValue(stored.position(n)) for n in _constants(_integers(axes.struct_info))]
        )
        return Rearranged(self, [stored], stored, {1: moved})

    def factors(self, result: shapes.Shape, x: shapes.Shape, axes: Any, *bounds: Any) -> Labels:
        return [all_but(len(x), _constants(axes))]


@node("relax.slice_scatter")
class SliceScatter(Operator):
    """A copy of a tensor, with `src` in place of the slice `start:end:step` of one axis."""

    axis: int = 0

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(
        self,
        input_tensor: TensorStructInfo,
        src: TensorStructInfo,
        start: PrimStructInfo,
        end: PrimStructInfo,
        step: PrimStructInfo,
    ) -> StructInfo:
        x, bounds = input_tensor, _integers(TupleStructInfo([start, end, step]))
        common_dtype(input_tensor=x, src=src)
        require_axes(x, self.axis)
        if x.ndim != UNKNOWN_NDIM:
            require_rank(src, x.ndim, "src")
        if x.extents is not None and src.extents is not None and bounds is not None:
            cut = indexing.Slice(x.extents, [self.axis], bounds[:1], bounds[1:2], bounds[2:], False)
            shapes.require_shape(src.extents, cut.shape, "src")
        return x

    def lower(self, x: te.Tensor, src: te.Tensor, start: Any, end: Any, step: Any) -> te.Tensor:
        return topi.slice_scatter(x, src, start, end, step, self.axis)

    def gradient(self, g: Term, y: Term, x: Term, src: Term, *bounds: Term) -> Partials:
        inside = g.strided_slice([self.axis], *([bound.value] for bound in bounds))
        return [call(self, g, src.zeros_like(), *bounds), inside]


take = define(Take)
slice_scatter = define(SliceScatter)
_strided_slice = define(StridedSlice)


def strided_slice(
    x: Expr, axes: Any, begin: Any, end: Any, strides: Any = None, assume_inbound: bool = False
) -> Call:
    """See `StridedSlice`."""
    spelled = [given for given in (axes, begin, end, strides) if isinstance(given, list | tuple)]
    if spelled:
        indexing.require_one_for_each_axis(*spelled)
    return _strided_slice(x, axes, begin, end, strides, assume_inbound)
