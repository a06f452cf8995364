"""A key-value cache, (batch, head, position, feature), whose sequences differ in length."""

from __future__ import annotations

from treadle import te, tir
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.factors import Labels
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.te.topi.shapes import Index, Shape, replaced
from treadle.tir import PrimExpr
from treadle.tir.op import if_then_else


@node("relax.treadle.appended_cache")
class AppendedCache(Operator):
    """`past`, with `new` from each sequence's start on, and then zeros up to `length` positions.

    `new` is (batch, position, head, feature), and must end within `length`.
    """

    fusion = OpPatternKind.INJECTIVE

    def infer(
        self,
        past: TensorStructInfo,
        new: TensorStructInfo,
        starts: TensorStructInfo,
        length: ShapeStructInfo,
    ) -> StructInfo:
        return tensor(replaced(past.extents or (), 2, *length.values or ()), past.dtype, past)

    def lower(self, past: te.Tensor, new: te.Tensor, starts: te.Tensor, length: Shape) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            step, zero = i[2] - starts(i[0]), tir.const(0, new.dtype)
            rest = if_then_else(step < new.shape[1], new(i[0], step, i[1], i[3]), zero)
            return if_then_else(step < 0, past(*i), rest)

        return te.tabulate(replaced(past.shape, 2, *length), element, "appended")

    def factors(self, result: Shape, *operands: Shape) -> Labels:
        return [[0, 1, None, 3], [0, None, 1, 3], [0]]


def is_used(place: PrimExpr, length: PrimExpr, extent: PrimExpr) -> PrimExpr:
    return tir.op.all(place >= 0, place < length, place < extent)


@node("relax.treadle.aligned_cache")
class AlignedCache(Operator):
    """The cache as (batch, position, head, feature), with each sequence moved on by its shift.

    The other of the `span` positions hold zeros. It serves only attention whose bias hides those.
    """

    fusion = OpPatternKind.INJECTIVE

    def infer(
        self,
        cache: TensorStructInfo,
        shifts: TensorStructInfo,
        lengths: TensorStructInfo,
        span: ShapeStructInfo,
    ) -> StructInfo:
        batch, heads, _, features = cache.extents or ()
        return tensor([batch, *(span.values or ()), heads, features], cache.dtype, cache)

    def lower(self, x: te.Tensor, shifts: te.Tensor, lengths: te.Tensor, span: Shape) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            place = i[1] - shifts(i[0])
            is_held = is_used(place, lengths(i[0]), x.shape[2])
            return if_then_else(is_held, x(i[0], i[2], place, i[3]), tir.const(0, x.dtype))

        return te.tabulate([x.shape[0], *span, x.shape[1], x.shape[3]], element, "aligned")

    def factors(self, result: Shape, *operands: Shape) -> Labels:
        return [[0, 2, None, 3], [0], [0]]


appended_cache, aligned_cache = define(AppendedCache), define(AlignedCache)
