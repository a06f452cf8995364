"""Puts any statement on threads: its parallel loops on many, and the rest of its work on one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from treadle import tir
from treadle.arith.facts import reads_state
from treadle.autoschedule.stages import Stage
from treadle.dtype import INT64
from treadle.errors import ScheduleError
from treadle.ir.traversal import Steps, trampoline, walk
from treadle.lowering.gpu.threads import bound_loop, is_launch
from treadle.lowering.jumps import has_jumps
from treadle.lowering.statements import guarded, walk_statements, with_parts
from treadle.tir import For, ForKind, IntImm, PrimExpr, Stmt, Var, op

_THREADS = 32
"""A task is usually long, so small blocks spread the tasks over more processors."""


def mark_parallel(stage: Stage) -> None:
    """As many of a block's outer loops as are independent. Unfused, they are easily proved so."""
    with suppress(ScheduleError):
        for loop in stage.sch.get_loops(stage.rv):
            stage.sch.parallel(loop)


def launched(nest: Stmt) -> Stmt:
    return trampoline(_visit(nest))


def _visit(stmt: Stmt) -> Steps[Stmt]:
    has_work = any(isinstance(x, tir.BufferLoad | tir.BufferStore) for x in walk(stmt))
    if is_launch(stmt) or not (has_work or has_jumps(stmt)):
        return stmt
    is_host_work = not isinstance(stmt, tir.BufferStore) and not any(
        reads_state(part) for part in stmt.children() if isinstance(part, PrimExpr)
    )
    if is_host_work and isinstance(stmt, For) and stmt.kind == ForKind.PARALLEL:
        return _spread(stmt)
    if is_host_work and any(map(_has_many_threads, walk_statements(stmt))) and not has_jumps(stmt):
        return (yield from with_parts(stmt, _visit))
    return bound_loop(Var("alone", "int32"), tir.const(1), "blockIdx.x", stmt)


def _has_many_threads(stmt: Stmt) -> bool:
    return is_launch(stmt) or (isinstance(stmt, For) and stmt.kind == ForKind.PARALLEL)


def _spread(outer: For) -> Stmt:
    """A box of parallel loops, numbered through."""
    loops = [outer]
    while isinstance(inner := loops[-1].body, For) and inner.kind == ForKind.PARALLEL:
        moving = {loop.loop_var for loop in loops}.intersection(tir.variables(inner.domain))
        if moving or reads_state(inner.extent):
            break
        loops.append(inner)
    count = math.prod((op.maximum(loop.extent, 0) for loop in loops), start=tir.index(1))
    width = min(max(count.value, 1), _THREADS) if isinstance(count, IntImm) else _THREADS
    block, thread = Var("block", INT64), Var("thread", INT64)
    task = block * width + thread
    body = guarded(task < count, tir.substitute(loops[-1].body, digits(task, loops)))
    threads = bound_loop(thread, tir.index(width), "threadIdx.x", body)
    return bound_loop(block, op.ceildiv(count, width), "blockIdx.x", threads)


def digits(number: PrimExpr, loops: Sequence[For]) -> dict[Var, PrimExpr]:
    """The variables of a nest at the iteration of this number."""
    found, rest = {}, number
    for k, loop in enumerate(loops, 1):
        weight = math.prod((x.extent for x in loops[k:]), start=tir.const(1))
        weight = op.maximum(weight, 1) if isinstance(weight, IntImm) else weight
        found[loop.loop_var] = (loop.min + rest // weight).astype(loop.loop_var.dtype)
        rest = number % weight
    return found
