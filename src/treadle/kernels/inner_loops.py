"""Runs a register tile through one K-block, and adds it to the sums of the blocks before."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from treadle import tir
from treadle.kernels.blocking import DepthBlocks, Line
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import known
from treadle.kernels.microkernels import RegisterTile, Shape
from treadle.kernels.operands import Columns, Piece, Reader, Rows
from treadle.kernels.plan import Plan, Reading
from treadle.kernels.shuffles import lane_sums, run_of
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, op
from treadle.tir.dots import Dot
from treadle.tir.ir_builder import BufferVar

_SHORT_LINE = 4
"""A line of the depth with no more terms is unrolled."""
_SHORT_GROUP = 64
"""So is one that has a scale of its own, if it takes no more dot products."""
_ONES = 0x10001

_Row = Callable[[PrimExpr], PrimExpr]
"""Gives the row that a row of the tile reads."""


@dataclass(frozen=True)
class Target:
    """Where a tile's sums go: from a row of a matrix that is a panel wide."""

    sums: BufferVar
    row: PrimExpr
    has_earlier: PrimExpr


@dataclass(frozen=True)
class Loops:
    """Those of one tile, which has the pieces `top` of the rows and `left` of the columns."""

    code: Procedure
    product: Contraction
    plan: Plan
    depth: DepthBlocks
    a: Rows
    b: Columns
    top: Piece
    left: Piece
    prefetch: Callable[[PrimExpr, int, PrimExpr], None]
    """It comes ahead of some terms, and takes the first's place, their count, and a column."""
    columns: PrimExpr
    """How many of the panel's exist."""

    def multiply(self, rows: int, count: PrimExpr, target: Target) -> None:
        """With a tile of so many `rows`. If their `count` is one less, the last is a repeat."""

        def existing(row: PrimExpr) -> PrimExpr:
            return op.if_then_else(known(count) == rows or row < rows - 1, row, count - 1)

        plan = self.plan
        if plan.reading is Reading.DOT:
            self._dots(rows, existing, target)
        elif self.product.term.scale is not None:
            self._scaled(Shape(rows, plan.vectors), existing, target)
        elif plan.narrows:
            for vectors in range(1, plan.vectors + 1):
                with self.code.if_scope(op.ceildiv(self.columns, plan.lanes) == vectors):
                    self._outer(Shape(rows, vectors), existing, target)
        else:
            self._outer(Shape(rows, plan.vectors), existing, target)

    def _tile(self, shape: Shape) -> RegisterTile:
        add = partial(self.product.add, dot=Dot.HALVES if self.plan.in_halves else None)
        return RegisterTile(self.code, shape, self.plan.lanes, self.product.factor_dtype, add)

    def _add_line(self, tile: RegisterTile, existing: _Row, line: Line) -> None:
        code, plan, length = self.code, self.plan, known(line.length) or 1
        is_unrolled = tile.shape == plan.shape or self.product.b.packing > 1
        times = plan.unroll if is_unrolled and length % plan.unroll == 0 else 1
        is_group = self.product.term.scale is not None
        if length <= (_SHORT_GROUP // math.prod(tile.shape) if is_group else _SHORT_LINE):
            times = length
        with code.loop(line.length // times) as turn:
            self.prefetch(line.position + turn * times, times, tir.index(0))
            with code.loop(times, "unroll") as copy:
                step = turn * times + copy
                tile.add_outer(
                    lambda row: self.a.read(self.top, existing(row), line, step),
                    lambda column: self.b.read(self.left, column, line, step),
                )

    def _outer(self, shape: Shape, existing: _Row, target: Target) -> None:
        code, tile = self.code, self._tile(shape)
        tile.clear()
        with self.depth.lines(code, self.top.block) as line:
            self._add_line(tile, existing, line)
        with code.if_scope(target.has_earlier), tile.each() as (row, column):
            tile.sums[row, column] += target.sums[target.row + row, column]
        with tile.each() as (row, column):
            target.sums[target.row + row, column] = tile.sums[row, column]

    def _scaled(self, shape: Shape, existing: _Row, target: Target) -> None:
        """Each line's exact sums are scaled and added to floats, which lie in memory."""
        code, term, tile = self.code, self.product.term, self._tile(shape)
        assert term.scale is not None and term.offset is not None  # noqa: PT018
        with code.if_scope(op.logical_not(target.has_earlier)), tile.each() as (row, column):
            target.sums[target.row + row, column] = tir.const(0, target.sums.dtype)
        with self.depth.lines(code, self.top.block) as line:

            def at(row: PrimExpr, column: PrimExpr, value: PrimExpr) -> PrimExpr:
                point = {
                    **line.at(tir.index(0)),
                    **self.product.b.side.at(self.left.first + column),
                }
                return self.a.at(self.top, existing(row), point, value)

            with tile.each() as place:
                tile.sums[place] = tir.const(0) if self.plan.in_halves else at(*place, term.offset)
            self._add_line(tile, existing, line)
            with tile.each() as (row, column):
                total: PrimExpr = tile.sums[row, column]
                if self.plan.in_halves:
                    total = Dot.S16_S16(at(row, column, term.offset), total, tir.const(_ONES))
                scale = at(row, column, term.scale)
                target.sums[target.row + row, column] += total.astype(scale.dtype) * scale

    def _dots(self, rows: int, existing: _Row, target: Target) -> None:
        code, lanes, group = self.code, self.plan.lanes, self.plan.vectors
        a, b = partial(self.a.read, self.top), partial(self.b.read, self.left)
        with code.steps(self.columns, group) as left:
            tile = self._tile(Shape(rows, group))
            tile.clear()

            def add(line: Line, first: PrimExpr, is_whole: bool) -> None:
                def masked(read: Reader, at: PrimExpr, lane: PrimExpr) -> PrimExpr:
                    value = read(at, line, first + lane)
                    is_inside = is_whole or first + lane < line.length
                    return op.if_then_else(is_inside, value, tir.const(0, value.dtype))

                tile.add_dot(
                    lambda row, lane: masked(a, existing(row), lane),
                    lambda column, lane: masked(b, left + column, lane),
                )

            with self.depth.lines(code, self.top.block) as line:
                with code.loop(line.length // lanes) as vector:
                    self.prefetch(line.position + vector * lanes, lanes, left)
                    add(line, vector * lanes, is_whole=True)
                with code.if_scope(line.length % lanes > 0):
                    add(line, line.length // lanes * lanes, is_whole=False)
            with code.loop(rows, "unroll") as row:
                vectors = [tile.sums[row, run_of(k * lanes, lanes)] for k in range(group)]
                total, place = lane_sums(code, vectors), (target.row + row, run_of(left, group))
                target.sums[place] = op.if_then_else(
                    target.has_earlier, total + target.sums[place], total
                )
