"""How the GEMM driver reads the factors of a contraction: where they lie, or from packed copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite
from treadle.kernels.blocking import DepthBlocks, Line
from treadle.kernels.codebook import without_idle_rounding
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import Point, known
from treadle.kernels.plan import Plan, Reading
from treadle.kernels.shuffles import run_of, transposed
from treadle.kernels.words import Words
from treadle.lowering.addresses import flat_offset, span_of
from treadle.te.procedure import Procedure
from treadle.tir import BufferLoad, PrimExpr, Var, op
from treadle.tir.ir_builder import BufferVar

Reader = Callable[[PrimExpr, Line, PrimExpr], PrimExpr]
"""Gives an element from its row or column in a tile, a line of the depth and a step along that."""


@dataclass(frozen=True)
class Piece:
    """The part of a factor that one tile takes in one K-block."""

    batch: Point
    block: PrimExpr
    first: PrimExpr
    """Its first row or column."""


class Rows:
    """The factor that has the rows, in a task whose own are `count` from `first`.

    The rows of a convolution are pixels, whose addresses take divisions to find. A task finds them
    once, and keeps them in a table, as an indirect convolution does.
    """

    def __init__(
        self,
        code: Procedure,
        product: Contraction,
        plan: Plan,
        depth: DepthBlocks,
        first: PrimExpr,
        count: PrimExpr,
        most: int,
    ) -> None:
        self._code, self._product, self._plan, self._depth = code, product, plan, depth
        self._factor, self._first = product.a, first
        self._table = self._strip = self._stride = None
        value = self._factor.value
        is_plain = isinstance(value, BufferLoad) and value.dtype is product.factor_dtype
        if not is_plain and plan.reading is not Reading.DOT:
            room = depth.terms + (plan.lanes if isinstance(self._factor, Words) else 0)
            self._strip = code.scratch("strip", product.factor_dtype, plan.rows, room)
        elif isinstance(value, BufferLoad) and len(strides := self._strides()) > 1:
            if self._is_even(strides):
                self._stride = Facts().expr(strides[-1])
            else:
                self._table = code.scratch("offsets", first.dtype, most)
                self._fill_table(list(map(Facts().expr, strides)), count)

    def _strides(self) -> list[Poly]:
        """That of each axis of the rows, or none if one has none."""
        strides = [self._factor.stride(var) for var in self._factor.side.variables]
        found = [stride for stride in strides if stride is not None]
        return found if len(found) == len(strides) else []

    def _is_even(self, strides: list[Poly]) -> bool:
        """Whether the last stride leads from each row to the next."""
        inside = zip(strides, strides[1:], self._factor.side.extents[1:], strict=False)
        return all(outer == inner * Facts().poly(extent) for outer, inner, extent in inside)

    def _fill_table(self, strides: list[PrimExpr], count: PrimExpr) -> None:
        """Count through the rows as an odometer does."""
        code, side = self._code, self._factor.side
        assert self._table is not None
        digits = [code.cell("digit", at) for at in side.at(self._first).values()]
        with code.loop(count) as row:
            self._table[row] = sum(
                (digit[0] * stride for digit, stride in zip(digits, strides, strict=True)),
                tir.index(0),
            )
            carried: PrimExpr = tir.index(1)
            for digit, extent in zip(digits[::-1], side.extents[::-1], strict=True):
                raised = code.let("raised", digit[0] + carried)
                digit[0] = tir.Select(raised < extent, raised, tir.index(0))
                carried = tir.Select(raised < extent, tir.index(0), tir.index(1))

    def prepare(self, piece: Piece, count: PrimExpr) -> None:
        """A scalar is slow to convert, so a prologue is applied to whole vectors, ahead."""
        if self._strip is None:
            return
        code, factor = self._code, self._factor
        with code.loop(count) as row, self._depth.lines(code, piece.block) as line:
            point = self.point(piece, row)
            if isinstance(factor, Words):
                longest = known(line.length) or self._depth.terms
                lanes = min(self._plan.lanes, 1 << (longest - 1).bit_length())
                for step, load in factor.along(code, line, lanes):
                    self._strip[row, run_of(line.position + step, lanes)] = load(factor, point)
                return
            with code.vectors(line.length, self._plan.lanes) as step:
                self._strip[row, line.position + step] = self._value({**point, **line.at(step)})

    def point(self, piece: Piece, row: PrimExpr) -> Point:
        return {**piece.batch, **self._factor.side.at(piece.first + row)}

    def read(self, piece: Piece, row: PrimExpr, line: Line, step: PrimExpr) -> PrimExpr:
        if self._strip is not None:
            return self._strip[row, line.position + step]
        value = self.at(piece, row, line.at(step), self._factor.value)
        return value.astype(self._product.factor_dtype)

    def at(self, piece: Piece, row: PrimExpr, point: Point, value: PrimExpr) -> PrimExpr:
        """The factor, or a value that reads the same row of its buffer, such as a scale."""
        stage, point, number = self._product.stage, {**piece.batch, **point}, piece.first + row
        if self._table is not None:
            start: PrimExpr = self._table[number - self._first]
        elif self._stride is not None and value is self._factor.value:
            start = number * self._stride  # which lowering would take long to find
        else:
            return stage.at(point | self._factor.side.at(number), value)
        buffer = self._factor.load.buffer

        def moved(load: Node) -> Node | None:
            if not isinstance(load, BufferLoad) or load.buffer is not buffer:
                return None
            return BufferLoad(flat(buffer), [start + flat_offset(buffer, load.indices)])

        return rewrite(stage.at(point, value), moved)  # type: ignore[no-any-return]

    def _value(self, point: Point) -> PrimExpr:
        return self._factor.at(point).astype(self._product.factor_dtype)


class Columns:
    """The factor that has the columns, a panel and a K-block at a time."""

    def __init__(
        self, code: Procedure, product: Contraction, plan: Plan, depth: DepthBlocks
    ) -> None:
        self._code, self._product, self._plan, self._depth = code, product, plan, depth
        self._factor, self._count = product.b, product.b.side.count
        self._decoded = without_idle_rounding(product.b.value)
        self._panel = None
        if plan.reading is Reading.PACKED:
            room = depth.terms + plan.lanes
            self._panel = code.scratch("panel", product.factor_dtype, room, plan.width)

    def prepare(self, piece: Piece) -> None:
        """Pack the piece, if that is the plan. What lies past the last column is never used."""
        if self._panel is None:
            return
        code, lanes, is_dense = self._code, self._plan.lanes, self._factor.is_dense_in_depth
        with self._depth.lines(code, piece.block) as line:
            if is_dense and (known(line.length) or lanes) >= lanes // 2:
                self._transpose(piece, line)
                return
            with code.loop(line.length) as step, code.across(self._plan.vectors, lanes) as column:
                at = piece.first + column
                value = self._or_zero(at < self._count, self._value(piece, at, line, step))
                self._panel[line.position + step, column] = value

    def _transpose(self, piece: Piece, line: Line) -> None:
        code, lanes = self._code, self._plan.lanes
        assert self._panel is not None
        with code.steps(op.minimum(self._count - piece.first, self._plan.width), lanes) as left:
            for top, square in self._squares(piece, line, left):
                rows = [square[row, run_of(0, lanes)] for row in range(lanes)]
                for term, vector in enumerate(transposed(code, rows)):
                    self._panel[line.position + top + term, run_of(left, lanes)] = vector

    def _squares(
        self, piece: Piece, line: Line, left: PrimExpr
    ) -> Iterator[tuple[PrimExpr, BufferVar]]:
        """Opens loops along a line. Gives a step, and some columns' vectors from there."""
        code, lanes, factor = self._code, self._plan.lanes, self._factor
        new_square = partial(code.scratch, "square", self._product.factor_dtype, lanes, lanes)
        if isinstance(factor, Words):
            for top, load in factor.along(code, line, lanes):
                square = new_square()
                with code.loop(lanes, "unroll") as row:
                    square[row, run_of(0, lanes)] = load(factor, self.point(piece, left + row))
                yield top, square
            return
        with code.steps(line.length, lanes) as top:
            square = new_square()
            with code.loop(lanes, "unroll") as row, code.loop(lanes, "vectorize") as lane:
                column, step = op.minimum(piece.first + left + row, self._count - 1), top + lane
                value = self._value(piece, column, line, step)
                square[row, lane] = self._or_zero(step < line.length, value)
            yield top, square

    def point(self, piece: Piece, column: PrimExpr) -> Point:
        """A column past the last is a repeat of that."""
        at = op.minimum(piece.first + column, self._count - 1)
        return {**piece.batch, **self._factor.side.at(at)}

    def read(self, piece: Piece, column: PrimExpr, line: Line, step: PrimExpr) -> PrimExpr:
        if self._panel is not None:
            return self._panel[line.position + step, column]
        at = piece.first + column
        if self._plan.reading is Reading.DOT:
            at = op.minimum(at, self._count - 1)
        return self._value(piece, at, line, step)

    def _value(self, piece: Piece, column: PrimExpr, line: Line, step: PrimExpr) -> PrimExpr:
        point: dict[Var, PrimExpr] = {**piece.batch, **line.at(step)}
        value = self._product.stage.at(point | self._factor.side.at(column), self._decoded)
        return value.astype(self._product.factor_dtype)

    def _or_zero(self, condition: PrimExpr, value: PrimExpr) -> PrimExpr:
        return op.if_then_else(condition, value, tir.const(0, value.dtype))


def flat(buffer: tir.Buffer) -> tir.Buffer:
    """The same memory, with one axis."""
    return tir.decl_buffer([span_of(buffer)], buffer.dtype, buffer.name, data=buffer.data)
