"""Recognises the kernels that only give their input another shape."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.arith import Facts
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite


def has_reshape_pattern(func: tir.PrimFunc) -> bool:
    """Whether the one statement copies each element to the same row-major position."""
    buffers = [func.buffer_map[param] for param in func.params if param in func.buffer_map]
    facts = Facts()
    stmt = func.body
    while isinstance(stmt, tir.For | tir.BlockRealize):
        if isinstance(stmt, tir.For):
            facts.bind(stmt.loop_var, tir.Range.from_min_extent(stmt.min, stmt.extent))
            stmt = stmt.body
            continue
        if stmt.block.init is not None or not facts.prove(stmt.predicate):
            return False
        for axis in stmt.block.iter_vars:
            if axis.dom is not None:
                facts.bind(axis.var, axis.dom)
        stmt = stmt.block.body
    if not (isinstance(stmt, tir.BufferStore) and isinstance(load := stmt.value, tir.BufferLoad)):
        return False
    if len(buffers) < 2 or load.buffer is not buffers[0] or stmt.buffer is not buffers[-1]:
        return False
    if load.buffer.strides or stmt.buffer.strides:
        return False
    source, target = _position(load.buffer, load.indices), _position(stmt.buffer, stmt.indices)
    return facts.equal(source, target) or facts.equal(rewrite(source, _by_quotient), target)


def _by_quotient(expr: Node) -> Node | None:
    """With each remainder written as a difference, the digits of a position cancel in pairs."""
    return expr.a - expr.a // expr.b * expr.b if isinstance(expr, tir.FloorMod) else None


def _position(buffer: tir.Buffer, indices: Sequence[tir.PrimExpr]) -> tir.PrimExpr:
    position = tir.index(0)
    for extent, index in zip(buffer.shape, indices, strict=True):
        position = position * extent + index
    return position
