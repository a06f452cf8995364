"""Fetches the next panel of weights into the cache while the tiles of rows pass over this one.

A schedule asks for this by annotating the loop over those tiles with `PREFETCH_AHEAD`. The tiles
take turns at the cache lines, so that memory is read at an even, modest rate.
"""

from __future__ import annotations

from treadle import tir
from treadle.arith import Facts
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.runtime.tensor import ALIGNMENT
from treadle.tir import BufferLoad, For, ForKind, IntImm, Stmt, builtin

PREFETCH_AHEAD = "treadle.prefetch_ahead"
"""How many elements lie between a vector that every tile loads and its like in the next panel."""

_FOR_READING, _INTO_L2, _AS_DATA = 0, 2, 1


def insert_prefetches(body: Stmt) -> Stmt:
    """`body` is flat, and not yet vectorised."""

    def over_tiles(node: Node) -> Node | None:
        if isinstance(node, For) and PREFETCH_AHEAD in node.annotations:
            return node.replace(body=rewrite(node.body, lambda part: _prefetching(part, node)))
        return None

    return rewrite(body, over_tiles)  # type: ignore[no-any-return]


def _prefetching(loop: Node, tiles: For) -> Node | None:
    """Start each iteration of an innermost serial loop with its prefetches."""
    if not isinstance(loop, For) or loop.kind != ForKind.SERIAL:
        return None
    inner = find(For, loop.body)
    if any(part.kind == ForKind.SERIAL for part in inner):
        return None
    first = {part.loop_var: tir.const(0, part.loop_var.dtype) for part in inner}
    for load in find(BufferLoad, loop.body):
        used = set(tir.variables(load))
        if tiles.loop_var in used or loop.loop_var not in used:
            continue
        start, line = tir.substitute(load.indices[0], first), ALIGNMENT // load.dtype.itemsize
        step = Facts().simplify(tir.substitute(start, {loop.loop_var: loop.loop_var + 1}) - start)
        if isinstance(step, IntImm) and (lines := step.value // line) > 0:
            turns = min(lines, tiles.extent.value) if isinstance(tiles.extent, IntImm) else lines
            start += tiles.loop_var % turns * line + int(tiles.annotations[PREFETCH_AHEAD])
            fetches = [_prefetch(load.buffer[start + k * line]) for k in range(0, lines, turns)]
            return loop.replace(body=tir.sequence([*fetches, loop.body]))
    return None


def _prefetch(element: BufferLoad) -> Stmt:
    options = _FOR_READING, _INTO_L2, _AS_DATA
    return tir.Evaluate(
        builtin.call_intrin("void", builtin.PREFETCH, builtin.address_of(element), *options)
    )
