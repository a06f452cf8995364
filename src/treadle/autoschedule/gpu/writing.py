"""Loops and memory for the kernels that are written out, and not scheduled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from treadle import tir
from treadle.dtype import INT64, DataType
from treadle.ir.traversal import find
from treadle.lowering.blocks import allocating
from treadle.lowering.gpu.threads import LOCAL, SHARED, bound_loop
from treadle.tir import ExprLike, PrimExpr, Var
from treadle.tir.ir_builder import BufferVar, IRBuilder


class Launch:
    def __init__(self, code: IRBuilder) -> None:
        self.code = code

    @contextmanager
    def bound(self, tag: str, extent: ExprLike) -> Iterator[Var]:
        var = Var(tag.partition("Idx")[0], INT64)
        with self.code.new_scope():
            self.code.emit(lambda body: bound_loop(var, tir.index(extent).astype(INT64), tag, body))
            yield var

    def once(self, index: PrimExpr) -> PrimExpr:
        """Name an index that divides by a symbolic size, which takes a GPU a hundred steps."""
        divisions = *find(tir.FloorDiv, index), *find(tir.FloorMod, index)
        is_cheap = all(isinstance(x.b, tir.IntImm) for x in divisions)
        return index if is_cheap else self.code.let("at", index)

    def loop(self, extent: ExprLike, kind: str = "serial") -> AbstractContextManager[Var]:
        return self.code.for_range(tir.index(0), tir.index(extent).astype(INT64), kind=kind)

    @contextmanager
    def unrolled(self, *extents: int) -> Iterator[list[PrimExpr]]:
        with self.loop(extents[0], "unroll") as first:
            if len(extents) == 1:
                yield [first]
            else:
                with self.unrolled(*extents[1:]) as rest:
                    yield [first, *rest]

    def lanes(self, count: int) -> AbstractContextManager[Var]:
        return self.loop(count, "vectorize" if count > 1 else "serial")

    def registers(self, name: str, dtype: DataType, *shape: int) -> BufferVar:
        return self.code.allocate(dtype, list(map(tir.index, shape)), name, LOCAL)

    def zeros(self, name: str, dtype: DataType, *shape: int) -> BufferVar:
        made = self.registers(name, dtype, *shape)
        with self.unrolled(*shape) as at:
            made[at] = tir.const(0, dtype)
        return made

    def matrix(self, name: str, dtype: DataType, lines: int, length: int, gap: int) -> BufferVar:
        """In shared memory. A gap after each line puts a column's elements in different banks."""
        shape, strides = map(tir.index, (lines, length)), map(tir.index, (length + gap, 1))
        made = tir.decl_buffer(list(shape), dtype, name, strides=list(strides), scope=SHARED)
        self.code.emit(lambda body: allocating(made, body))
        return BufferVar(self.code, made)
