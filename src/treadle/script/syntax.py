"""What the printer and the parser must agree on, stated once."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from treadle import tir
from treadle.ir.traversal import walk
from treadle.tir import op


class Precedence(IntEnum):
    """How tightly Python binds the outermost operator of some text."""

    OR = 1
    AND = 2
    NOT = 3
    COMPARISON = 4
    SUM = 5
    PRODUCT = 6
    ATOM = 7


@dataclass(frozen=True)
class Infix:
    """A Python operator that stands for a node of TensorIR, unless `build` folds it away."""

    kind: type[tir.BinaryOpExpr]
    symbol: str
    token: type[ast.AST]
    precedence: Precedence
    build: Callable[[Any, Any], tir.PrimExpr]


def _literal_beside(value: Any, other: Any) -> Any:
    """Give a Python number the type of the expression that it is compared with, if it fits."""
    if type(value) not in (int, float) or type(other) in (int, float):
        return value
    dtype = tir.convert(other).dtype.scalar
    fits = dtype.is_int and type(value) is int and dtype.limits[0] <= value <= dtype.limits[1]
    return tir.const(value, dtype) if fits or dtype.is_float else value


def _comparison(
    kind: type[tir.CmpExpr], symbol: str, token: type[ast.AST], compare: Callable[..., tir.PrimExpr]
) -> Infix:
    def build(a: Any, b: Any) -> tir.PrimExpr:
        return compare(_literal_beside(a, b), _literal_beside(b, a))

    return Infix(kind, symbol, token, Precedence.COMPARISON, build)


def _connective(
    kind: type[tir.BinaryOpExpr], lanewise: Callable[..., tir.PrimExpr]
) -> Callable[[Any, Any], tir.PrimExpr]:
    def build(lhs: Any, rhs: Any) -> tir.PrimExpr:
        a, b = op.promoted(lhs, rhs)
        return kind(a, b) if a.dtype.lanes == 1 else lanewise(a, b)

    return build


INFIXES = (
    Infix(tir.Or, "or", ast.Or, Precedence.OR, _connective(tir.Or, op.bitwise_or)),
    Infix(tir.And, "and", ast.And, Precedence.AND, _connective(tir.And, op.bitwise_and)),
    _comparison(tir.EQ, "==", ast.Eq, op.equal),
    _comparison(tir.NE, "!=", ast.NotEq, op.not_equal),
    _comparison(tir.LT, "<", ast.Lt, op.less),
    _comparison(tir.LE, "<=", ast.LtE, op.less_equal),
    _comparison(tir.GT, ">", ast.Gt, op.greater),
    _comparison(tir.GE, ">=", ast.GtE, op.greater_equal),
    Infix(tir.Add, "+", ast.Add, Precedence.SUM, op.add),
    Infix(tir.Sub, "-", ast.Sub, Precedence.SUM, op.subtract),
    Infix(tir.Mul, "*", ast.Mult, Precedence.PRODUCT, op.multiply),
    Infix(tir.Div, "/", ast.Div, Precedence.PRODUCT, op.true_divide),
    Infix(tir.FloorDiv, "//", ast.FloorDiv, Precedence.PRODUCT, op.floordiv),
    Infix(tir.FloorMod, "%", ast.Mod, Precedence.PRODUCT, op.floormod),
)

LOOP_NAMES = {
    tir.ForKind.SERIAL: "serial",
    tir.ForKind.PARALLEL: "parallel",
    tir.ForKind.VECTORIZED: "vectorized",
    tir.ForKind.UNROLLED: "unroll",
    tir.ForKind.THREAD_BINDING: "thread_binding",
}

AXIS_NAMES = {
    tir.IterVar.DataPar: "spatial",
    tir.IterVar.CommReduce: "reduce",
    tir.IterVar.Ordered: "scan",
    tir.IterVar.Opaque: "opaque",
}
AXIS_LETTERS = {tir.IterVar.DataPar: "S", tir.IterVar.CommReduce: "R"}

ITER_TYPE_NAMES = (
    *("DataPar", "ThreadIndex", "CommReduce", "Ordered", "DimInfo"),
    *("Unrolled", "Vectorized", "Parallelized", "Tensorized"),
)
"""The name of each `IterVar.iter_type`, in the order of their numbers."""


def launch_key(thread_tag: str) -> str:
    """The key of the attribute that launches a thread."""
    return "virtual_thread" if thread_tag in ("vthread", "cthread") else "thread_extent"


def needs_root(body: tir.Stmt, allocations: Sequence[tir.Buffer]) -> bool:
    """Whether a function's body, as it is written, goes inside an implicit root block."""
    if allocations or isinstance(body, tir.BlockRealize):
        return bool(allocations or body.block.iter_vars)  # type: ignore[attr-defined]
    statements = walk(body, enter=lambda node: isinstance(node, tir.Stmt))
    return any(isinstance(stmt, tir.BlockRealize) for stmt in statements)
