"""Blocked, compensated summation, so that the error of a sum does not grow with its length.

A reduction of floats adds a short block of terms as its schedule says. The block's sum then moves
into a total, and what that addition rounds away starts the next block, as in Kahan's method. Since
this comes after scheduling, it holds for any schedule and any target, and for folded constants.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from treadle import tir
from treadle.arith import Facts
from treadle.arith.facts import reads_state
from treadle.dtype import FLOAT32, INT64
from treadle.ir.structural import StructuralKey
from treadle.ir.traversal import Steps, find, trampoline
from treadle.lowering.accumulators import Accumulator, Write, accumulators
from treadle.lowering.statements import guarded, rewrite_statements, walk_statements, with_parts
from treadle.tir import BufferLoad, For, ForKind, IntImm, PrimExpr, Stmt, Var, op

GEMV_TERMS, GEMM_TERMS = 64, 256
_BLOCK_TERMS = 8, GEMV_TERMS, GEMM_TERMS
"""The terms in a block, by how many factors of a term the tile reuses: those of a plain sum, of a
GEMV and of a GEMM. The less a loop waits for memory, the less often it can afford to stop."""

SLACK = 1.5
"""A sum that is up to so many blocks long stays whole."""
_MOST_LOCAL = 1024
"""A GPU's thread has no room for more totals."""
_Action = Callable[[BufferLoad, BufferLoad], Stmt]
"""Makes a statement about a partial sum and its total."""


def carry(partial: BufferLoad, total: BufferLoad) -> Stmt:
    """Add `partial` to `total`, and leave in it what was rounded away."""
    term, new = partial.astype(total.dtype), Var("total", total.dtype)
    lost = tir.Select(tir.math.abs(new) < math.inf, total - new + term, tir.const(0, new.dtype))
    stores = _assign(partial, lost), _assign(total, new)
    return tir.LetStmt(new, total + term, tir.sequence(stores))


def _move(source: BufferLoad, target: BufferLoad) -> Stmt:
    """Add one element to another, and leave it zero."""
    return tir.sequence([_assign(target, target + source), _assign(source, tir.const(0))])


def _assign(element: BufferLoad, value: PrimExpr) -> Stmt:
    return tir.BufferStore(element.buffer, value.astype(element.dtype), element.indices)


def mark_reductions(body: Stmt) -> Stmt:
    """`body` still has its blocks."""
    bindings = [
        value
        for stmt in walk_statements(body)
        if isinstance(stmt, tir.BlockRealize)
        for axis, value in zip(stmt.block.iter_vars, stmt.iter_values, strict=True)
        if axis.iter_type == tir.IterVar.CommReduce
    ]
    reduced = set(tir.variables(*bindings))

    def change(loop: Stmt) -> Stmt | None:
        return loop.over_terms() if isinstance(loop, For) and loop.loop_var in reduced else None

    return rewrite_statements(body, change) if reduced else body


def compensate_sums(body: Stmt, scope: str = "") -> Stmt:
    """`body` is flat, and not yet vectorised. On a GPU, the totals' `scope` is local."""
    unallocated: list[tir.Buffer] = []

    def visit(stmt: Stmt, done: frozenset[Var], lanes: Sequence[For]) -> Steps[Stmt]:
        """`done` has the accumulators that outer loops took, and `lanes` the vector loops."""
        earlier = len(unallocated)
        if isinstance(stmt, For) and stmt.is_over_terms:
            found = (_Rewrite(x, lanes, scope) for x in accumulators(stmt) if x.pointer not in done)
            # Any other accumulator is found when the new statement's parts are visited.
            if rewrite := next((x for x in found if x.is_wanted), None):
                stmt, done = rewrite.of(stmt), done | {rewrite.accumulator.pointer}
                unallocated.extend(rewrite.totals.values())
        inner = [*lanes, stmt] if type(stmt) is For and stmt.kind == ForKind.VECTORIZED else lanes
        stmt = yield from with_parts(stmt, lambda part: visit(part, done, inner))
        while not lanes and len(unallocated) > earlier:  # a vector loop cannot allocate
            totals = unallocated.pop()
            stmt = tir.Allocate(totals.data, totals.dtype, totals.shape, tir.const(True), stmt)
        return stmt

    return trampoline(visit(body, frozenset(), ()))


