"""Has the tiles of a deep product take their sums a slice at a time. A loop annotation asks for it.

All the tiles then pass over one slice of a panel while it is in the cache. A tile is still summed
in registers, and waits in scratch memory between its slices. Each sum keeps its order.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle import tir
from treadle.ir.traversal import find
from treadle.lowering.statements import rewrite_statements
from treadle.tir import BufferLoad, BufferStore, For, ForKind, IntImm, Stmt, Var, op

SLICES = "treadle.slices"
"""On a loop over tiles: into how many slices the outermost loop of a tile's sum is cut."""


def slice_sums(body: Stmt) -> Stmt:
    """`body` is flat, and not yet vectorised."""

    def change(node: Stmt) -> Stmt | None:
        if not (isinstance(node, For) and SLICES in node.annotations):
            return None
        others = {key: value for key, value in node.annotations.items() if key != SLICES}
        return _in_slices(node.replace(annotations=others), int(node.annotations[SLICES]))

    return rewrite_statements(body, change)


def _in_slices(tiles: For, count: int) -> Stmt:
    """Rewrite `for tile: start; sum; finish`. Any other loop stays as it is."""
    registers, part = tiles.body, Var("slice", tiles.loop_var.dtype)
    if not isinstance(registers, tir.Allocate) or not _is_plain(registers):
        return tiles
    start, summing, finish = tir.statements(registers.body)
    if (sliced := _sliced(summing, part, count)) is None:
        return tiles
    size = math.prod(registers.extents)
    waiting = tir.decl_buffer([tiles.extent * size], registers.dtype, "waiting")

    def each_register(copy: Callable[[BufferLoad, BufferLoad], Stmt]) -> Stmt:
        """The loops of `start`, around a statement about a register and its place to wait."""

        def change(node: Stmt) -> Stmt | None:
            if not isinstance(node, BufferStore):
                return None
            [index] = node.indices
            return copy(node.buffer[index], waiting[tiles.loop_var * size + index])

        return rewrite_statements(start, change)

    resume = each_register(lambda held, kept: BufferStore(held.buffer, kept, held.indices))
    suspend = each_register(lambda held, kept: BufferStore(waiting, held, kept.indices))
    steps = [
        tir.IfThenElse(op.equal(part, 0), start, resume),
        sliced,
        tir.IfThenElse(op.equal(part, count - 1), finish, suspend),
    ]
    tiles = tiles.replace(body=registers.replace(body=tir.sequence(steps)))
    nest = For.over(part, tir.const(count, part.dtype), tiles)
    return tir.Allocate(waiting.data, waiting.dtype, waiting.shape, tir.const(True), nest)


def _is_plain(registers: tir.Allocate) -> bool:
    """Whether a tile has three steps, and its sum depends on no other tile's results."""
    steps = tir.statements(registers.body)
    if len(steps) != 3 or not all(isinstance(n, IntImm) for n in registers.extents):
        return False
    start, summing, finish = steps
    sums, results = (
        {store.buffer.data for store in find(BufferStore, *parts)}
        for parts in ([start, summing], [finish])
    )
    operands = {load.buffer.data for load in find(BufferLoad, summing)}
    is_apart = results.isdisjoint(operands) and not find(BufferLoad, start)
    return is_apart and sums == {registers.buffer_var}


def _sliced(summing: Stmt, part: Var, count: int) -> Stmt | None:
    """One part of a serial loop, or of each version of it that a condition chooses from."""
    if isinstance(summing, tir.IfThenElse):
        cases = [case for case in (summing.then_case, summing.else_case) if case is not None]
        parts = [sliced for case in cases if (sliced := _sliced(case, part, count)) is not None]
        return tir.IfThenElse(summing.condition, *parts) if len(parts) == len(cases) else None
    if not isinstance(summing, For) or summing.kind != ForKind.SERIAL:
        return None
    step, steps, length = summing.loop_var, summing.extent, op.ceildiv(summing.extent, count)
    is_even = isinstance(steps, IntImm) and steps.value % count == 0
    return summing.replace(
        extent=length if is_even else op.minimum(length, steps - part * length),
        body=tir.substitute(summing.body, {step: part * length + step}),
    )
