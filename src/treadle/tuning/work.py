"""How much a kernel has to do, read off its loops before they are scheduled."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from treadle import tir
from treadle.arith.evaluation import evaluate
from treadle.errors import BadValueError
from treadle.ir.traversal import walk
from treadle.tir import PrimExpr, PrimFunc, Stmt
from treadle.tuning.probes import Sizes

_ARITHMETIC = tir.Add, tir.Sub, tir.Mul, tir.Div, tir.Min, tir.Max


@dataclass(frozen=True)
class Work:
    operations: int
    """Of floating point. A function such as `exp` counts as one."""
    traffic: list[int]
    """The bytes of each parameter that the kernel must read or write."""

    @classmethod
    def of(cls, kernel: PrimFunc, sizes: Sizes) -> Work:
        operations, accesses = 0, Counter[tir.Var]()
        pending: list[tuple[Stmt, int]] = [(kernel.body, 1)]
        while pending:
            stmt, times = pending.pop()
            if isinstance(stmt, tir.For):
                times *= _count(stmt.extent, sizes)
            elif isinstance(stmt, tir.BufferStore):
                values = walk(stmt.value, enter=lambda part: not isinstance(part, tir.BufferLoad))
                operations += times * sum(map(_operations, values))
                for part in walk(stmt):
                    if isinstance(part, tir.BufferLoad | tir.BufferStore):
                        accesses[part.buffer.data] += times * _lanes(part)
            inside = [stmt.body] if isinstance(stmt, tir.Block) else stmt.children()
            pending += [(part, times) for part in inside if isinstance(part, Stmt)]

        def traffic(buffer: tir.Buffer | None) -> int:
            """A table of embeddings is far larger than what is read of it."""
            if buffer is None:
                return 0
            size = math.prod(_count(extent, sizes) for extent in buffer.shape)
            return min(size, accesses[buffer.data]) * buffer.dtype.itemsize

        return cls(operations, [traffic(kernel.buffer_map.get(p)) for p in kernel.params])


def _count(extent: PrimExpr, sizes: Sizes) -> int:
    """An extent that the sizes do not settle, such as one that is read from data, counts as one."""
    try:
        return max(int(evaluate(extent, sizes)), 0)
    except BadValueError:
        return 1


def _lanes(access: tir.BufferLoad | tir.BufferStore) -> int:
    return access.indices[-1].dtype.lanes if access.indices else 1


def _operations(part: object) -> int:
    if isinstance(part, tir.Call):
        counts = part.op is not tir.builtin.IF_THEN_ELSE
    else:
        counts = isinstance(part, _ARITHMETIC)
    return part.dtype.lanes if counts and isinstance(part, PrimExpr) and part.dtype.is_float else 0
