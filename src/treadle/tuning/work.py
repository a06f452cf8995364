"""How much a kernel has to do, read off its loops before they are scheduled."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from treadle import tir
from treadle.analysis.effects import written_pointers
from treadle.arith.evaluation import evaluate
from treadle.arith.facts import reads_state
from treadle.errors import BadValueError
from treadle.ir.traversal import find, postorder, walk
from treadle.tir import PrimExpr, PrimFunc, Stmt
from treadle.tir.dots import Dot
from treadle.tuning.probes import Sizes

_ARITHMETIC = tir.Add, tir.Sub, tir.Mul, tir.Div, tir.Min, tir.Max
_SAMPLES = 256


@dataclass(frozen=True)
class Operand:
    dtype: str
    shape: list[int]
    symbolic_axes: list[int]
    """Those whose extents the kernel was compiled without."""
    is_written: bool


@dataclass(frozen=True)
class Work:
    operations: int
    """Of floats, and in the dot products of words. A function such as `exp` counts as one."""
    effort: int
    """As `operations`, with a word's dot product counted as the one FMA that it takes at best."""
    traffic: list[int]
    """The bytes of each parameter that the kernel must read or write."""
    operands: list[Operand]

    @classmethod
    def of(cls, kernel: PrimFunc, sizes: Sizes) -> Work:
        operations, effort, accesses = 0.0, 0.0, defaultdict[tir.Var, float](float)
        for stmt, times in _executions(kernel.body, sizes):
            if isinstance(stmt, tir.BufferStore | tir.LetStmt):
                done, spent = _arithmetic(stmt.value)
                operations, effort = operations + times * done, effort + times * spent
                for part in walk(stmt if isinstance(stmt, tir.BufferStore) else stmt.value):
                    if isinstance(part, tir.BufferLoad | tir.BufferStore):
                        accesses[part.buffer.data] += times * _lanes(part)

        def traffic(buffer: tir.Buffer | None) -> int:
            """A table of embeddings is far larger than what is read of it."""
            if buffer is None:
                return 0
            size = math.prod(_count(extent, sizes) for extent in buffer.shape)
            return min(size, round(accesses[buffer.data])) * buffer.dtype.itemsize

        buffers, written = list(map(kernel.buffer_map.get, kernel.params)), written_pointers(kernel)
        operands = [_operand(x, sizes, x.data in written) for x in buffers if x is not None]
        return cls(round(operations), round(effort), list(map(traffic, buffers)), operands)


def _operand(buffer: tir.Buffer, sizes: Sizes, is_written: bool) -> Operand:
    shape = [_count(extent, sizes) for extent in buffer.shape]
    symbolic = [axis for axis, extent in enumerate(buffer.shape) if tir.variables(extent)]
    return Operand(str(buffer.dtype), shape, symbolic, is_written)


def _executions(body: Stmt, sizes: Sizes) -> Iterator[tuple[Stmt, float]]:
    """Each statement, and how often it runs. Both sides of a branch count, unless data chooses.

    A loop on which other loops' extents depend is gone through, or sampled if it is long.
    """
    deciding, choose = _deciding(body), random.Random(0)
    pending: list[tuple[Stmt, list[tuple[Sizes, float]]]] = [(body, [(sizes, 1)])]
    while pending:
        stmt, cases = pending.pop()
        yield stmt, sum(times for _, times in cases)
        if isinstance(stmt, tir.IfThenElse) and reads_state(stmt.condition):
            continue
        if isinstance(stmt, tir.LetStmt) and stmt.var in deciding:
            with suppress(BadValueError):
                cases = [({**at, stmt.var: int(evaluate(stmt.value, at))}, n) for at, n in cases]
        elif isinstance(stmt, tir.For):
            outer, cases = cases, []
            for at, times in outer:
                extent = _count(stmt.extent, at)
                if stmt.loop_var not in deciding:
                    cases.append((at, times * extent))
                    continue
                steps = choose.sample(range(extent), min(extent, max(_SAMPLES // len(outer), 1)))
                start, each = _count(stmt.min, at), times * extent / max(len(steps), 1)
                cases += [({**at, stmt.loop_var: start + step}, each) for step in steps]
        inside = [stmt.body] if isinstance(stmt, tir.Block) else stmt.children()
        pending += [(part, cases) for part in inside if isinstance(part, Stmt)]


def _deciding(body: Stmt) -> set[tir.Var]:
    """The variables on which the extents of loops depend."""
    found: set[tir.Var] = set()
    for stmt in postorder(body):
        if isinstance(stmt, tir.For):
            found.update(find(tir.Var, stmt.extent))
        elif isinstance(stmt, tir.LetStmt) and stmt.var in found:
            found.update(find(tir.Var, stmt.value))
    return found


def _count(extent: PrimExpr, sizes: Sizes) -> int:
    """An extent that the sizes do not settle, such as one that is read from data, counts as one."""
    try:
        return max(int(evaluate(extent, sizes)), 0)
    except BadValueError:
        return 1


def _lanes(access: tir.BufferLoad | tir.BufferStore) -> int:
    return access.indices[-1].dtype.lanes if access.indices else 1


def _arithmetic(value: PrimExpr) -> tuple[int, int]:
    """Its operations and its effort. A dot product is scaled once a block, which is left out."""
    parts = list(walk(value, enter=lambda part: not isinstance(part, tir.BufferLoad)))
    if dots := [
        (dot, x.dtype.lanes) for x in parts if isinstance(x, tir.Call) and (dot := Dot.of(x))
    ]:
        return sum(2 * dot.terms * lanes for dot, lanes in dots), sum(
            2 * lanes for _, lanes in dots
        )
    return (count := sum(map(_operations, parts))), count


def _operations(part: object) -> int:
    if isinstance(part, tir.Call):
        counts = part.op is not tir.builtin.IF_THEN_ELSE
    else:
        counts = isinstance(part, _ARITHMETIC)
    return part.dtype.lanes if counts and isinstance(part, PrimExpr) and part.dtype.is_float else 0
