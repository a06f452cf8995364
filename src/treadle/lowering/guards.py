"""Takes conditions out of inner loops.

A vector loop with a guard gets a second version, for when every lane passes, so that only a true
tail pays for masks. Then each condition rises past the loops that it does not depend on.
"""

from __future__ import annotations

from treadle import tir
from treadle.arith import Facts
from treadle.arith.facts import is_index, reads_state
from treadle.ir.traversal import rewrite, walk
from treadle.lowering.statements import guarded, rewrite_statements
from treadle.tir import For, ForKind, PrimExpr, Range, Stmt, Var, builtin, op


def hoist_guards(body: Stmt) -> Stmt:
    return rewrite_statements(body, _hoisted)


def separate_tails(body: Stmt) -> Stmt:
    return hoist_guards(rewrite_statements(body, before=_versioned))


def _versioned(node: Stmt) -> Stmt | None:
    """Give two versions of a nest of unrolled loops around a vector loop."""
    tile: dict[Var, Range] = {}
    inner = node
    while isinstance(inner, For) and inner.kind == ForKind.UNROLLED:
        tile[inner.loop_var], inner = inner.domain, inner.body
    if not (isinstance(inner, For) and inner.kind == ForKind.VECTORIZED):
        return None
    assert isinstance(node, For)
    tile[inner.loop_var] = inner.domain
    local = {
        part.loop_var if isinstance(part, For) else part.var
        for part in walk(inner.body)
        if isinstance(part, For | tir.LetStmt | tir.Let)
    }
    throughout = {}
    for condition in _conditions(inner.body):
        used = set(tir.variables(condition))
        if (
            inner.loop_var in used
            and used.isdisjoint(local)
            and (whole := _for_all(condition, tile)) is not None
        ):
            throughout[id(condition)] = whole
    if not throughout:
        return node
    full = rewrite(node, before=lambda part: tir.const(True) if id(part) in throughout else None)
    return tir.IfThenElse(op.all(*throughout.values()), full, node)


def _conditions(body: Stmt) -> list[PrimExpr]:
    found = []
    for node in walk(body):
        if isinstance(node, tir.IfThenElse):
            found += op.conjuncts(node.condition)
        elif isinstance(node, tir.Call) and node.op is builtin.IF_THEN_ELSE:
            found += op.conjuncts(node.args[0])
    return found


def _for_all(condition: PrimExpr, domains: dict[Var, Range]) -> PrimExpr | None:
    """A condition, free of the variables, under which a comparison holds for all their values."""
    if not isinstance(condition, tir.LT | tir.LE | tir.GT | tir.GE):
        return None
    if not is_index(condition.a) or reads_state(condition):
        return None
    span = Facts().relax(condition.b - condition.a, domains)
    if span is None:
        return None
    worst = span[isinstance(condition, tir.GT | tir.GE)]
    return type(condition)(tir.const(0, worst.dtype), worst)


def _hoisted(loop: Stmt) -> Stmt | None:
    if not (isinstance(loop, For) and isinstance(branch := loop.body, tir.IfThenElse)):
        return None
    steady: list[PrimExpr] = []
    varying: list[PrimExpr] = []
    for part in op.conjuncts(branch.condition):
        varies = loop.loop_var in set(tir.variables(part)) or reads_state(part) or _can_fail(part)
        (varying if varies else steady).append(part)
    if not steady and varying:
        return None
    inside = _again(loop, guarded(op.all(*varying), branch.then_case))
    if branch.else_case is None:
        return guarded(op.all(*steady), inside)
    return (
        None
        if varying
        else tir.IfThenElse(branch.condition, inside, _again(loop, branch.else_case))
    )


def _again(loop: For, body: Stmt) -> Stmt:
    """The loop around another body, which may itself be a branch that can rise."""
    changed = loop.replace(body=body)
    return _hoisted(changed) or changed


def _can_fail(condition: PrimExpr) -> bool:
    return any(builtin.is_call(part, builtin.CHECKED_INDEX) for part in walk(condition))
