"""Makes every buffer one-dimensional, and simplifies indices and conditions where they stand.

Simplifying the flat index is what undoes a fused loop: `A[m // s, m % s]` becomes `A[m]`.
"""

from __future__ import annotations

from typing import Any

from treadle import tir
from treadle.arith import Facts
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, rewrite, trampoline
from treadle.lowering.blocks import flat_offset
from treadle.lowering.checking import split_checks, with_checks
from treadle.tir import Buffer, IntImm, Stmt, builtin
from treadle.tir.stmt import is_no_op, no_op


def flatten_buffers(body: Stmt, facts: Facts) -> Stmt:
    return trampoline(_Flattener().stmt(body, facts))


class _Flattener:
    def __init__(self) -> None:
        self._flat: dict[Buffer, Buffer] = {}

    def _access(self, node: Node) -> Node | None:
        if isinstance(node, tir.Call) and node.op is builtin.LIKELY:
            return node.args[0]
        if not isinstance(node, tir.BufferLoad | tir.BufferStore):
            return None
        buffer = node.buffer
        if buffer not in self._flat:
            size = flat_offset(buffer, [extent - 1 for extent in buffer.shape]) + 1
            self._flat[buffer] = buffer.replace(
                shape=[size], strides=(), elem_offset=tir.index(0), axis_separators=()
            )
        last, checks = split_checks(node.indices[-1]) if node.indices else (None, ())
        if isinstance(last, tir.Ramp):  # it stays one, so that the access is known to be dense
            step = last.stride * buffer.strides[-1] if buffer.strides else last.stride
            base = flat_offset(buffer, [*node.indices[:-1], last.base])
            offset: tir.PrimExpr = tir.Ramp(base, step, last.lanes)
        else:
            offset = flat_offset(buffer, [] if last is None else [*node.indices[:-1], last])
        return node.replace(buffer=self._flat[buffer], indices=[with_checks(offset, checks)])

    def plain(self, node: Node, facts: Facts) -> Any:
        """Rewrite something that holds no statement."""
        return facts.simplify(rewrite(node, self._access))

    def stmt(self, stmt: Stmt, facts: Facts) -> Steps[Stmt]:
        match stmt:
            case tir.BufferStore() | tir.Evaluate():
                return self.plain(stmt, facts)  # type: ignore[no-any-return]
            case tir.DeclBuffer():
                return (yield self.stmt(stmt.body, facts))  # type: ignore[no-any-return]
            case tir.For():
                loop = stmt.replace(extent=self.plain(stmt.extent, facts))
                body = yield self.stmt(loop.body, facts.copy().bind(loop.loop_var, loop.domain))
                return body if is_no_op(body) else loop.replace(body=body)
            case tir.IfThenElse():
                return (yield from self._branch(stmt, facts))
        parts = {}
        for child in stmt.children():
            if isinstance(child, Stmt):
                parts[id(child)] = yield self.stmt(child, facts)
            else:
                parts[id(child)] = self.plain(child, facts)
        return stmt.map_children(lambda child: parts[id(child)])

    def _branch(self, stmt: tir.IfThenElse, facts: Facts) -> Steps[Stmt]:
        condition = self.plain(stmt.condition, facts)
        if isinstance(condition, IntImm):
            taken = stmt.then_case if condition else stmt.else_case
            return no_op() if taken is None else (yield self.stmt(taken, facts))
        then_case = yield self.stmt(stmt.then_case, facts.copy().assume(condition))
        if stmt.else_case is None:
            return tir.IfThenElse(condition, then_case)
        return tir.IfThenElse(condition, then_case, (yield self.stmt(stmt.else_case, facts)))
