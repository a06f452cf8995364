"""The statements by which host code asks for work on a device: see `runtime.gpu.program`."""

from __future__ import annotations

from treadle import tir
from treadle.dtype import HANDLE, VOID
from treadle.runtime.gpu.program import RELEASE
from treadle.tir import ExprLike, Stmt, Var
from treadle.tir.intrinsics import INTRINSICS


def request(name: str, *arguments: ExprLike | str) -> Stmt:
    return tir.Evaluate(INTRINSICS["call_packed"](name, *arguments, dtype=VOID))


def holding(pointer: Var, body: Stmt, name: str, *arguments: ExprLike | str) -> Stmt:
    """The body, while `pointer` is the memory that a request allocates."""
    memory = INTRINSICS["call_packed"](name, *arguments, dtype=HANDLE)
    return tir.LetStmt(pointer, memory, tir.sequence([body, request(RELEASE)]))
