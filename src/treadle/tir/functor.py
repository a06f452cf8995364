"""Visits and rewrites with a callback, as TVM's `stmt_functor` has them.

Unlike those of `ir.traversal`, they see only statements and expressions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from treadle.ir.node import Node
from treadle.ir.traversal import postorder, rewrite, walk
from treadle.tir.expr import PrimExpr
from treadle.tir.stmt import Stmt


def post_order_visit(stmt: Node, fvisit: Callable[[Any], Any]) -> None:
    """Call `fvisit` on each distinct statement and expression, children first."""
    for part in postorder(stmt):
        if isinstance(part, Stmt | PrimExpr):
            fvisit(part)


def pre_order_visit(stmt: Node, fvisit: Callable[[Any], bool]) -> None:
    """Call `fvisit` on each, parents first. Where it returns false, the children are skipped."""
    skipped: set[int] = set()
    for part in walk(stmt, enter=lambda parent: id(parent) not in skipped):
        if isinstance(part, Stmt | PrimExpr) and not fvisit(part):
            skipped.add(id(part))


def ir_transform(
    stmt: Node,
    preorder: Callable[[Any], Any] | None,
    postorder: Callable[[Any], Any] | None,
    only_enable: Iterable[str] | None = None,
) -> Any:
    """`ir.rewrite`, on statements and expressions with the given type keys, such as "tir.For"."""
    keys = None if only_enable is None else set(only_enable)

    def limited(callback: Callable[[Any], Any] | None) -> Callable[[Node], Any]:
        def call(part: Node) -> Any:
            wanted = isinstance(part, Stmt | PrimExpr) and (keys is None or part.type_key in keys)
            return callback(part) if callback and wanted else None

        return call

    return rewrite(stmt, limited(postorder), before=limited(preorder))
