"""Replaces `break`, `continue` and `return` by flags, so that later steps see only plain loops."""

from __future__ import annotations

from treadle import tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import Op
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, find, rewrite, trampoline
from treadle.lowering.statements import walk_statements
from treadle.tir import Buffer, PrimExpr, PrimFunc, Stmt, builtin, op
from treadle.tir.intrinsics import INTRINSICS

_BREAK, _CONTINUE, _LEAVE = (
    Op.get(f"tir.{name}") for name in ("break_loop", "continue_loop", "thread_return")
)
_Flags = dict[Op, Buffer]
"""For each kind of jump, the flag that it raises."""


def with_result_parameter(func: PrimFunc) -> PrimFunc:
    """If the function returns a value, it stores that in a new last parameter, of rank 0."""
    dtypes = {call.dtype for call in find(tir.Call, func.body) if call.op is builtin.RET}
    if not dtypes:
        return func
    if len(dtypes) > 1:
        raise BadTypeError(f"a function returns values of one type, not of {sorted(dtypes)}")
    result = tir.decl_buffer([], dtypes.pop(), "result")

    def stored(stmt: Node) -> Stmt | None:
        match stmt:
            case tir.Evaluate(value=tir.Call(op=builtin.RET, args=[value])):
                leave = tir.Evaluate(INTRINSICS["thread_return"]())
                return tir.SeqStmt([tir.BufferStore(result, value, []), leave])
        return None

    zeroed = tir.BufferStore(result, tir.const(0, result.dtype), [])
    body = tir.sequence([zeroed, rewrite(func.body, stored)])
    return PrimFunc([*func.params, result], body, None, func.buffer_map, func.attrs)


def remove_jumps(body: Stmt) -> Stmt:
    if not any(_jump(stmt) for stmt in walk_statements(body)):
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
