"""Makes every thread of a block reach every barrier.

A branch that threads may take differently cannot hold one, so its condition moves inward, onto the
statements between the barriers.
"""

from __future__ import annotations

from collections.abc import Iterable

from treadle import tir
from treadle.arith.facts import negated, reads_state
from treadle.errors import UnsupportedError
from treadle.ir.traversal import Steps, find, trampoline
from treadle.lowering.gpu.intrinsics import has_barrier, is_barrier
from treadle.lowering.gpu.threads import LOCAL, is_in_block, rewrite_launches, scope_of
from treadle.lowering.statements import guarded, with_parts
from treadle.tir import For, PrimExpr, Stmt, Var, op


def converge_barriers(body: Stmt) -> Stmt:
    return rewrite_launches(body, lambda launch: trampoline(_Gate().visit(launch, tir.const(True))))


class _Gate:
    def __init__(self) -> None:
        self._varying: set[Var] = set()
        """The variables whose values may differ between the threads of a block."""

    def _varies(self, *values: PrimExpr) -> bool:
        loads = find(tir.BufferLoad, *values)
        return not self._varying.isdisjoint(tir.variables(*values)) or any(
            scope_of(load.buffer.data) == LOCAL for load in loads
        )

    def visit(self, stmt: Stmt, active: PrimExpr) -> Steps[Stmt]:
        """The statement for all threads, of which only the `active` do its work."""
        if is_barrier(stmt):
            return stmt
        if not has_barrier(stmt):
            return guarded(active, stmt)
        match stmt:
            case tir.IfThenElse() if self._varies(
                test := _if(active, stmt.condition.astype("bool"))
            ):
                return (yield from self._both_arms(stmt, active, test))
            case For() if is_in_block(stmt):
                self._varying.add(stmt.loop_var)
            case For():
                self._require_uniform([stmt.extent], f"the loop {stmt.loop_var.name}")
            case tir.While():
                self._require_uniform([active, stmt.condition], "a while loop")
            case tir.LetStmt():
                if reads_state(stmt.value):
                    stmt = stmt.replace(value=_if(active, stmt.value))
                if self._varies(stmt.value):
                    self._varying.add(stmt.var)
            case tir.AssertStmt():
                stmt = stmt.replace(condition=op.if_then_else(active, stmt.condition, True))
        return (yield from with_parts(stmt, lambda part: self.visit(part, active)))

    def _both_arms(self, branch: tir.IfThenElse, active: PrimExpr, test: PrimExpr) -> Steps[Stmt]:
        if not reads_state(branch.condition) and not self._varies(branch.condition):
            return (yield from with_parts(branch, lambda part: self.visit(part, active)))
        # The arms may change what the condition reads.
        taken = Var("taken", "bool") if reads_state(test) else branch.condition.astype("bool")
        self._varying.update([taken] if isinstance(taken, Var) else [])
        arms = [(yield self.visit(branch.then_case, op.all(active, taken)))]
        if branch.else_case is not None:
            arms.append((yield self.visit(branch.else_case, op.all(active, negated(taken)))))
        body = tir.sequence(arms)
        return tir.LetStmt(taken, test, body) if reads_state(test) else body  # type: ignore[arg-type]

    def _require_uniform(self, values: Iterable[PrimExpr], what: str) -> None:
        if self._varies(*values):
            raise UnsupportedError(
                f"threads must wait for each other inside {what}, but may not all run it equally "
                "often: give it one extent for the whole block"
            )


def _if(active: PrimExpr, value: PrimExpr) -> PrimExpr:
    return op.if_then_else(active, value, tir.const(0, value.dtype))
