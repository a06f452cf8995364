"""Runs a register tile through one K-block, and adds it to the sums of the blocks before."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from treadle import tir
from treadle.arith import Facts
from treadle.kernels.blocking import DepthBlocks, Line
from treadle.kernels.codebook import Codebook
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import Point, known
from treadle.kernels.microkernels import NARROWEST, MatrixTile, RegisterTile, Shape
from treadle.kernels.operands import Columns, Piece, Reader, Rows
from treadle.kernels.plan import Plan, Reading
from treadle.kernels.prefetch import prefetch_panel, prefetch_scales
from treadle.kernels.shuffles import lane_sums, run_of
from treadle.kernels.words import Loader, Words
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, op
from treadle.tir.dots import Dot
from treadle.tir.ir_builder import BufferVar

_SHORT_LINE = 4
"""A line of the depth with no more terms is unrolled."""
_SHORT_GROUP = 64
"""So is one that has a scale of its own, if it takes no more dot products."""
_GROUP_VECTORS = 4
"""So many vectors of a dot product that share a scale are unrolled, and it is read once."""
_ONES = 0x10001

_Row = Callable[[PrimExpr], PrimExpr]
"""Gives the row that a row of the tile reads."""
_Lanes = Callable[[PrimExpr, PrimExpr], PrimExpr]
"""Gives an element from the number of a vector and a lane."""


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
            """As arithmetic, and not a choice, so that the addresses which use it simplify."""
            return row if known(count) == rows else row - (row + 1) // rows * (rows - count)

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
        fits_matrices = self.product.term.dot is Dot.S8_S8 and self.plan.lanes == NARROWEST
        if self.plan.in_matrices and fits_matrices and shape.rows > 1:
            return MatrixTile(self.code, shape)
        add = partial(self.product.add, dot=Dot.HALVES if self.plan.in_halves else None)
        return RegisterTile(self.code, shape, self.plan.lanes, self.product.factor_dtype, add)

    def _streams(self, shape: Shape) -> bool:
        """One row reads panels of words in order, and is faster with no prefetching."""
        is_in_order = self.product.term.dot is not None and self.plan.reading is Reading.PANELS
        return is_in_order and shape.rows == 1

    def _add_line(self, tile: RegisterTile, existing: _Row, line: Line) -> None:
        if isinstance(tile, MatrixTile):
            self._add_squares(tile, existing, line)
            return
        code, plan, length = self.code, self.plan, known(line.length) or 1
        is_unrolled = tile.shape == plan.shape or self.product.b.packing > 1
        times = plan.unroll if is_unrolled and length % plan.unroll == 0 else 1
        is_group = self.product.term.scale is not None
        if length <= (_SHORT_GROUP // math.prod(tile.shape) if is_group else _SHORT_LINE):
            times = length
        with code.loop(line.length // times) as turn:
            if not self._streams(tile.shape):
                self.prefetch(line.position + turn * times, times, tir.index(0))
            with code.loop(times, "unroll") as copy:
                step = turn * times + copy
                tile.add_outer(
                    lambda row: self.a.read(self.top, existing(row), line, step),
                    lambda column: self.b.read(self.left, column, line, step),
                )

    def _add_squares(self, tile: MatrixTile, existing: _Row, line: Line) -> None:
        def add(first: PrimExpr, words: int) -> None:
            tile.add_squares(
                lambda row, word: self.a.read(self.top, existing(row), line, first + word),
                lambda column, word: self.b.read(self.left, column, line, first + word),
                words,
            )

        with tile.in_squares():
            with self.code.loop(line.length // 2) as turn:
                self.prefetch(line.position + 2 * turn, 2, tir.index(0))
                add(2 * turn, 2)
            with self.code.if_scope(line.length % 2 > 0):
                add(line.length - 1, 1)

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

            if self.plan.prefetches and not self._streams(shape):
                ahead = at(tir.index(0), tir.index(self.plan.width), term.scale)
                prefetch_scales(code, ahead, self.plan.width)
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
        add = self._add_words if isinstance(self.product.b, Words) else self._add_vectors
        with code.steps(self.columns, group) as left:
            tile = self._tile(Shape(rows, group))
            tile.clear()
            with self.depth.lines(code, self.top.block) as line:
                add(tile, existing, left, line)
            with code.loop(rows, "unroll") as row:
                vectors = [tile.sums[row, run_of(k * lanes, lanes)] for k in range(group)]
                total, place = lane_sums(code, vectors), (target.row + row, run_of(left, group))
                target.sums[place] = op.if_then_else(
                    target.has_earlier, total + target.sums[place], total
                )

    def _add_vectors(self, tile: RegisterTile, existing: _Row, left: PrimExpr, line: Line) -> None:
        code, lanes = self.code, tile.lanes
        a, b = partial(self.a.read, self.top), partial(self.b.read, self.left)
        is_aligned = len(line.run.variables) == 1 and Facts().prove(line.first % lanes == 0)
        codebook = Codebook.of(self.product.b, lanes, *tile.shape) if is_aligned else None
        length = code.named("length", line.length)

        def add(first: PrimExpr, is_whole: bool) -> None:
            def masked(read: Reader, at: PrimExpr, lane: PrimExpr) -> PrimExpr:
                value = read(at, line, first + lane)
                is_inside = is_whole or lane < length % lanes
                return op.if_then_else(is_inside, value, tir.const(0, value.dtype))

            def of_row(row: PrimExpr, lane: PrimExpr) -> PrimExpr:
                return masked(a, existing(row), lane)

            if codebook and is_whole:
                self._add_decoded(tile, codebook, of_row, left, line.at(first))
            else:
                tile.add_dot(of_row, lambda column, lane: masked(b, left + column, lane))

        times = math.gcd(max(self.product.b.group // lanes, 1), _GROUP_VECTORS)
        times = times if Facts().prove(line.length % (times * lanes) == 0) else 1
        with code.loop(length // (times * lanes)) as turn:
            self._prefetch_dots(line, turn * times * lanes, times * lanes, left)
            for copy in range(times):
                add((turn * times + copy) * lanes, is_whole=True)
        with code.if_scope(line.length % lanes > 0):
            add(length // lanes * lanes, is_whole=False)

    def _add_decoded(
        self, tile: RegisterTile, codebook: Codebook, of_row: _Lanes, left: PrimExpr, start: Point
    ) -> None:
        code, (rows, columns) = self.code, tile.shape

        def reordered(row: PrimExpr) -> PrimExpr:
            terms = code.scratch("terms", tile.sums.dtype, tile.lanes)
            with code.loop(tile.lanes, "vectorize") as lane:
                terms[lane] = of_row(row, lane)
            return codebook.reordered(terms[run_of(0, tile.lanes)])

        def decoded(column: PrimExpr) -> PrimExpr:
            point = {**self.b.point(self.left, left + column), **start}
            return codebook.vector(code, point, tile.sums.dtype)

        tile.add_dot(self._held(tile, rows, reordered), self._held(tile, columns, decoded))

    def _prefetch_dots(self, line: Line, step: PrimExpr, terms: int, left: PrimExpr) -> None:
        weights, plan = self.product.b, self.plan
        if weights.group == 1:
            self.prefetch(line.position + step, terms, left)
            return
        start = self.b.point(self.left, tir.index(plan.width))
        done = line.first * plan.width + left * line.length + step * plan.vectors
        prefetch_panel(self.code, weights, start, done, terms * plan.vectors)

    def _add_words(self, tile: RegisterTile, existing: _Row, left: PrimExpr, line: Line) -> None:
        code, lanes, a, b = self.code, tile.lanes, self.product.a, self.product.b
        assert isinstance(a, Words) and isinstance(b, Words)  # noqa: PT018

        def add(load: Loader) -> None:
            def of_row(row: PrimExpr) -> PrimExpr:
                return load(a, self.a.point(self.top, existing(row)))

            def of_column(column: PrimExpr) -> PrimExpr:
                return load(b, self.b.point(self.left, left + column))

            rows, columns = tile.shape
            tile.add_dot(self._held(tile, rows, of_row), self._held(tile, columns, of_column))

        for step, load in b.along(code, line, lanes):
            self.prefetch(line.position + step, lanes, left)
            add(load)

    def _held(
        self, tile: RegisterTile, count: int, vector: Callable[[PrimExpr], PrimExpr]
    ) -> _Lanes:
        """Make so many vectors, and give what reads a lane of one."""
        held = self.code.scratch("held", tile.sums.dtype, count, tile.lanes)
        with self.code.loop(count, "unroll") as number:
            held[number, run_of(0, tile.lanes)] = vector(number)
        return lambda number, lane: held[number, lane]
