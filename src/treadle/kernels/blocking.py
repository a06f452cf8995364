"""Cuts a contraction into pieces: its depth into K-blocks, and its result into tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from treadle import tir
from treadle.arith import Facts
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import Axes, Point, known
from treadle.kernels.plan import Plan, Reading
from treadle.lowering.summation import SLACK
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, Var, builtin, op

_SUMS_BYTES = 48 << 10
"""Of the tiles that wait, in a task's scratch memory, for their next K-block."""
_TASK_FMAS = 1 << 13
"""Fewer FMAs of whole vectors take less time than handing them to another thread."""
_FEWEST_ROWS = 6
"""With fewer, a product waits for its weights, and takes as long."""
_TILES_FOR_A_PANEL = 8
"""With fewer tiles than this to share the cost, a panel arrives too slowly from main memory."""
_WANTED_PIECES, _BLOCKS_IN_A_PART, _TERMS_IN_A_PART = 32, 8, 128
_LONGEST_ROW = 1 << 20
"""In bytes. A one-row GEMV in place reads whole rows of its matrix, if they are no longer."""


@dataclass(frozen=True)
class Line:
    """Consecutive terms of a K-block, which differ only in the innermost run of the depth."""

    run: Axes
    outer: Point
    first: PrimExpr
    length: PrimExpr
    position: PrimExpr
    """Of its first term, in the block."""

    def at(self, step: PrimExpr) -> Point:
        return {**self.outer, **self.run.at(self.first + step)}


