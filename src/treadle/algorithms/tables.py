"""Looks embeddings up in the panels of a product that has the same weights, so one copy serves."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from treadle import te, tir
from treadle.algorithms.panels import PackPanels, unpacked
from treadle.dtype import DataType
from treadle.ir.module import IRModule
from treadle.ir.node import node
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.peephole import Graph, swept
from treadle.passes.tied_weights import have_equal_rows, table_of
from treadle.relax.expr import Call, Constant, Expr, Function
from treadle.relax.op.definition import Operator, OpPatternKind, define, operator_of
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.relax.usage import bindings
from treadle.te.topi.shapes import Index


@node("relax.treadle.take_from_panels")
class TakeFromPanels(Operator):
    """`plain`, a `take` of rows, from a table whose rows are the columns of `panels`.

    Where the panels hold words, the table has their bytes, with the bits of `flip` inverted.
    """

    plain: Operator
    rows: int
    width: int
    dtype: DataType
    batch: int
    flip: int

    fusion = OpPatternKind.INJECTIVE

    def infer(self, panels: TensorStructInfo, indices: TensorStructInfo) -> StructInfo:
        shape = [tir.index(self.rows), tir.index(self.width)]
        return self.plain.infer(tensor(shape, self.dtype, panels), indices)

    def lower(self, panels: te.Tensor, indices: te.Tensor) -> te.Tensor:
        columns, count = (
            unpacked(panels, self.rows, self.batch),
            panels.dtype.bits // self.dtype.bits,
        )

        def element(i: Index) -> tir.PrimExpr:
            value = columns(*tir.op.unravel(i[1] // count, columns.shape[:-1]), i[0])
            if count == 1:
                return value
            return (value >> (i[1] % count * 8).astype(value.dtype) ^ self.flip).astype(self.dtype)

        table = te.tabulate([tir.index(self.rows), tir.index(self.width)], element, "table")
        return self.plain.lower(table, indices)  # type: ignore[no-any-return]


take_from_panels = define(TakeFromPanels)


def ShareTables() -> Pass:
    """It comes after weights are given their packings, and before those are folded."""

    def share(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        values = (binding.value for binding in bindings(func))
        packings = [x for x in values if isinstance(x, Call) and x.op is PackPanels.op]
        return swept(func, [("take", partial(_shared, packings))]) if packings else func

    return FunctionPass(Function, share, PassInfo(1, "ShareTables"))


def _shared(packings: list[Call], graph: Graph, call: Call) -> Expr | None:
    if (table := table_of(call)) is None:
        return None
    rows, dtype = table.data.array, table.data.dtype
    for packing in packings:
        source, pack = packing.args[0], operator_of(packing)
        assert isinstance(pack, PackPanels)
        if not isinstance(source, Constant) or source.data.array.nbytes != rows.nbytes:
            continue
        *depth, last = pack.axes
        columns = source.data.array.transpose(last, *depth)
        is_words = dtype.is_int and dtype.bits == 8 and columns.dtype == np.int32
        if len(columns) != len(rows) or not (is_words or columns.dtype == rows.dtype):
            continue
        columns = columns.reshape(len(rows), math.prod(columns.shape[1:]))
        columns = np.ascontiguousarray(columns).view(rows.dtype) if is_words else columns
        flip = int(columns[0, 0] ^ rows[0, 0]) & 0x80 if is_words else 0
        if have_equal_rows(
            (columns.view(np.uint8) ^ flip).view(rows.dtype) if flip else columns, rows
        ):
            options = operator_of(call), *rows.shape, dtype, pack.batch, flip
            return take_from_panels(pack(source), call.args[1], *options)
    return None
