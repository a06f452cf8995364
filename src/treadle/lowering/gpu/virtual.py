"""Lowers virtual threads: one real thread does each statement for all of them in turn.

Each gets its own copy of local memory. A statement that is the same for all, such as a fetch into
shared memory or a barrier, is done once. No branch or loop around a barrier differs between
them, since `converge_barriers` has run.
"""

from __future__ import annotations

import math

from treadle import tir
from treadle.errors import UnsupportedError
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, rewrite, trampoline, walk
from treadle.lowering.blocks import allocating
from treadle.lowering.gpu.intrinsics import has_barrier
from treadle.lowering.gpu.threads import LOCAL, VIRTUAL, scope_of, tag_of
from treadle.lowering.statements import rewrite_statements, with_parts
from treadle.tir import Buffer, For, ForKind, PrimExpr, Stmt, Var
from treadle.tir.stmt import no_op


def lower_virtual_threads(body: Stmt) -> Stmt:
    def change(loop: Stmt) -> Stmt | None:
        if not (isinstance(loop, For) and tag_of(loop).startswith(VIRTUAL)):
            return None
        return trampoline(_Interleaving(loop).visit(loop.body))

    return rewrite_statements(body, change)


class _Interleaving:
    def __init__(self, loop: For) -> None:
        self._loop = loop
        self._copied: dict[Var, PrimExpr] = {}
        """The size in bytes of one copy, for each allocation that has several."""

    def visit(self, stmt: Stmt) -> Steps[Stmt]:
        if not has_barrier(stmt):
            return self._in_turn(stmt)
        if isinstance(stmt, tir.LetStmt) and self._differs(stmt.value):
            cell = tir.decl_buffer([1], stmt.var.dtype, stmt.var.name, scope=LOCAL)
            rest = tir.substitute(stmt.body, {stmt.var: cell[0]})
            stmt = allocating(cell, tir.sequence([cell.vstore(0, stmt.value), rest]))
        elif isinstance(stmt, tir.AssertStmt) and self._differs(stmt.condition):
            stmt = tir.sequence([stmt.replace(body=no_op()), stmt.body])
        if isinstance(stmt, tir.Allocate) and scope_of(stmt.buffer_var) == LOCAL:
            size = math.prod(stmt.extents, start=tir.index(stmt.dtype.itemsize))
            self._copied[stmt.buffer_var] = size
            stmt = stmt.replace(extents=[self._loop.extent, *stmt.extents])
        return (yield from with_parts(stmt, self.visit))

    def _differs(self, root: Node) -> bool:
        used = (node.data if isinstance(node, Buffer) else node for node in walk(root))
        return any(
            x is self._loop.loop_var or x in self._copied for x in used if isinstance(x, Var)
        )

    def _in_turn(self, stmt: Stmt) -> Stmt:
        if not self._differs(stmt):
            return stmt
        turn = self._loop.loop_var.renamed()

        def own_copy(node: Node) -> Node | None:
            if isinstance(node, Buffer) and node.data in self._copied:
                count = self._copied[node.data] // node.dtype.itemsize
                return node.replace(elem_offset=node.elem_offset + turn * count)
            if isinstance(node, Var) and node in self._copied:
                raise UnsupportedError(f"virtual threads cannot take the pointer of {node.name}")
            return turn if node is self._loop.loop_var else None

        return For.over(turn, self._loop.extent, rewrite(stmt, own_copy), ForKind.UNROLLED)