@dataclass(frozen=True)
class _Sum:
    """How one addition is put in blocks. Its nest lies in the vector loops `lanes`."""

    write: Write
    lanes: Sequence[For]

    @cached_property
    def width(self) -> PrimExpr:
        """How many sums run side by side."""
        sides = (op.maximum(loop.extent, 0) for loop in (*self.write.tile, *self.lanes))
        return math.prod(sides, start=tir.index(1))

    @cached_property
    def _block(self) -> int:
        tile = {loop.loop_var for loop in (*self.write.tile, *self.lanes)}
        term = self.write.term
        factors = [term.a, term.b] if isinstance(term, tir.Mul) else []
        moving = tile | self.write.inner
        uses = (moving.intersection(tir.variables(x)) for x in factors if find(BufferLoad, x))
        return _BLOCK_TERMS[sum(bool(used) and not used >= tile for used in uses)]

    @cached_property
    def _lengths(self) -> list[float]:
        """The most steps that each loop over terms takes."""
        return [max(Facts().bounds(loop.extent)[1], 1) for loop in self.write.series]

    @cached_property
    def cut(self) -> tuple[For, int] | None:
        """The loop to split, and how many of its steps make a block. None if the sum is short."""
        terms = 1.0
        for loop, length in zip(self.write.series[::-1], self._lengths[::-1], strict=True):
            if terms * length > SLACK * self._block:
                steps = max(int(self._block // terms), 1)
                if length < math.inf:  # so that the blocks are as equal as they can be
                    steps = math.ceil(length / math.ceil(length / steps))
                return loop, steps
            terms *= length
        return None

    @property
    def flush(self) -> _Action:
        """A few long blocks lose far more within themselves than compensation would save."""
        return _move if math.prod(self._lengths) <= self._block**2 / 8 else carry

    @cached_property
    def is_long(self) -> PrimExpr:
        """Spares a sum the cost of its totals where a symbolic size turns out small."""
        extents = [loop.extent.astype(INT64) for loop in self.write.series]
        if math.prod(self._lengths) < math.inf or any(map(reads_state, extents)):
            return tir.const(True)
        if not self.write.inner.isdisjoint(tir.variables(*extents)):
            return tir.const(True)
        return math.prod(extents, start=tir.index(1)) > int(SLACK * self._block)

    def each(self, action: _Action, totals: tir.Buffer, loop: For) -> Stmt:
        """Do something with all the elements that one step of a loop adds to."""
        write, slot = self.write, tir.index(0)
        for side in (*write.tile, *self.lanes):
            slot = slot * side.extent.astype(INT64) + side.loop_var.astype(INT64)
        nest = guarded(op.all(*write.guards or ()), action(write.element, totals[slot]))
        for side in reversed(write.loops[write.loops.index(loop) :]):
            if side in write.tile:
                nest = side.replace(body=nest, annotations={})
        return guarded(self.is_long, nest)


class _Rewrite:
    def __init__(self, accumulator: Accumulator, lanes: Sequence[For], scope: str) -> None:
        self.accumulator, self._scope = accumulator, scope
        self._sums = [x for write in accumulator.additions if (x := _Sum(write, lanes)).cut]
        self.totals: dict[object, tir.Buffer] = {}
        """The versions of one tile share theirs."""

    @property
    def is_wanted(self) -> bool:
        fits = (isinstance(x.width, IntImm) and x.width.value <= _MOST_LOCAL for x in self._sums)
        return bool(self._sums) and (not self._scope or all(fits))

    def of(self, root: For) -> Stmt:
        versions: dict[object, tuple[_Sum, tir.Buffer]] = {}
        flushes: dict[For, dict[object, Stmt]] = defaultdict(dict)
        steps: dict[For, int] = {}
        for each in self._sums:
            assert each.cut is not None
            (loop, steps[each.cut[0]]), write = each.cut, each.write
            tile = StructuralKey([write.element, each.width]), *(x.loop_var for x in write.tile)
            if tile not in self.totals:
                dtype = max(FLOAT32, write.element.dtype, key=lambda dtype: dtype.bits)
                self.totals[tile] = tir.decl_buffer([each.width], dtype, "sums", scope=self._scope)
            version = tile, StructuralKey([write.guards, each.is_long])
            versions[version] = each, self.totals[tile]
            flushes[loop][version] = each.each(each.flush, self.totals[tile], loop)

        def everywhere(action: _Action) -> list[Stmt]:
            return [each.each(action, totals, root) for each, totals in versions.values()]

        def in_blocks(loop: Stmt) -> Stmt | None:
            if not (isinstance(loop, For) and loop in flushes):
                return None
            flush = tir.sequence(flushes[loop].values())
            return _in_blocks(loop, steps[loop], flush, ends_sum=loop is root)

        return tir.sequence(
            [
                *everywhere(lambda _, total: _assign(total, tir.const(0))),
                # What a sum starts from may be large, and would swamp the first block's terms.
                *([] if self.accumulator.has_init else everywhere(_move)),
                rewrite_statements(root, before=in_blocks),
                *everywhere(lambda partial, total: _move(total, partial)),
            ]
        )


def _in_blocks(loop: For, steps: int, flush: Stmt, ends_sum: bool) -> Stmt:
    if steps == 1:
        return loop.replace(body=tir.sequence([loop.body, flush]))
    var, block = loop.loop_var, Var("block", loop.loop_var.dtype)
    inner = loop.replace(body=tir.substitute(loop.body, {var: block * steps + var}))
    if isinstance(loop.extent, IntImm) and loop.extent.value % steps == 0:
        inner = inner.replace(extent=tir.const(steps, var.dtype))
    else:
        left = op.minimum(loop.extent - block * steps, steps)
        inner = inner.replace(extent=left, kind=ForKind.SERIAL)
    last = (loop.extent - 1) // steps
    body = tir.sequence([inner, guarded(block < last, flush) if ends_sum else flush])
    return For.over(block, last + 1, body).over_terms()
