"""Makes each loop count from zero in steps of one, with a variable of its own.

A loop of one iteration becomes its body.
"""

from __future__ import annotations

from treadle import tir
from treadle.arith.facts import reads_state
from treadle.ir.traversal import Steps, trampoline
from treadle.lowering.statements import with_parts
from treadle.tir import For, IntImm, PrimExpr, Stmt, Var, op


def canonicalize_loops(body: Stmt) -> Stmt:
    seen: set[Var] = set()
    values: dict[Var, PrimExpr] = {}

    def visit(stmt: Stmt) -> Steps[Stmt]:
        if not isinstance(stmt, For):
            return (yield from with_parts(stmt, visit))
        old, body = stmt.loop_var, stmt.body
        if old in seen:
            old = old.renamed()
            body = tir.substitute(body, {stmt.loop_var: old})
        seen.add(old)
        extent, step = trip_count(stmt), tir.const(1, old.dtype) if stmt.step is None else stmt.step
        once = extent == 1 and stmt.thread_binding is None
        if stmt.min == 0 and stmt.step is None and not once:
            return stmt.replace(loop_var=old, body=(yield visit(body)))
        # The start and the step are evaluated once: the body may change what they read.
        pinned = [(Var("first", e.dtype) if reads_state(e) else e, e) for e in (stmt.min, step)]
        var, ((start, _), (step, _)) = Var(old.name, old.dtype), pinned
        values[old] = tir.substitute(start if once else var * step + start, values)
        result: Stmt = yield visit(body)
        if not once:
            zero = tir.const(0, var.dtype)
            result = stmt.replace(loop_var=var, min=zero, extent=extent, step=None, body=result)
        for name, value in pinned:
            result = result if name is value else tir.LetStmt(name, value, result)  # type: ignore[arg-type]
        return result

    return tir.substitute(trampoline(visit(body)), values)  # type: ignore[no-any-return]


def trip_count(loop: For) -> PrimExpr:
    """As Python's `range` counts, except that it may be negative. A step of zero gives none."""
    if loop.step is None:
        return loop.extent
    if isinstance(loop.step, IntImm) and loop.step.value > 0:
        return op.ceildiv(loop.extent, loop.step)
    return -(-loop.extent // loop.step)
