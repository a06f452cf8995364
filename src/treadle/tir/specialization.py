"""Copies of a PrimFunc: with some parameters fixed, or with all that it defines made anew."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import find, rewrite
from treadle.tir import expr as ex
from treadle.tir import op
from treadle.tir.buffer import Buffer
from treadle.tir.expr import PrimExpr, Var, convert
from treadle.tir.function import PrimFunc
from treadle.tir.stmt import DeclBuffer, LetStmt
from treadle.tir.substitution import substitute, variables


def renew_defs(func: PrimFunc) -> PrimFunc:
    """An equal function that shares no variable and no buffer with this one."""
    fields = [part for buffer in find(Buffer, func) for part in buffer.children()]
    renewed: PrimFunc = substitute(func, {v: v.renamed() for v in variables(func, *fields)})
    return renewed


def specialize(func: PrimFunc, param_map: Mapping[Var, Any]) -> PrimFunc:
    """Fix scalar parameters to values, and buffer parameters to the layouts of given buffers.

    A scalar parameter that is fixed leaves the signature. Constants are folded.
    """
    values: dict[Var, PrimExpr] = {}
    for param, given in param_map.items():
        if not any(param is own for own in func.params):
            raise BadValueError(f"{param} is not a parameter of the function")
        if isinstance(given, Buffer) != (param in func.buffer_map):
            expected = "a Buffer" if param in func.buffer_map else "an expression"
            raise BadTypeError(f"{param.name} takes {expected}, not {type(given).__name__}")
        if isinstance(given, Buffer):
            _match_buffer(func.buffer_map[param], given, values)
        else:
            _match(param, convert(given), values)
    if not values:
        return func

    # A buffer's data has to be a variable, so any other pointer gets a name where it is declared.
    pointers = {v: x for v, x in values.items() if v.dtype.is_handle and not isinstance(x, Var)}
    params = [param for param in func.params if param not in values]
    values = {var: value for var, value in values.items() if var not in pointers}
    undeclared = dict(pointers)

    def replaced(part: Node) -> Node | None:
        if isinstance(part, Buffer):
            return part.map_children(apply)
        return values.get(part) if isinstance(part, Var) else None

    def finished(part: Node) -> Node | None:
        if isinstance(part, DeclBuffer) and undeclared.pop(part.buffer.data, None) is not None:
            return LetStmt(part.buffer.data, pointers[part.buffer.data], part)
        return _folded(part)

    def apply(root: Node) -> Any:
        return rewrite(root, finished, before=replaced)

    result: PrimFunc = apply(func.replace(params=params))
    for pointer, value in undeclared.items():
        result = result.with_body(LetStmt(pointer, value, result.body))
    return result


def _folded(part: Node) -> Node | None:
    if isinstance(part, ex.Cast) and isinstance(part.value, ex.IntImm):
        return op.cast(part.value, part.dtype)
    fold = op.FOLDERS.get(type(part))
    return None if fold is None else fold(*part.children())


def _match(own: PrimExpr, given: PrimExpr, values: dict[Var, PrimExpr]) -> None:
    if isinstance(given, ex.IntImm | ex.FloatImm):
        given = op.cast(given, own.dtype)
    if isinstance(own, Var) and own.dtype is given.dtype:
        own = values.setdefault(own, given)
    if not structural_equal(own, given):
        raise BadValueError(f"cannot specialize {own} ({own.dtype}) to {given} ({given.dtype})")


def _match_buffer(own: Buffer, given: Buffer, values: dict[Var, PrimExpr]) -> None:
    layouts = [(b.dtype, len(b.shape), len(b.strides)) for b in (own, given)]
    if layouts[0] != layouts[1]:
        raise BadValueError(
            f"the buffer {own.name} has the dtype, rank and number of strides {layouts[0]}, "
            f"not {layouts[1]}"
        )
    for ours, theirs in zip(own.children(), given.children(), strict=True):
        _match(convert(ours), convert(theirs), values)
