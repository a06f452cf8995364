"""Operators whose result has extents that only the data can tell.

Each expands into a kernel that computes those extents, `emit_extents`, and a kernel that uses them.
"""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING

from treadle import te, tir
from treadle.dtype import INT64
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.expr import Expr, Tuple, TupleGetItem
from treadle.relax.op.create import tensor_to_shape
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import require_axes, require_integer, require_rank, tensor
from treadle.relax.struct_info import (
    UNKNOWN_NDIM,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.te import topi
from treadle.te.topi import indexing, sets, shapes

if TYPE_CHECKING:
    from treadle.relax.block_builder import BlockBuilder


def emit_extents(builder: BlockBuilder, vector: Expr) -> list[tir.Var]:
    """Define a new size for each integer in a vector of constant length."""
    shape = builder.emit(tensor_to_shape(vector))
    info = shape.struct_info
    if not isinstance(info, ShapeStructInfo) or info.ndim == UNKNOWN_NDIM:
        raise BadTypeError(f"the number of extents must be a constant, not {vector.struct_info}")
    sizes: list[tir.Var] = [
        tir.SizeVar(builder.get_unique_name("size"), INT64) for _ in range(info.ndim)
    ]
    builder.match_cast(shape, ShapeStructInfo(sizes))
    return sizes


@node("relax.nonzero")
class Nonzero(Operator):
    """Where the elements that are not zero lie: a row for each axis, or one for a scalar."""

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return tensor(2, INT64, x)

    def expand(self, builder: BlockBuilder, x: Expr) -> Expr:
        [count] = emit_extents(builder, builder.emit_te(sets.count_nonzero, x))
        return builder.call_te(sets.nonzero, x, count)


@node("relax.unique")
class Unique(Operator):
    """The distinct elements, or slices along `axis`: sorted, or else as they first appear.

    Then, if asked for: where each first appears, which of them each element is, and how often each
    appears. All NaNs are one value.
    """

    sorted: bool = True
    return_index: bool = False
    return_inverse: bool = False
    return_counts: bool = False
    axis: int | None = None

    @property
    def extras(self) -> list[bool]:
        return [self.return_index, self.return_inverse, self.return_counts]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_axes(x, self.axis)
        vector = tensor([shapes.ONE] if x.ndim == 0 else 1, x.dtype, x)
        values = vector if self.axis is None else tensor(x.ndim, x.dtype, x)
        extras = [vector.replace(dtype=INT64)] * sum(self.extras)
        return TupleStructInfo([values, *extras]) if extras else values

    def expand(self, builder: BlockBuilder, x: Expr) -> Expr:
        found = builder.emit_te(sets.groups, x, self.axis, self.sorted)
        measured, inverse = (builder.emit(TupleGetItem(found, n)) for n in range(2))
        is_scalar = getattr(x.struct_info, "ndim", None) == 0
        [count] = [shapes.ONE] if is_scalar else emit_extents(builder, measured)
        parts = builder.emit_te(sets.unique, x, inverse, count, self.axis)
        values, index, counts = (TupleGetItem(parts, n) for n in range(3))
        extras = list(compress([index, inverse, counts], self.extras))
        return Tuple([values, *extras]) if extras else values


@node("relax.dynamic_strided_slice")
class DynamicStridedSlice(Operator):
    """Python's `begin:end:stride`, from vectors that have a value for each axis."""

    def infer(
        self,
        x: TensorStructInfo,
        begin: TensorStructInfo,
        end: TensorStructInfo,
        strides: TensorStructInfo,
    ) -> StructInfo:
        for name, bound in {"begin": begin, "end": end, "strides": strides}.items():
            require_integer(bound, name)
            require_rank(bound, 1, name)
            if bound.extents is not None and x.ndim != UNKNOWN_NDIM:
                shapes.require_shape(bound.extents, shapes.wide([x.ndim]), name)
        return tensor(x.ndim, x.dtype, x, begin, end, strides)

    def expand(self, builder: BlockBuilder, x: Expr, *bounds: Expr) -> Expr:
        def slice_lengths(
            x: te.Tensor, begin: te.Tensor, end: te.Tensor, by: te.Tensor
        ) -> te.Tensor:
            return indexing.dynamic_slice_bounds(x.shape, begin, end, by)[0]

        shape = emit_extents(builder, builder.emit_te(slice_lengths, x, *bounds))
        return builder.call_te(topi.dynamic_strided_slice, x, *bounds, shape)


nonzero = define(Nonzero)
unique = define(Unique)
dynamic_strided_slice = define(DynamicStridedSlice)
