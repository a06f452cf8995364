"""The microkernels of a window: some neighbouring results of a line, in registers.

A tile loads each row under its windows once, as a few vectors, its cells. A convolution multiplies
them out row by row. A pool first combines the rows, and so goes along the line only once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from treadle import tir
from treadle.arith import Facts
from treadle.kernels.definition import Point, known
from treadle.kernels.shuffles import run_of
from treadle.kernels.window import DEPTHWISE_TERMS, Window
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, Var, op
from treadle.tir.ir_builder import BufferVar

_POOL_ROWS = 12
"""A longer sum is taken in blocks, by the numeric contract."""
_UNROLLED_ROWS = 9
_Tap = Callable[[PrimExpr, PrimExpr], PrimExpr]
"""What lies under one tap, by the vector of results and the lane."""


@dataclass(frozen=True)
class Masks:
    """The lanes that exist: of the results, and of a planar tile's cells, by their columns."""

    results: BufferVar
    cells: Mapping[int, BufferVar]


@dataclass(frozen=True)
class Tile:
    """The results from `origin` on. It has `masks` if some of its lanes lie outside the tensors."""

    code: Procedure
    window: Window
    origin: dict[Var, PrimExpr]
    pixels: int
    lanes: int
    masks: Masks | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """How many vectors of results it has, and how many lanes they have."""
        raise NotImplementedError

    def _cells(self, tap: int) -> dict[int, int]:
        """Those that a tap reads: the number of each, and its column from the tile's first."""
        raise NotImplementedError

    def _read(self, row: Point, column: int, lane: PrimExpr) -> PrimExpr:
        raise NotImplementedError

    def _under(self, cells: BufferVar, tap: int) -> _Tap:
        raise NotImplementedError

    def _point(self, vector: PrimExpr, lane: PrimExpr) -> dict[Var, PrimExpr]:
        raise NotImplementedError

    def write(self) -> None:
        window = self.window
        total = self._pooled() if window.is_pool else self._convolved()
        with self._each() as (vector, lane):
            point = self._point(vector, lane)
            store = window.stage.stored(point, total(vector, lane), window.epilogue)
            with self.code.if_scope(self._owns(vector)), self.code.if_scope(self._has(lane)):
                self.code.emit(store)

    def _pooled(self) -> _Tap:
        code, window, columns = self.code, self.window, self._columns
        cells = code.scratch("cells", window.dtype, max(columns) + 1, self.lanes)

        def take(pixel: Callable[[int, PrimExpr], PrimExpr]) -> None:
            for cell, column in columns.items():
                with code.loop(self.lanes, "vectorize") as lane:
                    term = self._term(pixel(column, lane), {}, tir.index(0), lane)
                    cells[cell, lane] = window.combine(cells[cell, lane], term)

        with code.loop(max(columns) + 1, "unroll") as k, code.loop(self.lanes, "vectorize") as lane:
            cells[k, lane] = window.start
        filler = window.source.filler
        with self._rows(is_long=window.taps > _POOL_ROWS * window.line.taps) as (row, inside):
            with code.if_scope(inside):
                take(lambda column, lane: self._read(row, column, lane))
            if not self._is_neutral(filler):
                with code.else_scope():
                    take(lambda column, lane: filler)
        taps = [self._under(cells, tap) for tap in range(window.line.taps)]
        return lambda vector, lane: self._pairwise([tap(vector, lane) for tap in taps])

    def _convolved(self) -> _Tap:
        code, window, line = self.code, self.window, self.window.line
        is_long = window.taps > DEPTHWISE_TERMS and not window.filters

        def started() -> BufferVar:
            totals = code.scratch("totals", window.dtype, *self.shape)
            with self._each() as place:
                totals[place] = window.start
            return totals

        def add(totals: BufferVar, under: _Tap, taps: Point) -> None:
            with self._each() as (vector, lane):
                term = self._term(under(vector, lane), taps, vector, lane)
                totals[vector, lane] = window.combine(totals[vector, lane], term)

        def add_row(totals: BufferVar, row: Point) -> None:
            cells = code.scratch("cells", window.image.dtype, max(self._columns) + 1, self.lanes)
            loaded: dict[int, int] = {}
            for tap in range(line.taps):  # a cell is loaded late, so that few are live at once
                for cell, column in self._cells(tap).items() - loaded.items():
                    with code.loop(self.lanes, "vectorize") as lane:
                        cells[cell, lane] = self._read(row, column, lane)
                loaded |= self._cells(tap)
                add(totals, self._under(cells, tap), self._with_tap(row, tir.index(tap)))

        def add_filler(totals: BufferVar, row: Point) -> None:
            with code.loop(
                line.taps, "unroll" if self.shape[0] == 1 else "serial"
            ) as tap:  # zero times a weight may be NaN
                add(totals, lambda vector, lane: window.source.filler, self._with_tap(row, tap))

        totals = started()
        with self._rows(is_long) as (row, inside):
            part = started() if is_long or self.shape[0] == 1 else totals
            code.cases((inside, lambda: add_row(part, row)), (True, lambda: add_filler(part, row)))
            if part is not totals:
                with self._each() as place:
                    totals[place] = window.combine(totals[place], part[place])
        return lambda vector, lane: totals[vector, lane]

    @cached_property
    def _columns(self) -> dict[int, int]:
        taps = range(self.window.line.taps)
        return {cell: column for tap in taps for cell, column in self._cells(tap).items()}

    @contextmanager
    def _rows(self, is_long: bool) -> Iterator[tuple[Point, PrimExpr]]:
        """Over the rows under the windows: the taps of each, and whether it is in the image."""
        code, window = self.code, self.window
        with ExitStack() as loops:
            row, counts = {}, [known(window.stage.extents[var]) or 0 for var in window.rows]
            for k, (var, count) in enumerate(zip(window.rows, counts, strict=True)):
                is_short = self.shape[0] == 1 and math.prod(counts[k:]) <= _UNROLLED_ROWS
                plain = code.loop(count, "unroll" if is_short else "serial")
                row[var] = loops.enter_context(code.for_terms(count) if is_long else plain)
            yield row, window.stage.at(self.origin | row, window.source.inside)

    @contextmanager
    def _each(self) -> Iterator[tuple[PrimExpr, PrimExpr]]:
        vectors, lanes = self.shape
        with (
            self.code.loop(vectors, "unroll") as vector,
            self.code.loop(lanes, "vectorize") as lane,
        ):
            yield vector, lane

    def _has(self, lane: PrimExpr) -> PrimExpr:
        return op.all() if self.masks is None else self.masks.results[lane]

    def _owns(self, vector: PrimExpr) -> PrimExpr:
        """Whether it is this tile that stores a vector of results."""
        return op.all()

    def _term(self, pixel: PrimExpr, taps: Point, vector: PrimExpr, lane: PrimExpr) -> PrimExpr:
        point = self._point(vector, lane) | dict(taps)
        return self.window.stage.at(point, self.window.term_of(pixel))

    def _with_tap(self, row: Point, tap: PrimExpr) -> Point:
        return row if self.window.line.tap is None else {**row, self.window.line.tap: tap}

    def _is_neutral(self, pixel: PrimExpr) -> bool:
        term, start = self.window.term_of(pixel), self.window.start
        return term.is_atom and getattr(term, "value", None) == getattr(start, "value", 0)

    def _pairwise(self, terms: Sequence[PrimExpr]) -> PrimExpr:
        if (half := len(terms) // 2) == 0:
            return terms[0]
        return self.window.combine(self._pairwise(terms[:half]), self._pairwise(terms[half:]))

    def _column(self, offset: PrimExpr | int) -> PrimExpr:
        line = self.window.line
        return self.origin[line.pixel] * line.stride + line.offset + offset

    def _pixel(self, point: Point, column: PrimExpr, tests: Sequence[PrimExpr]) -> PrimExpr:
        source = self.window.source
        value = tir.substitute(self.window.stage.at(point, source.value), {source.column: column})
        return op.if_then_else(op.all(*tests), value, source.filler)


class ChannelsTile(Tile):
    """A vector of channels for each pixel. Only the cells at its ends can lie in the padding."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, self.lanes

    @property
    def _pitch(self) -> int:
        """From one tap's cells to the next's. Taps that are far apart share none."""
        return min(self.window.line.dilation, self.pixels * self.window.line.stride)

    def _cells(self, tap: int) -> dict[int, int]:
        line = self.window.line
        starts = range(0, self.pixels * line.stride, line.stride)
        return {start + tap * self._pitch: start + tap * line.dilation for start in starts}

    def _read(self, row: Point, column: int, lane: PrimExpr) -> PrimExpr:
        window, point = self.window, self._point(tir.index(0), lane)
        line, source, at = window.line, window.source, self._column(column)
        farthest = window.image.buffer.shape[line.axis] - line.span(self.pixels) + column
        tests = [self._has(lane)]
        tests += [] if Facts().prove(source.low <= line.offset + column) else [source.low <= at]
        tests += [] if Facts().prove(farthest < source.high) else [at < source.high]
        return self._pixel(point | dict(row), at, tests)

    def _under(self, cells: BufferVar, tap: int) -> _Tap:
        stride = self.window.line.stride
        return lambda vector, lane: cells[vector * stride + tap * self._pitch, lane]

    def _point(self, vector: PrimExpr, lane: PrimExpr) -> dict[Var, PrimExpr]:
        origin, (*_, pixel, channel) = self.origin, self.window.stage.spatial
        return origin | {pixel: origin[pixel] + vector, channel: origin[channel] + lane}

    def _term(self, pixel: PrimExpr, taps: Point, vector: PrimExpr, lane: PrimExpr) -> PrimExpr:
        term = super()._term(pixel, taps, vector, lane)
        return op.if_then_else(self._has(lane), term, self.window.start)


@dataclass(frozen=True)
class PlanarTile(Tile):
    """One vector of pixels. A shuffle of whole vectors gives what lies under each tap.

    So many `filters` share that. The results of the first few, the `repeats`, are another tile's.
    """

    filters: int = 1
    repeats: PrimExpr | int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.filters, vector_for(self.pixels)

    @cached_property
    def _starts(self) -> list[int]:
        return covering(self.window, self.pixels, self.lanes)

    def _places(self, tap: int) -> list[tuple[int, int]]:
        """The cell, and the lane of it, for each result."""
        line, starts = self.window.line, self._starts
        columns = (k * line.stride + tap * line.dilation for k in range(self.pixels))
        places = [
            next((cell, x - start) for cell, start in enumerate(starts) if x < start + self.lanes)
            for x in columns
        ]
        return places + places[-1:] * (self.shape[1] - self.pixels)

    def _cells(self, tap: int) -> dict[int, int]:
        return {cell: self._starts[cell] for cell, _ in self._places(tap)}

    def _read(self, row: Point, column: int, lane: PrimExpr) -> PrimExpr:
        tests = [] if self.masks is None else [self.masks.cells[column][lane]]
        *lines, _ = (run := self.window.run).variables
        place = run.at(self._column(column) + lane)
        point = self.origin | dict(row) | {var: place[var] for var in lines}
        return self._pixel(point, place[self.window.line.pixel], tests)

    def _under(self, cells: BufferVar, tap: int) -> _Tap:
        used, picked = list(self._cells(tap)), self.code.scratch("tap", cells.dtype, self.shape[1])
        picked[run_of(0, self.shape[1])] = tir.Shuffle(
            [cells[cell, run_of(0, self.lanes)] for cell in used],
            [tir.const(used.index(cell) * self.lanes + lane) for cell, lane in self._places(tap)],
        )
        return lambda vector, lane: picked[lane]

    def _point(self, vector: PrimExpr, lane: PrimExpr) -> dict[Var, PrimExpr]:
        window = self.window
        point = self.origin | window.run.at(self.origin[window.line.pixel] + lane)
        if window.filters:
            point[window.filters.axis] += vector
        return point

    def _owns(self, vector: PrimExpr) -> PrimExpr:
        return vector >= self.repeats


def vector_for(count: int) -> int:
    """The lanes of the shortest vector that holds so many elements."""
    return max(1 << (count - 1).bit_length(), 2)


def covering(window: Window, pixels: int, lanes: int) -> list[int]:
    """Where the fewest vectors start that hold each column under so many windows."""
    line, starts = window.line, [0]
    columns = {k * line.stride + t * line.dilation for k in range(pixels) for t in range(line.taps)}
    for column in sorted(columns):
        if column >= starts[-1] + lanes:
            starts.append(column)
    return starts
