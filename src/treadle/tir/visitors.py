"""Classes to inherit from, to visit or to rewrite TensorIR one kind of node at a time.

A subclass overrides `visit_for_`, `visit_buffer_load_` and so on: each class of statement and of
expression has a method. The inherited one goes on to the node's parts. A variable is visited at
each use, and not where it is defined.
"""

from __future__ import annotations

import re
from typing import Any, TypeVar

from treadle.errors import BadTypeError
from treadle.ir.node import NODE_TYPES, Node
from treadle.ir.traversal import Steps, trampoline
from treadle.tir.expr import ExprLike, PrimExpr, Var, convert
from treadle.tir.iteration import CommReducer
from treadle.tir.stmt import Stmt

F = TypeVar("F", bound=type["_Functor"])

_METHODS: dict[type, str] = {
    kind: f"visit_{re.sub('(?<=[a-z])(?=[A-Z])', '_', kind.__name__).lower()}_"
    for key, kind in NODE_TYPES.items()
    if key.startswith("tir.") and issubclass(kind, Stmt | PrimExpr)
}


class _Functor:
    def visit_stmt(self, stmt: Stmt) -> Any:
        if not isinstance(stmt, Stmt):
            raise BadTypeError(f"visit_stmt takes a statement, not {type(stmt).__name__}")
        return getattr(self, _METHODS[type(stmt)])(stmt)

    def visit_expr(self, expr: ExprLike) -> Any:
        given = convert(expr)
        return getattr(self, _METHODS[type(given)])(given)

    def visit_size_var_(self, op: Var) -> Any:
        return self.visit_var_(op)  # type: ignore[attr-defined]

    def _visit_parts(self, op: Node) -> Any:
        return trampoline(self._parts(op))

    def _parts(self, op: Node) -> Steps[Node]:
        """Only what a subclass overrides becomes a call, and so takes up Python's stack."""
        if op.is_atom or isinstance(op, CommReducer):
            return op
        defined = next((v for _, v, binds in op.compared() if binds and isinstance(v, Var)), None)
        results = []
        for part in op.children():
            if part is defined:
                results.append(part)
                defined = None
            elif self._is_wanted(part):
                visit: Any = self.visit_stmt if isinstance(part, Stmt) else self.visit_expr
                results.append(visit(part))
            else:
                results.append((yield self._parts(part)))
        return self._joined(op, results)

    def _is_wanted(self, part: Node) -> bool:
        if type(part) not in _METHODS:
            return False
        names = _METHODS[type(part)], "visit_stmt" if isinstance(part, Stmt) else "visit_expr"
        is_overridden = (getattr(type(self), n) is not getattr(_Functor, n) for n in names)
        return part.is_atom or any(is_overridden)

    def _joined(self, op: Node, results: list[Any]) -> Node:
        return op


for _name in set(_METHODS.values()) - set(vars(_Functor)):
    setattr(_Functor, _name, _Functor._visit_parts)


class PyStmtExprVisitor(_Functor):
    """Visits statements and expressions, parents first. What its methods return is ignored."""


class PyStmtExprMutator(_Functor):
    """Each method returns what replaces its node. What does not change stays the same object."""

    def _joined(self, op: Node, results: list[Any]) -> Node:
        for part, result in zip(op.children(), results, strict=True):
            if result is None:
                raise BadTypeError(f"{_METHODS[type(part)]} of a mutator must return a node")
        remaining = iter(results)
        return op.map_children(lambda part: next(remaining))


def functor(cls: F) -> F:
    """`@visitor` and `@mutator`, which have nothing to add to the base classes."""
    if not (isinstance(cls, type) and issubclass(cls, _Functor)):
        raise BadTypeError("this decorates a subclass of PyStmtExprVisitor or PyStmtExprMutator")
    return cls
