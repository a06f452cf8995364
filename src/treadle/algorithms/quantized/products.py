"""The operators that multiply by quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from treadle import te, tir
from treadle.algorithms.panels import unpacked
from treadle.dtype import FLOAT32, INT32, DataType
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import tensor
from treadle.relax.op.manipulate import View
from treadle.relax.op.nn.convolution import Conv
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import Index, Shape
from treadle.tir import PrimExpr, builtin
from treadle.tir.dots import Dot

_Line = Callable[[tir.ExprLike], PrimExpr]
"""Gives the elements of one block of the depth."""


@node("relax.treadle.as_words")
class AsWords(View):
    """The bytes of some integers, as int32."""

    factors = Operator.factors

    def infer(self, x: TensorStructInfo, shape: ShapeStructInfo) -> StructInfo:
        return tensor(shape.values or (), INT32, x)

    def lower(self, x: te.Tensor, shape: Shape) -> te.Tensor:
        bits = x.dtype.bits
        parts = topi.reshape(x, [*shape, tir.index(32 // bits)])

        def word(i: Index) -> PrimExpr:
            fields = (parts(*i, k).astype(f"uint{bits}").astype(INT32) for k in range(32 // bits))
            return sum((field << k * bits for k, field in enumerate(fields)), tir.const(0))

        return te.tabulate(shape, word, "words")


@node("relax.treadle.padded_conv")
class PaddedConv(Operator):
    """`plain`, on a channels-last image whose padding is `filler`. A window's tile takes it."""

    plain: Conv
    filler: int

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE

    def infer(self, data: TensorStructInfo, weight: TensorStructInfo) -> StructInfo:
        return self.plain.infer(data, weight)

    def lower(self, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        conv, rank = self.plain, self.plain.rank
        if any(conv.padding):
            before, after = (
                [0, *widths, 0] for widths in (conv.padding[:rank], conv.padding[rank:])
            )
            data = topi.nn.pad(data, before, after, self.filler)
        return conv.replace(padding=[0]).lower(data, weight)


@node()
class PanelProduct(Operator):
    """A matrix product, or a convolution of a padded channels-last image, for the GEMM driver.

    The depth is in blocks. `shape`, the result's, has an axis for the groups if there are any.

        data             (rows..., pixels..., block, term), with the blocks of each group in turn
        panels           (group, panel, taps..., block, element, column in the panel)
        scales, zeros    (group, panel, taps..., block, column in the panel)

    An element of `panels` holds `packing` terms. Neighbouring blocks may share a scale.
    """

    strides: Sequence[int] = ()
    dilation: Sequence[int] = ()
    packing: int = 1

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    dtype: ClassVar[DataType] = FLOAT32

    def infer(
        self,
        shape: ShapeStructInfo,
        data: TensorStructInfo,
        panels: TensorStructInfo,
        scales: TensorStructInfo | None = None,
        zeros: TensorStructInfo | None = None,
    ) -> StructInfo:
        return tensor(shape.values or (), self.dtype, data)

    def term(
        self, row: _Line, k: PrimExpr, count: int, element: PrimExpr, *more: PrimExpr
    ) -> PrimExpr:
        """The `k`th of a block's `count`, from the weights' element and their scale and zero."""
        raise NotImplementedError

    def lower(self, shape: Shape, data: te.Tensor, *packed: te.Tensor) -> te.Tensor:
        weights, *tables = (unpacked(x, shape[-1], 1) for x in packed)
        groups, *sizes, blocks, elements = map(int, weights.shape[:-1])  # type: ignore[arg-type]
        count = elements * self.packing
        over = [te.reduce_axis((0, tir.index(n)), "r") for n in (*sizes, blocks, count)]
        *taps, block, k = (axis.var for axis in over)

        def element(i: Index) -> PrimExpr:
            *place, group, column = i if groups > 1 else (*i[:-1], tir.index(0), i[-1])
            window = zip(self.strides, self.dilation, taps, strict=True)
            for axis, (stride, dilation, tap) in enumerate(window, -len(taps)):
                place[axis] = place[axis] * stride + tap * dilation
            own = (x(group, *taps, block // (blocks // x.shape[-2]), column) for x in tables)
            weight = weights(group, *taps, block, k // self.packing, column)
            term = self.term(
                lambda at: data(*place, group * blocks + block, at), k, count, weight, *own
            )
            return te.sum(term, over)  # type: ignore[no-any-return]

        return te.tabulate(shape, element, self.op.name.rpartition(".")[2])


@node("relax.treadle.integer_product")
class IntegerProduct(PanelProduct):
    """Exact sums of the `dot` products of words. With 16-bit data, `packing` is two."""

    dot: str = ""

    dtype = INT32

    def term(
        self, row: _Line, k: PrimExpr, count: int, element: PrimExpr, *more: PrimExpr
    ) -> PrimExpr:
        if self.packing > 1:
            element <<= (k % 2).astype(INT32) * 8
        return Dot(self.dot)(tir.const(0), row(k), element)


@node("relax.treadle.block_product")
class BlockProduct(PanelProduct):
    """Scaled sums of `dot` products, with the records of `QuantizeRows` as its data.

    With no `zeros`, the records' offsets already hold the weights' one zero point.
    """

    dot: str = ""

    def term(
        self, row: _Line, k: PrimExpr, count: int, element: PrimExpr, *more: PrimExpr
    ) -> PrimExpr:
        (scale, *zero), offset = more, row(count + 1)
        if self.packing > 1:
            element = (element >> (k % 2).astype(INT32) * 4) & 0x0F0F0F0F
        start = tir.Select(k == 0, offset * zero[0].astype(INT32) if zero else offset, tir.const(0))
        total = Dot(self.dot)(start, element, row(k)).astype(FLOAT32)
        return total * (builtin.reinterpret(FLOAT32, row(count)) * precise(scale))


@node("relax.treadle.dequantizing_product")
class DequantizingProduct(PanelProduct):
    """Floats times weights that are dequantised as they are read. `zero` serves for no `zeros`."""

    zero: float = 0.0

    def term(
        self, row: _Line, k: PrimExpr, count: int, element: PrimExpr, *more: PrimExpr
    ) -> PrimExpr:
        (scale, *zero), steps = more, element.astype(INT32)
        if self.packing > 1:
            steps = (steps >> (k % 2).astype(INT32) * 4) & 15
        real = steps.astype(FLOAT32)
        if zero or self.zero:
            real -= zero[0].astype(FLOAT32) if zero else self.zero
        return precise(row(k)) * (real * precise(scale))


padded_conv = define(PaddedConv)
as_words = define(AsWords)
define(IntegerProduct)
define(BlockProduct)
define(DequantizingProduct)
