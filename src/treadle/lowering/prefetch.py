"""Brings memory into the cache before a register tile needs it. Loop annotations ask for this.

With `PREFETCH_AHEAD`, the tiles of rows that pass over one panel of weights fetch the next. Each
takes an equal, contiguous share, so that memory is read in order and at an even rate.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from treadle import tir
from treadle.analysis import undefined_vars
from treadle.arith import Facts
from treadle.arith.facts import reads_state
from treadle.ir.traversal import find
from treadle.lowering.statements import rewrite_statements, walk_statements
from treadle.runtime.tensor import ALIGNMENT
from treadle.tir import BufferLoad, For, ForKind, IntImm, PrimExpr, Stmt, builtin, op

PREFETCH_AHEAD = "treadle.prefetch_ahead"
"""How many elements lie between a vector that every tile loads and its like in the next panel."""
PREFETCH_EARLY = "treadle.prefetch_early"
"""What this nest stores and loads is fetched before the sum that precedes it.

The lines of a result are often in another core's cache, and a store would wait for each in turn.
"""

_FEWEST_TILES = 2
"""A lone tile waits for memory whatever it does, so it need not fetch all of the next panel."""
_INTO_L2, _AS_DATA = 2, 1


def insert_prefetches(body: Stmt) -> Stmt:
    """`body` is flat, and not yet vectorised."""
    has_early = any(map(_is_marked, walk_statements(body)))

    def over_tiles(node: Stmt) -> Stmt | None:
        if isinstance(node, For) and PREFETCH_AHEAD in node.annotations:
            inside = rewrite_statements(node.body, lambda part: _prefetching(part, node))
            others = {k: v for k, v in node.annotations.items() if k != PREFETCH_AHEAD}
            return node.replace(body=inside, annotations=others)
        return _prefetching_early(node) if has_early and isinstance(node, tir.SeqStmt) else None

    return rewrite_statements(body, over_tiles)


def _prefetching_early(steps: tir.SeqStmt) -> Stmt | None:
    marked = [x for x in walk_statements(steps.seq[-1]) if _is_marked(x)]
    if not marked:
        return None
    nest = list(walk_statements(marked[0]))
    tile = [x for x in nest if isinstance(x, For) and isinstance(x.extent, IntImm)]
    if len(tile) != sum(isinstance(x, For | tir.LetStmt) for x in nest):
        return None
    loops = [x for x in tile if x.kind != ForKind.VECTORIZED]
    lanes = [x for x in tile if x.kind == ForKind.VECTORIZED]
    width = max((x.extent.value for x in lanes if isinstance(x.extent, IntImm)), default=1)
    private = {x.buffer.data for x in find(tir.BufferStore, *steps.seq[:-1])}
    # A fetch comes before all of `steps`, where what they define does not exist yet.
    known = {*undefined_vars(steps), *(loop.loop_var for loop in tile)}
    private |= {x.buffer_var for x in walk_statements(steps) if isinstance(x, tir.Allocate)}
    store = next(x for x in nest if isinstance(x, tir.BufferStore))
    moving = {loop.loop_var for loop in loops}
    accesses: list[tir.BufferStore | BufferLoad] = [store, *find(BufferLoad, store.value)]
    fetches = [
        prefetch(x.buffer[_at_first(x.indices[0], lanes) + offset], x is store)
        for x in accesses
        if x.buffer.data not in private
        and moving <= set(tir.variables(*x.indices)) <= known
        and not reads_state(x.indices[0])
        for offset in range(0, width, ALIGNMENT // x.buffer.dtype.itemsize)
    ]
    early = tir.sequence(fetches)
    for loop in reversed(loops):
        fresh = tir.Var(loop.loop_var.name, loop.loop_var.dtype)
        body = tir.substitute(early, {loop.loop_var: fresh})
        early = For(fresh, loop.min, loop.extent, ForKind.UNROLLED, body)
    rest = rewrite_statements(steps, lambda x: x.replace(annotations={}) if _is_marked(x) else None)
    return tir.sequence([early, rest])


def _is_marked(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and PREFETCH_EARLY in stmt.annotations


def _prefetching(loop: Stmt, tiles: For) -> Stmt | None:
    """Start each iteration of an innermost serial loop with its prefetches."""
    if not isinstance(loop, For) or loop.kind != ForKind.SERIAL:
        return None
    inner = find(For, loop.body)
    if any(part.kind == ForKind.SERIAL for part in inner):
        return None
    private = {x.buffer_var for x in walk_statements(tiles) if isinstance(x, tir.Allocate)}
    for load in find(BufferLoad, loop.body):
        used = set(tir.variables(load))
        if tiles.loop_var in used or loop.loop_var not in used or len(load.indices) != 1:
            continue
        if load.buffer.data in private:
            continue
        here, panel = (_at_first(load.indices[0], loops) for loops in (inner, find(For, tiles)))
        step = Facts().simplify(tir.substitute(here, {loop.loop_var: loop.loop_var + 1}) - here)
        line, size = ALIGNMENT // load.dtype.itemsize, int(tiles.annotations[PREFETCH_AHEAD])
        if isinstance(step, IntImm) and step.value >= line:
            # Each step of each tile moves on by its share of what one step reads.
            steps = tiles.loop_var * (size // step.value) + Facts().simplify((here - panel) // step)
            start = panel + size + steps * op.ceildiv(step, op.maximum(tiles.extent, 1))
            count = tiles.extent.value if isinstance(tiles.extent, IntImm) else 0
            offsets = range(0, math.ceil(step.value / max(count, _FEWEST_TILES)), line)
            fetches = [prefetch(load.buffer[start + offset]) for offset in offsets]
            return loop.replace(body=tir.sequence([*fetches, loop.body]))
    return None


def _at_first(position: PrimExpr, loops: Iterable[For]) -> PrimExpr:
    """An index in the first iteration of these loops."""
    zeros = {loop.loop_var: tir.const(0, loop.loop_var.dtype) for loop in loops}
    first: PrimExpr = Facts().simplify(tir.substitute(position, zeros))
    return first


def prefetch(element: PrimExpr, for_writing: bool = False) -> Stmt:
    """Start to bring the line of an element into the second-level cache."""
    options = int(for_writing), _INTO_L2, _AS_DATA
    return tir.Evaluate(
        builtin.call_intrin("void", builtin.PREFETCH, builtin.address_of(element), *options)
    )
