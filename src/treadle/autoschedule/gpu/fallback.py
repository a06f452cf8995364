"""Puts any statement on threads: its parallel loops on many, and the rest of its work on one."""

from __future__ import annotations

from treadle import tir
from treadle.arith.facts import reads_state
from treadle.ir.traversal import Steps, trampoline, walk
from treadle.lowering.gpu.threads import bound_loop, tag_of
from treadle.lowering.statements import guarded, walk_statements, with_parts
from treadle.tir import For, ForKind, IntImm, PrimExpr, Stmt, Var, op

_THREADS = 32
"""A task is usually long, so small blocks spread the tasks over more processors."""


def launched(nest: Stmt) -> Stmt:
    return trampoline(_visit(nest))


def _visit(stmt: Stmt) -> Steps[Stmt]:
    if tag_of(stmt) or not any(isinstance(x, tir.BufferLoad | tir.BufferStore) for x in walk(stmt)):
        return stmt
    is_host_work = not isinstance(stmt, tir.BufferStore) and not any(
        reads_state(part) for part in stmt.children() if isinstance(part, PrimExpr)
    )
    if is_host_work and isinstance(stmt, For) and stmt.kind == ForKind.PARALLEL:
        return _spread(stmt)
    if is_host_work and any(map(_has_many_threads, walk_statements(stmt))):
        return (yield from with_parts(stmt, _visit))
    return bound_loop(Var("alone", "int32"), tir.const(1), "blockIdx.x", stmt)


def _has_many_threads(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind in (ForKind.PARALLEL, ForKind.THREAD_BINDING)


def _spread(loop: For) -> Stmt:
    count, dtype = loop.extent, loop.loop_var.dtype
    width = min(max(count.value, 1), _THREADS) if isinstance(count, IntImm) else _THREADS
    block, thread = Var("block", dtype), Var("thread", dtype)
    task = block * width + thread
    body = guarded(task < count, tir.substitute(loop.body, {loop.loop_var: loop.min + task}))
    threads = bound_loop(thread, tir.const(width, dtype), "threadIdx.x", body)
    return bound_loop(block, op.ceildiv(count, width), "blockIdx.x", threads)
