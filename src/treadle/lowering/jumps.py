"""Replaces `break`, `continue` and `return` by flags, so that later steps see only plain loops."""

from __future__ import annotations

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.expr import Op
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, trampoline
from treadle.lowering.statements import walk_statements
from treadle.tir import Buffer, PrimExpr, Stmt, op

_BREAK, _CONTINUE, _LEAVE = (
    Op.get(f"tir.{name}") for name in ("break_loop", "continue_loop", "thread_return")
)
_Flags = dict[Op, Buffer]
"""For each kind of jump, the flag that it raises."""


def has_jumps(body: Stmt) -> bool:
    return any(_jump(stmt) for stmt in walk_statements(body))


def remove_jumps(body: Stmt) -> Stmt:
    if not has_jumps(body):
        return body
    flags = {_LEAVE: _flag("left")}
    body, raised = trampoline(_without_jumps(body, flags))
    return _declared(flags[_LEAVE], body, raised)


def _jump(stmt: Node) -> Op | None:
    called = getattr(stmt.value, "op", None) if isinstance(stmt, tir.Evaluate) else None
    return called if called in (_BREAK, _CONTINUE, _LEAVE) else None


def _flag(name: str) -> Buffer:
    return tir.decl_buffer([1], "int32", name)


def _none_of(raised: list[Buffer]) -> PrimExpr:
    return op.all(*(op.equal(flag[0], 0) for flag in raised))


def _unless(raised: list[Buffer], stmt: Stmt) -> Stmt:
    return tir.IfThenElse(_none_of(raised), stmt) if raised else stmt


def _declared(flag: Buffer, body: Stmt, raised: list[Buffer]) -> Stmt:
    if flag not in raised:
        return body
    lowered = tir.sequence([flag.vstore(0, 0), body])
    return tir.Allocate(flag.data, flag.dtype, flag.shape, tir.const(True), lowered)


def _without_jumps(stmt: Stmt, flags: _Flags) -> Steps[tuple[Stmt, list[Buffer]]]:
    """The new statement, and the flags that may be up after it."""
    if (jump := _jump(stmt)) is not None:
        if jump not in flags:
            raise BadValueError(f"{jump.name} stands outside any loop")
        return flags[jump].vstore(0, 1), [flags[jump]]
    if isinstance(stmt, tir.For | tir.While):
        return (yield from _loop(stmt, flags))
    raised: list[Buffer] = []
    parts = []
    for child in stmt.children():
        if isinstance(child, Stmt):
            part, own = yield _without_jumps(child, flags)
            parts.append(_unless(raised, part) if isinstance(stmt, tir.SeqStmt) else part)
            raised = list(dict.fromkeys(raised + own))
    changed = iter(parts)
    return stmt.map_children(lambda c: next(changed) if isinstance(c, Stmt) else c), raised


def _loop(loop: tir.For | tir.While, flags: _Flags) -> Steps[tuple[Stmt, list[Buffer]]]:
    stop, skip = _flag("stopped"), _flag("skipping")
    body, raised = yield _without_jumps(loop.body, {**flags, _BREAK: stop, _CONTINUE: skip})
    if not raised:
        return loop.replace(body=body), []
    body, ending = _declared(skip, body, raised), [flag for flag in raised if flag is not skip]
    if isinstance(loop, tir.While):  # after a jump out, the condition is not evaluated again
        condition = op.if_then_else(_none_of(ending), loop.condition.astype("bool"), False)
        loop = loop.replace(condition=condition, body=body)
    else:
        loop = loop.replace(body=_unless(ending, body), kind=tir.ForKind.SERIAL)
    return _declared(stop, loop, raised), [flag for flag in ending if flag is not stop]
