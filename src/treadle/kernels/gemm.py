"""The GEMM driver: the loops around a microkernel, which are the same for every one of them.

    for each task, in parallel:
        for each K-block:
            for each panel of columns:        pack it, if that is the plan
                for each tile of rows:        the microkernel; after the last K-block, the epilogue

A K-block is also a block of the numeric contract's summation: its terms are added in registers,
and its sum is added to those before it. A GEMV is the same loops, with a plan that packs nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

from treadle import tir
from treadle.arith import Facts
from treadle.ir.traversal import find
from treadle.kernels.blocking import DepthBlocks, Task, Tasks
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import Point, known
from treadle.kernels.inner_loops import Loops, Target
from treadle.kernels.operands import Columns, Piece, Rows
from treadle.kernels.plan import Plan, Reading
from treadle.kernels.prefetch import Lookahead, prefetch_results
from treadle.kernels.words import Wording
from treadle.lowering.summation import carry
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, Stmt, op
from treadle.tir.dots import Dot
from treadle.tir.ir_builder import BufferVar

_SHALLOW = 64
"""With no more terms, a trip of the sums through memory is a large part of a tile's time."""
_PLAIN_BLOCKS = 32
"""So many K-blocks are added plainly. Their sum then goes into a total by Kahan's method."""


def gemm(product: Contraction, plans: Sequence[Plan]) -> Stmt:
    """A variant for each plan that the sizes may call for."""

    def variant(plan: Plan) -> Stmt:
        code = Procedure("gemm")
        wording = Wording.of(product, Dot(plan.dot)) if plan.dot else None
        _Driver(code, wording.corrected(code, plan.lanes) if wording else product, plan).write()
        return code.get()

    def or_else(others: Stmt, plan: Plan) -> Stmt:
        bounds = [product.a.side.count <= plan.most_rows] if plan.most_rows else []
        if plan.reading is Reading.IN_PLACE:
            bounds.append(product.b.side.count >= plan.width)
        return tir.IfThenElse(op.all(*bounds), variant(plan), others)

    return reduce(or_else, plans[-2::-1], variant(plans[-1]))


