"""Gives all the axes of a kernel one integer type.

`T.grid(n, 128)` with an int64 `n` has loops of two types. Fusing them leaves a narrowing cast in
the indices, which may wrap around, so no later step could be proved legal.
"""

from __future__ import annotations

from typing import Any

from treadle import tir
from treadle.arith.facts import is_index, reads_state
from treadle.dtype import INT32, INT64
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.tir import PrimExpr, PrimFunc, Var, op

_ARITHMETIC = tir.Add, tir.Sub, tir.Mul, tir.FloorDiv, tir.FloorMod, tir.Min, tir.Max


def with_one_index_type(func: PrimFunc) -> PrimFunc:
    """Widen the int32 axes of a row of blocks that has int64 ones too. Values keep their types."""
    assert isinstance(func.body, tir.BlockRealize)
    if {loop.loop_var.dtype for loop in find(tir.For, func.body)} != {INT32, INT64}:
        return func
    root = func.body.block
    nests = list(map(widened, tir.statements(root.body)))
    return func.replace(body=func.body.replace(block=root.replace(body=tir.sequence(nests))))


def widened(nest: tir.Stmt) -> tir.Stmt:
    """Plain loops around a block, with int64 axes."""
    return _Widener().nest(nest)


class _Widener:
    def __init__(self) -> None:
        self._narrowed: dict[Var, PrimExpr] = {}
        """For each old variable, its successor cast to the old type."""
        self._fresh: set[Var] = set()

    def nest(self, stmt: tir.Stmt) -> tir.Stmt:
        if isinstance(stmt, tir.For):
            domain = self._range(self._renamed(stmt.domain))
            var = self._successor(stmt.loop_var)
            body = self.nest(stmt.body)
            return stmt.replace(loop_var=var, min=domain.min, extent=domain.extent, body=body)
        assert isinstance(stmt, tir.BlockRealize)
        axes = [
            axis.replace(dom=self._range(self._renamed(axis.domain)), var=self._successor(axis.var))
            for axis in stmt.block.iter_vars
        ]
        block = rewrite(self._renamed(stmt.block.replace(iter_vars=[])), self._access)
        values = [self._index(self._renamed(value)) for value in stmt.iter_values]
        return stmt.replace(iter_values=values, block=block.replace(iter_vars=axes))

    def _renamed(self, node: Node) -> Any:
        return tir.substitute(node, self._narrowed)

    def _successor(self, var: Var) -> Var:
        if var.dtype is INT64:
            return var
        self._fresh.add(wide := Var(var.name, INT64))
        self._narrowed[var] = tir.Cast(var.dtype, wide)
        return wide

    def _access(self, node: Node) -> Node | None:
        if isinstance(node, tir.BufferLoad | tir.BufferStore):
            return node.replace(indices=list(map(self._index, node.indices)))
        match node:  # the digits of an axis, by which packed integers are shifted
            case tir.FloorMod(a=tir.Cast(value=var), b=tir.IntImm(value=n)) if var in self._fresh:
                return (var % n).astype(node.dtype)
        if isinstance(node, tir.BufferRegion):
            return node.replace(region=list(map(self._range, node.region)))
        return None

    def _range(self, span: tir.Range) -> tir.Range:
        return span.replace(min=self._index(span.min), extent=self._index(span.extent))

    def _index(self, index: PrimExpr) -> PrimExpr:
        """Arithmetic on axes does not overflow, so it is as well done in 64 bits."""
        match index:
            case tir.Cast(value=Var() as var) if var in self._fresh and is_index(index):
                return var
            case tir.Cast(value=value) if index.dtype is INT64 and value.dtype is INT32:
                return self._index(value)
        if isinstance(index, _ARITHMETIC) and is_index(index) and not reads_state(index):
            return type(index)(self._index(index.a), self._index(index.b))
        return op.cast(index, INT64) if is_index(index) else index