class DepthBlocks:
    """One run of the depth is cut into pieces. A block is a piece, with all the runs inside it."""

    def __init__(self, runs: Sequence[Axes], wanted: int, group: int = 1) -> None:
        """A piece keeps a `group` of terms whole, where it can."""
        cut, inside = len(runs) - 1, 1
        while cut and (size := known(runs[cut].count)) and inside * size <= SLACK * wanted:
            cut, inside = cut - 1, inside * size
        self._outer, self._cut, self._inner = runs[:cut], runs[cut], runs[cut + 1 :]
        self._steps, size = max(wanted // inside, 1), known(self._cut.count)
        if size is not None:
            pieces = 1 if inside * size <= SLACK * wanted else math.ceil(size / self._steps)
            unit = math.gcd(
                size, self._steps, math.lcm(group, 16)
            )  # which keeps a line's vectors whole
            self._steps = math.ceil(size / pieces / unit) * unit
        self._pieces = op.ceildiv(self._cut.count, self._steps)
        self._count = math.prod((run.count for run in self._outer), start=self._pieces)
        self.count = op.maximum(self._count, 1)
        self.terms = self._steps * inside
        """The most that a block has."""

    @contextmanager
    def lines(self, code: Procedure, block: PrimExpr) -> Iterator[Line]:
        *coordinates, piece = op.unravel(block, [*(x.count for x in self._outer), self._pieces])
        point: dict[Var, PrimExpr] = {}
        for run, coordinate in zip(self._outer, coordinates, strict=True):
            point |= run.at(coordinate)
        first, length = piece * self._steps, tir.index(self._steps)
        if (known(self._cut.count) or 1) % self._steps or known(self._count) is None:
            length = op.minimum(self._cut.count - first, length)
            length = op.if_then_else(self._count > 0, length, tir.index(0))
        run, position = self._cut, tir.index(0)
        with ExitStack() as loops:
            for inner in self._inner:
                step = loops.enter_context(code.loop(length))
                point |= run.at(first + step)
                run, first, length = inner, tir.index(0), inner.count
                position = (position + step) * length
            yield Line(run, point, first, length, position)


@dataclass(frozen=True)
class Span:
    first: PrimExpr
    count: PrimExpr


@dataclass(frozen=True)
class Task:
    part: PrimExpr
    blocks: Span
    tiles: Span
    panels: Span


class Tasks:
    """A task is some panels of columns, some tiles of rows, and one part of the depth.

    The matrices of a batch count as lying side by side, so their panels are numbered through.
    Rows and columns are split by the number of threads, which changes no result. The depth is split
    only where those give too few pieces, and by the sizes alone.
    """

    def __init__(
        self, code: Procedure, product: Contraction, plan: Plan, depth: DepthBlocks
    ) -> None:
        self._code, self._blocks = code, depth.count
        rows, columns = product.a.side, product.b.side
        self.across = op.ceildiv(columns.count, plan.width)
        """The panels of one matrix."""
        self._matrices = product.batch.count
        self.panels = code.named("panels", self._matrices * self.across)
        self._tiles = self._code.named("tiles", op.ceildiv(rows.count, plan.rows))
        itemsize = product.dtype.itemsize
        self.most_tiles = max(_SUMS_BYTES // (plan.rows * plan.width * itemsize), 1)
        """Of all the panels of a task together, if they wait between K-blocks."""
        if plan.reading is Reading.IN_PLACE and plan.rows == 1 and (across := known(self.across)):
            whole = min(across, _LONGEST_ROW // (plan.width * itemsize))
            self.most_tiles = max(self.most_tiles, whole)

        self.parts = code.named("parts", self._parts(plan, depth))
        terms = product.depth.count * op.maximum(rows.count, _FEWEST_ROWS)
        fmas = self.panels * terms * plan.width // plan.lanes
        tile_bytes = op.maximum(product.depth.count, 1) * (plan.rows * itemsize)
        cached = op.maximum(plan.cache_bytes // tile_bytes, 2 * _TILES_FOR_A_PANEL)
        is_tall = rows.count > self.panels * plan.width
        self._bands, self._along, self._splits = self._grid(plan, fmas, cached, is_tall)

    def _parts(self, plan: Plan, depth: DepthBlocks) -> PrimExpr:
        """Into how many the depth is split: a power of two, as the threads usually are."""
        pieces = self._tiles * self.panels
        if plan.reading is Reading.IN_PLACE:  # which streams best in long strips
            pieces = self._tiles * self._matrices * op.ceildiv(self.across, self.most_tiles)
        blocks = max(_BLOCKS_IN_A_PART, _TERMS_IN_A_PART // depth.terms)
        parts, possible = tir.index(1), depth.count // blocks
        for count in (1 << k for k in range(1, _WANTED_PIECES.bit_length())):
            is_wanted = op.all(possible >= count, pieces <= _WANTED_PIECES // count)
            parts = op.if_then_else(Facts().simplify(is_wanted), tir.index(count), parts)
        return parts

    def _grid(
        self, plan: Plan, fmas: PrimExpr, cached: PrimExpr, is_tall: PrimExpr
    ) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
        """The bands of rows, the groups of panels in a band, and the tasks that share a group.

        A thread takes tasks that follow each other, so it reads few of the weights.
        """
        tiles, panels = self._tiles, self.panels
        worthwhile = self._code.named("worthwhile", fmas // _TASK_FMAS)
        threads = tir.index(1)
        if known(worthwhile) not in (0, 1):
            threads = self._code.named("threads", builtin.num_threads())

        def wanted(per_thread: int) -> PrimExpr:
            """So many for each thread but the first, since one alone has nothing to balance."""
            most = op.minimum(worthwhile, (threads - 1) * per_thread)
            return op.ceildiv(op.maximum(most, 1), self.parts)

        many, enough = wanted(2 * plan.tasks_per_thread), wanted(plan.tasks_per_thread // 2)
        most = tiles
        if plan.reading is Reading.PACKED:  # where each task packs its panels again
            most = op.minimum(op.maximum(tiles // _TILES_FOR_A_PANEL, threads), tiles)
        # Two threads that part the rows in every kernel read what they themselves wrote.
        bands = op.ceildiv(tiles, op.minimum(cached, self.most_tiles))
        is_halved = op.all(threads > 1, tiles >= 2 * _TILES_FOR_A_PANEL)
        bands = op.if_then_else(is_halved, op.ceildiv(bands, 2) * 2, bands)
        bands = op.if_then_else(is_tall, op.maximum(bands, op.minimum(many, most)), bands)
        bands = self._code.named("bands", op.minimum(bands, tiles))
        # Split the rows further only if the columns give too few tasks.
        splits = op.ceildiv(enough, op.maximum(bands * panels, 1))
        splits = op.maximum(op.minimum(splits, most // op.maximum(bands, 1)), 1)
        splits = self._code.named("splits", splits)
        rows = op.maximum(bands * splits, 1)
        along = op.ceildiv(wanted(2) if plan.reading is Reading.IN_PLACE else many, rows)
        if known(self._blocks) != 1:
            room = self.most_tiles // op.maximum(op.ceildiv(tiles, rows), 1)
            is_streamed = plan.reading is Reading.DOT  # each column is best read to its end
            along = panels if is_streamed else op.maximum(along, op.ceildiv(panels, room))
        return bands, self._code.named("along", op.minimum(along, panels)), splits

    @contextmanager
    def each(self) -> Iterator[Task]:
        sides = [self._bands, self.parts, self._along, self._splits]
        with self._code.grid(sides, 2 * _TASK_FMAS) as (band, part, along, split):
            rows, down = self._bands * self._splits, band * self._splits + split
            yield Task(
                part,
                self._share("block", self._blocks, self.parts, part),
                self._share("tile", self._tiles, rows, down),
                self._share("panel", self.panels, self._along, along),
            )

    def _share(self, name: str, total: PrimExpr, shares: PrimExpr, number: PrimExpr) -> Span:
        if known(shares) == 1 or known(total) == 1:
            return Span(tir.index(0), total)
        first = self._code.named(f"first_{name}", number * total // shares)
        return Span(first, self._code.named(f"{name}s", (number + 1) * total // shares - first))
