"""Which memory a loop leaves alone, so that a load from it need not be repeated."""

from __future__ import annotations

from treadle import tir
from treadle.ir.traversal import find
from treadle.lowering.statements import walk_statements
from treadle.tir import Stmt, Var, builtin


def is_opaque(body: Stmt) -> bool:
    """Whether memory may change otherwise than by a store to its own buffer, in a `For` or none."""
    for stmt in walk_statements(body):
        if isinstance(stmt, tir.While) or (
            isinstance(stmt, tir.LetStmt) and stmt.var.dtype.is_handle
        ):
            return True
    calls = (call for call in find(tir.Call, body) if call.op is not builtin.PREFETCH)
    return any(
        arg.dtype.is_handle and not isinstance(arg, tir.StringImm)
        for call in calls
        for arg in call.args
    )


def changed_in(loop: tir.For) -> set[Var]:
    """The pointers whose memory it stores to, or allocates."""
    changed = set()
    for stmt in walk_statements(loop.body):
        if isinstance(stmt, tir.BufferStore):
            changed.add(stmt.buffer.data)
        elif isinstance(stmt, tir.Allocate):
            changed.add(stmt.buffer_var)
    return changed
