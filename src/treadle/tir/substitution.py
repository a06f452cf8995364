"""Finding and replacing the variables and buffers of TensorIR."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.tir.buffer import Buffer
from treadle.tir.expr import PrimExpr, Var


def variables(*roots: Node) -> list[Var]:
    """The variables that occur, bound or free, in order. Buffers' own fields are not searched."""
    if len(roots) == 1 and roots[0].is_atom:
        return [roots[0]] if isinstance(roots[0], Var) else []
    return find(Var, *roots)


def substitute(root: Node, replacements: Mapping[Any, PrimExpr | Buffer]) -> Any:
    """Replace variables by expressions, and buffers by buffers. Nothing is folded.

    A buffer whose data, shape, strides or offset use a replaced variable is rebuilt.
    """
    if not replacements:
        return root
    if isinstance(root, PrimExpr) and root.is_atom:
        return replacements.get(root, root) if isinstance(root, Var) else root

    return rewrite(root, before=partial(_replaced, replacements))


def _replaced(replacements: Mapping[Any, PrimExpr | Buffer], found: Node) -> Node | None:
    if not found.is_atom:
        return None
    if isinstance(found, Var):
        return replacements.get(found)
    if isinstance(found, Buffer):
        return replacements.get(found) or found.map_children(partial(_in_buffer, replacements))
    return found


def _in_buffer(replacements: Mapping[Any, PrimExpr | Buffer], part: Node) -> Any:
    if isinstance(part, Var):
        return replacements.get(part, part)
    return part if part.is_atom else rewrite(part, before=partial(_replaced, replacements))
