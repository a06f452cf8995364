"""Which memory a loop leaves alone, so that a load from it can be done once, ahead of the loop."""

from __future__ import annotations

from treadle import tir
from treadle.ir.traversal import find
from treadle.lowering.statements import walk_statements
from treadle.tir import Stmt, Var, builtin


def passes_pointers(body: Stmt) -> bool:
    """Whether memory may be reached otherwise than by the loads and stores of its own buffer."""
    if any(isinstance(x, tir.LetStmt) and x.var.dtype.is_handle for x in walk_statements(body)):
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
