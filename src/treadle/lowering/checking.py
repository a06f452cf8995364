"""Checking mode: each access is checked along each axis, and scratch memory starts as NaN.

A check rides on its access's last index, as `bounded(index, message, position, extent, ...)`. So it
follows the access through flattening and vectorisation, runs under the access's own mask, and
changes no decision that those steps make: the code that is checked is the code that would run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.dtype import HANDLE
from treadle.ir.node import Node
from treadle.ir.transform import PassContext
from treadle.ir.traversal import rewrite
from treadle.tir import PrimExpr, Stmt, builtin

is_checking = PassContext.declare_option("tir.instrument_bound_checkers", False)

_Access = tir.BufferLoad | tir.BufferStore

_POISON = 0xFF
"""In every byte, this makes a NaN of any float type, and -1 of a signed integer."""


def split_checks(index: PrimExpr) -> tuple[PrimExpr, Sequence[PrimExpr]]:
    """An index, and the checks that ride on it: a message, a position and an extent for each."""
    if isinstance(index, tir.Call) and index.op is builtin.BOUNDED:
        return index.args[0], index.args[1:]
    return index, ()


def with_checks(index: PrimExpr, checks: Sequence[PrimExpr]) -> PrimExpr:
    return tir.Call(index.dtype, builtin.BOUNDED, [index, *checks]) if checks else index


def checked(access: _Access, declared: _Access | None = None) -> _Access:
    """The access, checked against its buffer; or against that of the access that it stands for."""
    if not access.indices:
        return access
    subject = access if declared is None else declared
    (last, earlier), name = split_checks(access.indices[-1]), subject.buffer.name.replace("%", "%%")
    part = "the part in use of " if earlier else ""
    checks = list(earlier)
    for axis, extent in enumerate(subject.buffer.shape):
        message = f"index %d is out of bounds for axis {axis} of {part}{name}, whose extent is %d"
        checks += [tir.StringImm(message), split_checks(subject.indices[axis])[0], extent]
    return access.replace(indices=[*access.indices[:-1], with_checks(last, checks)])


def add_checks(body: Stmt) -> Stmt:
    def change(node: Node) -> Node | None:
        if isinstance(node, _Access):
            return checked(node)
        if isinstance(node, tir.Evaluate) and builtin.is_call(node.value, builtin.PREFETCH):
            return tir.sequence([])  # it may name any address
        return _poisoned(node) if isinstance(node, tir.Allocate) else None

    return rewrite(body, change)  # type: ignore[no-any-return]


def poison(pointer: PrimExpr, size: PrimExpr) -> Stmt:
    return tir.Evaluate(builtin.call_extern(HANDLE, "memset", pointer, _POISON, size))


def is_poison(stmt: Stmt) -> bool:
    match stmt:
        case tir.Evaluate(value=tir.Call(args=[tir.StringImm(value="memset"), _, fill, _])):
            return isinstance(fill, tir.IntImm) and fill.value == _POISON
    return False


def _poisoned(allocation: tir.Allocate) -> Stmt:
    extents = (tir.op.maximum(extent, 0) for extent in allocation.extents)
    size = math.prod(extents, start=tir.index(allocation.dtype.itemsize))
    fill = poison(allocation.buffer_var, size)
    return allocation.replace(body=tir.sequence([fill, allocation.body]))
