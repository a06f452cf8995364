"""Brings memory into the cache before a task of the GEMM driver needs it."""

from __future__ import annotations

import math

from treadle import tir
from treadle.arith import Facts
from treadle.arith.facts import reads_state
from treadle.ir.traversal import find
from treadle.kernels.blocking import DepthBlocks, Task
from treadle.kernels.contraction import Contraction, Factor
from treadle.kernels.definition import Point, known
from treadle.kernels.operands import Piece, flat
from treadle.kernels.plan import Plan, Reading
from treadle.lowering.addresses import flat_offset
from treadle.runtime.tensor import ALIGNMENT
from treadle.te.procedure import Procedure
from treadle.tir import BufferLoad, PrimExpr, Stmt, Var, builtin, op

_INTO_L2, _AS_DATA = 2, 1
_FEWEST_TILES = 2
"""A lone tile of floats waits for memory anyway, so it need not fetch all of the next block."""


def prefetch(element: PrimExpr, for_writing: bool = False) -> Stmt:
    """Start to bring the line of an element into the second-level cache. It may lie anywhere."""
    options = int(for_writing), _INTO_L2, _AS_DATA
    return tir.Evaluate(
        builtin.call_intrin("void", builtin.PREFETCH, builtin.address_of(element), *options)
    )


class Lookahead:
    """While its tiles pass over one piece of the weights, a task fetches the next.

    Each tile takes an equal share of that, so that memory is read at an even rate.
    """

    def __init__(
        self,
        code: Procedure,
        product: Contraction,
        plan: Plan,
        depth: DepthBlocks,
        task: Task,
        piece: Piece,
        step: PrimExpr,
        across: PrimExpr,
    ) -> None:
        """`piece` is of the task's `step`th block and its `across`th panel."""
        self._code, self._product, self._plan = code, product, plan
        self._terms, self._tiles = depth.terms, op.maximum(task.tiles.count, 1)
        weights = product.b
        self._memory = flat(weights.load.buffer)
        strides = _strides(product, plan) if plan.prefetches else None
        self._reading = strides and plan.reading
        if strides is None:
            return
        self._term, self._column = strides
        load = product.stage.at({**piece.batch, **weights.side.at(piece.first)}, weights.load)
        block, panel = self._term * depth.terms, self._column * plan.width
        jump = block
        if plan.reading is not Reading.IN_PLACE:
            is_last = step + 1 >= task.blocks.count
            jump = op.if_then_else(is_last, panel - step * block, block - across * panel)
            jump = op.if_then_else(across + 1 < task.panels.count, panel, jump)
        here = flat_offset(load.buffer, load.indices) + piece.block * block
        self._next = code.named("next", here + jump)
        self._density = max(plan.width // weights.packing, 1)
        self._pace = code.named("pace", op.ceildiv(self._density, self._tiles))

    def in_kernel(self, tile: PrimExpr, position: PrimExpr, terms: int, left: PrimExpr) -> None:
        """Ahead of some terms, from this position in the block, of the columns from `left`."""
        plan = self._plan
        if self._reading is Reading.PANELS:
            tiles = known(op.ceildiv(self._product.a.side.count, plan.rows)) or 0
            fewest = 1 if self._product.term.dot else _FEWEST_TILES
            share = math.ceil(terms * self._density / min(max(tiles, fewest), 8))
            self._fetch((tile * self._terms + position) * self._pace, share)
        elif self._reading is Reading.IN_PLACE:
            for term in range(terms):
                self._fetch((position + term) * self._term, plan.width)
        elif self._reading is Reading.DOT:
            for column in range(plan.vectors):
                self._fetch((left + column) * self._column + position, 1)

    def before_tile(self, tile: PrimExpr) -> None:
        """Where a packing, and not the microkernel, will read the next piece."""
        if self._reading is not Reading.PACKED:
            return
        code, sides = self._code, [(self._terms, self._term), (self._plan.width, self._column)]
        (lines, stride), (length, unit) = sides[::-1] if self._product.b.runs_deep else sides
        if known(unit) == 1:
            share = code.named("share", op.ceildiv(lines, self._tiles))
            with code.loop(op.minimum(share, lines - tile * share)) as line:
                self._fetch((tile * share + line) * stride, length + 1)

    def _fetch(self, first: PrimExpr, count: int) -> None:
        with self._code.steps(count, _line(self._memory), "unroll") as offset:
            self._code.emit(prefetch(self._memory[self._next + first + offset]))


def _strides(product: Contraction, plan: Plan) -> tuple[PrimExpr, PrimExpr] | None:
    """Of the weights, along the depth and the columns. In panels, the second is an average."""
    if plan.reading is Reading.PANELS:
        packing = product.b.packing
        return tir.index(plan.width // packing), product.depth.count // packing
    weights, [run, *others] = product.b, product.runs
    term, column = weights.stride(run.variables[-1]), weights.stride(weights.side.variables[-1])
    if term is None or column is None or others or any(map(reads_state, weights.load.indices)):
        return None
    return Facts().expr(term), Facts().expr(column)


def prefetch_panel(
    code: Procedure, weights: Factor, start: Point, done: PrimExpr, count: int
) -> None:
    """The rows of packed weights and of their scales are too short for the processor to foresee.

    So a GEMV fetches the panel at `start` in order, `count` weights at a time after those `done`.
    """
    stage = weights.side.stage
    for load in find(BufferLoad, weights.value):
        offset = flat_offset(load.buffer, stage.at(start, load).indices)
        if stage.reduced[-1] in set(tir.variables(load)) and not reads_state(offset):
            terms = math.prod(map(weights.terms_in, load.indices))
            for element in range(0, math.ceil(count / terms), _line(load.buffer)):
                code.emit(prefetch(flat(load.buffer)[offset + done // terms + element]))


def prefetch_scales(code: Procedure, scale: PrimExpr, width: int) -> None:
    """Those of a panel, from this one of its first column. The rows' lie among their words."""
    for load in (x for x in find(BufferLoad, scale) if x.dtype.is_float):
        for column in range(0, width, _line(load.buffer)):
            code.emit(prefetch(flat(load.buffer)[flat_offset(load.buffer, load.indices) + column]))


def prefetch_results(code: Procedure, store: tir.BufferStore, moving: set[Var], width: int) -> None:
    """A row of a tile stores and loads lines that are often in another core's cache."""
    accesses: list[tir.BufferStore | BufferLoad] = [store, *find(BufferLoad, store.value)]
    for access in accesses:
        offset = flat_offset(access.buffer, access.indices)
        if moving <= set(tir.variables(offset)) and not reads_state(offset):
            for column in range(0, width, _line(access.buffer)):
                code.emit(prefetch(flat(access.buffer)[offset + column], access is store))


def _line(buffer: tir.Buffer) -> int:
    return max(ALIGNMENT // buffer.dtype.itemsize, 1)
