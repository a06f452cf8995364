"""Simplifies indices and conditions where they stand, by the loops and branches around them.

Simplifying a flat index is what undoes a fused loop: `A[m // s * s + m % s]` becomes `A[m]`.
"""

from __future__ import annotations

from treadle import tir
from treadle.arith import Facts
from treadle.ir.traversal import Steps, trampoline
from treadle.lowering.statements import with_parts
from treadle.tir import IntImm, PrimExpr, Stmt
from treadle.tir.stmt import is_no_op, no_op


def simplify_statements(body: Stmt, facts: Facts) -> Stmt:
    return trampoline(_simplified(body, facts))


def _simplified(stmt: Stmt, facts: Facts) -> Steps[Stmt]:
    match stmt:
        case tir.BufferStore() | tir.Evaluate():
            return facts.simplify(stmt)  # type: ignore[no-any-return]
        case tir.For():
            loop = stmt.replace(min=facts.simplify(stmt.min), extent=facts.simplify(stmt.extent))
            body = yield _simplified(loop.body, facts.copy().bind(loop.loop_var, loop.domain))
            return body if is_no_op(body) else loop.replace(body=body)
        case tir.IfThenElse():
            return (yield from _branch(stmt, facts))
    own = PrimExpr, tir.BufferRegion
    stmt = stmt.map_children(lambda part: facts.simplify(part) if isinstance(part, own) else part)
    return (yield from with_parts(stmt, lambda part: _simplified(part, facts)))


def _branch(stmt: tir.IfThenElse, facts: Facts) -> Steps[Stmt]:
    condition = facts.simplify(stmt.condition)
    if isinstance(condition, IntImm):
        taken = stmt.then_case if condition else stmt.else_case
        return no_op() if taken is None else (yield _simplified(taken, facts))
    then_case = yield _simplified(stmt.then_case, facts.copy().assume(condition))
    if stmt.else_case is None:
        return tir.IfThenElse(condition, then_case)
    return tir.IfThenElse(condition, then_case, (yield _simplified(stmt.else_case, facts)))