class _Driver:
    def __init__(self, code: Procedure, product: Contraction, plan: Plan) -> None:
        self.code, self.product, self.plan = code, product, plan
        self.rows, self.columns = product.a.side, product.b.side
        self.depth = DepthBlocks(product.runs, plan.depth_block, product.b.group)
        self.tasks = Tasks(code, product, plan, self.depth)
        self.zero = tir.const(0, product.dtype)
        self.lanes = min(plan.lanes, plan.width)
        """Of a vector of results."""
        self.is_ragged = not Facts().prove(self.columns.count % plan.width == 0)
        is_quick = not (product.epilogue or product.stage).has_long_formula
        terms = known(product.depth.count) or math.inf
        self.is_shallow = (
            is_quick and terms <= min(_SHALLOW, self.depth.terms) and plan.reading is Reading.PANELS
        )
        self.partials: BufferVar | None = None

    def write(self) -> None:
        code, tasks = self.code, self.tasks
        if known(tasks.parts) != 1:
            parts = tir.Select(tasks.parts > 1, tasks.parts, tir.index(0))
            shape = self.rows.count, tasks.panels * self.plan.width
            self.partials = code.scratch("partials", self.product.dtype, parts, *shape)
        with tasks.each() as task:
            self._task(task)
        if self.partials is not None:
            with code.if_scope(tasks.parts > 1):
                self._join_parts()

    def _task(self, task: Task) -> None:
        code, plan, product = self.code, self.plan, self.product
        top = task.tiles.first * plan.rows
        count = op.minimum(self.rows.count - top, task.tiles.count * plan.rows)
        a = Rows(code, product, plan, self.depth, top, count, self.tasks.most_tiles * plan.rows)
        b = Columns(code, product, plan, self.depth)
        waits = known(self.depth.count) != 1
        slots = self.tasks.most_tiles if waits else 1
        sums = code.scratch("sums", product.dtype, slots * plan.rows, plan.width)
        with self._blocks(task, sums) as step, code.loop(task.panels.count) as across:
            block, panel = task.blocks.first + step, task.panels.first + across
            batch, left = self._place(panel)
            start = left
            if plan.reading is Reading.IN_PLACE and self.is_ragged:  # the last panel moves left
                start = code.named("start", op.minimum(left, self.columns.count - plan.width))
            b.prepare(weights := Piece(batch, block, start))
            ahead = Lookahead(code, product, plan, self.depth, task, weights, step, across)
            is_last = step == task.blocks.count - 1 if waits else tir.const(True)
            with code.loop(task.tiles.count) as down:
                rows = Piece(batch, block, top + down * plan.rows)
                height = code.named("height", self._height(rows.first))
                with code.if_scope(is_last):
                    self._prefetch_results(rows, height, left)
                ahead.before_tile(down)
                a.prepare(rows, height)
                pieces, prefetch = (a, b, rows, weights), partial(ahead.in_kernel, down)
                loops = Loops(code, product, plan, self.depth, *pieces, prefetch, self._width(left))
                finish = partial(self._finish, task, panel, rows.first, left - start)
                slot = (across * task.tiles.count + down) * plan.rows if waits else tir.index(0)
                target = Target(sums, slot, step > 0 if waits else tir.const(False))
                self._tile(height, target, is_last, loops.multiply, finish)

    def _tile(
        self,
        height: PrimExpr,
        target: Target,
        is_last: PrimExpr,
        multiply: Callable[[int, PrimExpr, Target], None],
        finish: Callable[[PrimExpr, Target, str], None],
    ) -> None:
        """The variants for each height share one epilogue, which loops over the rows."""
        code, most = self.code, self.plan.rows
        if self.is_shallow:  # so a whole tile gets its own, and its sums never leave the registers
            with code.if_scope(height == most):
                whole = replace(
                    target, sums=code.scratch("whole", self.zero.dtype, most, self.plan.width)
                )
                multiply(most, tir.index(most), whole)
                finish(tir.index(most), whole, "unroll")
            most -= 1
        with code.if_scope(height <= most if self.is_shallow else tir.const(True)):
            for rows, count in self._variants(height, most):
                multiply(rows, count, target)
            with code.if_scope(is_last):
                finish(height, target, "serial")

    def _place(self, panel: PrimExpr) -> tuple[Point, PrimExpr]:
        """A panel's point of the batch, and its first column."""
        batch, across = self.product.batch, self.tasks.across
        if not batch.variables:
            return {}, panel * self.plan.width
        matrix = self.code.named("matrix", panel // across)
        return batch.at(matrix), self.code.named("panel", panel % across) * self.plan.width

    def _width(self, left: PrimExpr) -> PrimExpr:
        whole = tir.index(self.plan.width)
        return op.minimum(self.columns.count - left, whole) if self.is_ragged else whole

    def _height(self, first: PrimExpr) -> PrimExpr:
        if self.plan.rows == 1 or Facts().prove(self.rows.count % self.plan.rows == 0):
            return tir.index(self.plan.rows)
        return op.minimum(self.rows.count - first, self.plan.rows)

    def _variants(self, height: PrimExpr, most: int) -> Iterator[tuple[int, PrimExpr]]:
        """Opens a branch for each tile of up to so many rows, and gives how many of them exist."""
        count, full = known(self.rows.count), self.plan.rows
        if known(height) or count:
            sizes = {known(height) or full, (count or 0) % full}
            for rows in (rows for rows in sorted(sizes) if 0 < rows <= most):
                with self.code.if_scope(height == rows):
                    yield rows, tir.index(rows)
            return
        # Weights in blocks take so little memory that a wasted row would slow a lone one.
        sizes = {
            *range(most, 0, -2),
            *[1] * (len(find(tir.BufferLoad, *self.product.term.parts)) > 2),
        }
        for below, rows in pairwise([0, *sorted(sizes)]):
            with self.code.if_scope(op.all(height > below, height <= rows)):
                yield rows, height if rows > below + 1 else tir.index(rows)

    @contextmanager
    def _blocks(self, task: Task, sums: BufferVar) -> Iterator[PrimExpr]:
        """Over a task's K-blocks."""
        code, count = self.code, task.blocks.count
        if (known(self.depth.count) or math.inf) <= _PLAIN_BLOCKS or not sums.dtype.is_float:
            with code.loop(count) as step:
                yield step
            return
        totals = code.scratch("totals", self.zero.dtype, *sums.buffer.shape)

        @contextmanager
        def each() -> Iterator[tuple[PrimExpr, PrimExpr]]:
            with (
                code.loop(task.panels.count * task.tiles.count * self.plan.rows) as row,
                code.across(self.plan.width // self.lanes, self.lanes) as column,
            ):
                yield row, column

        with code.loop(count) as step:
            with code.if_scope(step >= _PLAIN_BLOCKS):
                with code.if_scope(step % _PLAIN_BLOCKS == 0), each() as at:
                    totals[at] = op.if_then_else(step > _PLAIN_BLOCKS, totals[at], self.zero)
                    code.emit(carry(sums[at], totals[at]))
                with code.if_scope(step == count - 1), each() as at:
                    sums[at] += totals[at]
            yield step

    def _prefetch_results(self, rows: Piece, height: PrimExpr, left: PrimExpr) -> None:
        if self.plan.prefetches and self.rows.variables:
            with self.code.loop(height) as row:
                point = {**rows.batch, **self.rows.at(rows.first + row), **self.columns.at(left)}
                store, moving = self.product.finished(point, self.zero), {row, *tir.variables(left)}
                prefetch_results(self.code, store, moving, self.plan.width)

    def _finish(
        self,
        task: Task,
        panel: PrimExpr,
        first: PrimExpr,
        shift: PrimExpr,
        height: PrimExpr,
        tile: Target,
        kind: str,
    ) -> None:
        """A tile has had the last of its task's K-blocks."""
        code, width = self.code, self.plan.width

        def total(row: PrimExpr, column: PrimExpr) -> PrimExpr:
            return tile.sums[tile.row + row, column + shift]

        with code.if_scope(self.tasks.parts == 1), code.loop(height, kind) as row:
            self._epilogue(first + row, panel, partial(total, row))
        if self.partials is not None:
            with code.else_scope(), code.loop(height) as row, self._across(width - shift) as k:
                self.partials[task.part, first + row, panel * width + k] = total(row, k)

    def _join_parts(self) -> None:
        code, tasks, width, partials = self.code, self.tasks, self.plan.width, self.partials
        assert partials is not None
        sides = [self.rows.count, tasks.panels]
        with code.grid(sides, tasks.parts * width // self.lanes) as (row, panel):
            total = code.scratch("total", self.zero.dtype, width)
            with code.across(width // self.lanes, self.lanes) as k:
                total[k] = self.zero
            with code.loop(tasks.parts) as part:  # noqa: SIM117
                with code.across(width // self.lanes, self.lanes) as k:
                    total[k] += partials[part, row, panel * width + k]
            self._epilogue(row, panel, lambda k: total[k])

    def _epilogue(
        self, row: PrimExpr, panel: PrimExpr, total: Callable[[PrimExpr], PrimExpr]
    ) -> None:
        point, left = self._place(panel)
        with self._across(self.columns.count - left) as k:
            point = {**point, **self.rows.at(row), **self.columns.at(left + k)}
            self.code.emit(self.product.finished(point, total(k)))

    @contextmanager
    def _across(self, count: PrimExpr) -> Iterator[PrimExpr]:
        """Over a panel's columns, of which only the first `count` exist if it is at the edge."""
        code, lanes = self.code, self.lanes
        with code.across(self.plan.width // lanes, lanes) as column:  # noqa: SIM117
            with code.if_scope(column < count if self.is_ragged else tir.const(True)):
                yield column
