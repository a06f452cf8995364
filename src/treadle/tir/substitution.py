"""Finding and replacing the variables and buffers of TensorIR."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.tir.buffer import Buffer
from treadle.tir.expr import PrimExpr, Var


def variables(*roots: Node) -> list[Var]:
    """The variables that occur, bound or free, in order. Buffers' own fields are not searched."""
    return find(Var, *roots)


def substitute(root: Node, replacements: Mapping[Any, PrimExpr | Buffer]) -> Any:
    """Replace variables by expressions, and buffers by buffers. Nothing is folded.

    A buffer whose data, shape, strides or offset use a replaced variable is rebuilt.
    """
    if not replacements:
        return root

    def replace(found: Node) -> Node | None:
        if isinstance(found, Var):
            return replacements.get(found)
        if isinstance(found, Buffer):
            return replacements.get(found) or found.map_children(inside_buffer)
        return None

    def inside_buffer(part: Node) -> Any:
        if isinstance(part, Var):
            return replacements.get(part, part)
        return part if part.is_atom else rewrite(part, before=replace)

    return rewrite(root, before=replace)
