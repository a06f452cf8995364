"""Keeps a tensor's integers apart from index arithmetic, which takes integers to be unbounded.

Wherever arithmetic on variables may overflow or divide by zero, it goes into `T.wrapping`. No
simplifier looks through that, and every back end computes what is in it modulo the word. A sum of
products stays in one piece, since no rearranging changes it modulo the word.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from treadle import tir
from treadle.arith.bounds import Bounds, operands, subtract, transfer
from treadle.arith.facts import is_index
from treadle.ir.node import Node
from treadle.ir.traversal import find, postorder, rewrite, walk
from treadle.tir import PrimExpr, Var, builtin

_RING = tir.Add, tir.Sub, tir.Mul
_DIVISIONS = tir.Div, tir.Mod, tir.FloorDiv, tir.FloorMod
_ORDERINGS = tir.Min, tir.Max, tir.CmpExpr
_LOADS = tir.BufferLoad, tir.ProducerLoad
_LONGEST = 1 << 48
"""No tensor has an extent beyond this, and no loop gets so far."""
_ROOM = 1 << 16
"""What an int32 extent leaves for being rounded up to whole tiles."""


class _Known(NamedTuple):
    bounds: Bounds
    """In unbounded arithmetic, from operands that have wrapped around where they are protected."""
    is_loaded: bool = False
    """Whether a load is part of it, so that it is no index arithmetic anyway."""
    divisor: float = 1
    """The most that its nested divisions could be merged into."""


class Ranges:
    """The values that integer variables can take. One that is not declared can take any."""

    def __init__(self, extents: Iterable[PrimExpr] = (), longest: int = _LONGEST) -> None:
        self._longest = longest
        self._variables = {x: Bounds(0, self._most(x)) for x in extents if isinstance(x, Var)}
        self._found: dict[int, tuple[PrimExpr, _Known]] = {}

    def declare(self, var: Var, first: PrimExpr, count: PrimExpr | None = None) -> None:
        """A variable that is `first`, or that runs over `count` values from there."""
        if not is_index(var):
            return
        low, high, *_ = self.held(first)
        if count is not None:
            high += max(min(self._of(count).bounds.high, self._most(var)) - 1, 0)
        span = Bounds(low, min(high, var.dtype.limits[1]))
        if var in self._variables:  # two loops may share a variable
            span = Bounds(*(span | self._variables[var])[:2])
            self._found.clear()
        self._variables[var] = span

    def protected(self, value: PrimExpr) -> PrimExpr:
        """The same value, which simplifying cannot change. The indices of its loads stay free."""
        return self._sealed(rewrite(value, self._step, before=_as_it_is))

    def overflows(self, value: PrimExpr) -> bool:
        """Whether any part of it may."""
        return any(map(self._may_wrap, find(PrimExpr, value)))

    def _step(self, node: Node) -> Node | None:
        if not isinstance(node, PrimExpr) or node.is_atom or _is_wrapping(node):
            return None
        if isinstance(node, _RING) and not self._of(node).is_loaded:
            return None
        if not (isinstance(node, tir.BinaryOpExpr) and is_index(node.a) and self._is_unsafe(node)):
            return node.map_children(lambda x: self._sealed(x) if isinstance(x, PrimExpr) else x)
        hidden = node.map_children(self._hidden)
        return builtin.wrapping(hidden) if isinstance(node, _DIVISIONS) else hidden

    def _is_unsafe(self, node: tir.BinaryOpExpr) -> bool:
        """Whether its canonical form may overflow where it does not, or it may divide by zero."""
        a, b = self.held(node.a), self.held(node.b)
        if isinstance(node, _DIVISIONS):
            reach = max(-a.low, a.high) + self._of(node).divisor
            return b.low <= 0 <= b.high or reach > node.dtype.limits[1]
        gaps = subtract(a, b), subtract(b, a)
        return isinstance(node, _ORDERINGS) and not all(_fits(gap, node.a) for gap in gaps)

    def _sealed(self, expr: PrimExpr) -> PrimExpr:
        return self._hidden(expr) if self._may_wrap(expr) else expr

    def _hidden(self, expr: PrimExpr) -> PrimExpr:
        return expr if _is_wrapping(expr) or self._of(expr).is_loaded else builtin.wrapping(expr)

    def _may_wrap(self, expr: PrimExpr) -> bool:
        return is_index(expr) and not _fits(self._of(expr).bounds, expr)

    def held(self, expr: PrimExpr) -> Bounds:
        """The values that it can have, once it has wrapped around."""
        return Bounds(*expr.dtype.limits) if self._may_wrap(expr) else self._of(expr).bounds

    def _most(self, var: PrimExpr) -> int:
        return min(self._longest, var.dtype.limits[1] - _ROOM * is_index(var))

    def _of(self, root: PrimExpr) -> _Known:
        def is_new(node: Node) -> bool:
            return id(node) not in self._found and not isinstance(node, _LOADS)

        if id(root) not in self._found:
            for node in postorder(root, is_new):
                if isinstance(node, PrimExpr) and id(node) not in self._found:
                    self._found[id(node)] = node, self._from_operands(node)
        return self._found[id(root)][1]

    def _from_operands(self, node: PrimExpr) -> _Known:
        anything = Bounds(*node.dtype.limits) if node.dtype.is_int else Bounds()
        if isinstance(node, _LOADS):
            return _Known(anything, is_loaded=True)
        if isinstance(node, Var) and node in self._variables:
            return _Known(self._variables[node])
        parts = [self._of(part) for part in operands(node)]
        is_loaded = any(part.is_loaded for part in parts)
        if not node.dtype.is_int or isinstance(node, tir.Let | tir.Call):
            return _Known(anything, is_loaded)
        divisor = max((part.divisor for part in parts), default=1)
        if isinstance(node, _RING):
            return _Known(transfer(node, [part.bounds for part in parts]), is_loaded, divisor)
        given = list(map(self.held, operands(node)))
        low, high, *_ = transfer(node, given)
        if isinstance(node, _DIVISIONS):
            divisor *= max(-given[1].low, given[1].high)
            if given[1].low <= 0 <= given[1].high or high > anything.high:
                low, high, *_ = anything
        return _Known(Bounds(max(low, anything.low), min(high, anything.high)), is_loaded, divisor)


def kept_as_data(value: PrimExpr, buffer: tir.Buffer, reader: tir.Stmt) -> PrimExpr:
    """`value`, fit to replace a statement's loads from `buffer`, even those within an index."""
    indices = [index for access in accesses(reader) for index in access.indices]
    indices += [x for realize in find(tir.BlockRealize, reader) for x in realize.iter_values]
    if all(load.buffer is not buffer for load in find(tir.BufferLoad, *indices)):
        return value
    ranges = Ranges()
    return ranges._hidden(ranges.protected(value)) if is_index(value) else ranges.protected(value)


def accesses(body: tir.Stmt) -> list[tir.BufferLoad | tir.BufferStore]:
    return [node for node in walk(body) if isinstance(node, tir.BufferLoad | tir.BufferStore)]


def unprotected(node: Node) -> Any:
    """For use as an index or an extent."""
    return rewrite(node, lambda x: x.args[0] if _is_wrapping(x) else None)


def _as_it_is(node: Node) -> Node | None:
    return node if isinstance(node, _LOADS) else None


def _is_wrapping(node: Node) -> bool:
    return builtin.is_call(node, builtin.WRAPPING)


def _fits(bounds: Bounds, like: PrimExpr) -> bool:
    return bounds.within(Bounds(*like.dtype.limits))
