"""Weights in panels: the order in which a register tile reads them, one vector after the next."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import te, tir
from treadle.dtype import FLOAT32, DataType
from treadle.ir.node import node
from treadle.kernels.microkernels import NARROWEST, is_narrow, outer_shapes
from treadle.kernels.plan import PANEL_WIDTH
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.target import Cpu
from treadle.te.topi.shapes import Index, Shape


def panel_width(
    cpu: Cpu,
    dtype: DataType,
    rows: int | None,
    columns: int,
    line: int | None,
    of_words: bool = False,
) -> int:
    """That of the register tile which suits a product. `line` is its innermost run of the depth.

    Panels of one column are the transposed matrix, which the dot-product kernel reads.
    """
    sums = FLOAT32 if dtype.is_float and dtype.bits < FLOAT32.bits else dtype
    if is_narrow(cpu.lanes(sums), columns, line):
        return 1
    width = outer_shapes(cpu, sums, rows or None, columns, of_words)[0].vectors * cpu.lanes(sums)
    return min(width, max(1 << (columns - 1).bit_length(), NARROWEST))


@node("relax.treadle.pack_panels")
class PackPanels(Operator):
    """Permutes a tensor by `axes`, and cuts the last of those into panels of `width` columns.

    The result has the first `batch` axes, the panel, the other axes, and the column in the panel.
    Columns past the end are zero.
    """

    axes: Sequence[int]
    width: int
    batch: int = 0

    fusion = OpPatternKind.INJECTIVE
    ignores_extents = True

    def _shape(self, shape: Shape) -> list[tir.PrimExpr]:
        *rest, columns = (shape[axis] for axis in self.axes)
        panels = tir.op.ceildiv(columns, self.width)
        return [*rest[: self.batch], panels, *rest[self.batch :], tir.index(self.width)]

    def infer(self, weight: TensorStructInfo) -> StructInfo:
        return tensor(self._shape(weight.extents or ()), weight.dtype, weight)

    def lower(self, weight: te.Tensor) -> te.Tensor:
        def element(i: Index) -> tir.PrimExpr:
            column = i[self.batch] * self.width + i[-1]
            at = dict(
                zip(self.axes, [*i[: self.batch], *i[self.batch + 1 : -1], column], strict=True)
            )
            value = weight(*(at[axis] for axis in range(weight.ndim)))
            return tir.op.if_then_else(
                column < weight.shape[self.axes[-1]], value, tir.const(0, weight.dtype)
            )

        return te.tabulate(self._shape(weight.shape), element, "pack_panels")


def unpacked(panels: te.Tensor, columns: tir.ExprLike, batch: int = 0) -> te.Tensor:
    """The plain tensor that the panels hold. A schedule inlines this, so that it costs nothing."""
    width = panels.shape[-1]

    def element(i: Index) -> tir.PrimExpr:
        return panels(*i[:batch], i[-1] // width, *i[batch:-1], i[-1] % width)

    shape = _unpacked_shape(panels.shape, columns, batch)
    return te.tabulate(shape, element, "unpacked", attrs={PANEL_WIDTH: width} if width != 1 else {})


def _unpacked_shape(shape: Shape, columns: tir.ExprLike, batch: int = 0) -> list[tir.PrimExpr]:
    return [*shape[:batch], *shape[batch + 1 : -1], tir.index(columns)]


@node()
class WithPackedWeight(Operator):
    """Applies `plain`, whose second operand has its `columns` last, to that operand in panels."""

    plain: Operator
    columns: int

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE

    def infer(self, data: TensorStructInfo, panels: TensorStructInfo) -> StructInfo:
        shape = _unpacked_shape(panels.extents or (), self.columns)
        return self.plain.infer(data, tensor(shape, panels.dtype, panels))

    def lower(self, data: te.Tensor, panels: te.Tensor) -> te.Tensor:
        return self.plain.lower(data, unpacked(panels, self.columns))  # type: ignore[no-any-return]


@node("relax.treadle.packed_matmul")
class PackedMatmul(WithPackedWeight):
    pass


@node("relax.treadle.packed_conv")
class PackedConv(WithPackedWeight):
    pass


pack_panels = define(PackPanels)
packed_matmul = define(PackedMatmul)
packed_conv = define(PackedConv)
