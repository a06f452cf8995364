"""The rule for reductions, with what uses them row by row: norms, softmax, GEMV, pools.

A *row* is a point of the axes that the stages share. Some threads of one block work on it together,
or one thread alone where rows are many or short.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle import tir
from treadle.analysis.reducers import NoReductionError, Reduction
from treadle.autoschedule.choices import choose
from treadle.autoschedule.gpu.maps import THREADS, block_threads, portable, spread
from treadle.autoschedule.pipelines import reads_along
from treadle.autoschedule.stages import Stage, fused
from treadle.ir.traversal import find
from treadle.schedule import LoopRV, Schedule
from treadle.target import Gpu
from treadle.target.gpu import WARP
from treadle.tir import IntImm, IterVar, PrimExpr, Var

_GUESSED_EXTENT = 128
_SHORT = 32
"""A row of up to so many steps is not worth the barriers of sharing it."""
_STEPS = 4
"""What a thread should do of a row, at least."""
_PLENTY = 1 << 15
"""So many threads keep a large GPU busy."""


class _Team(NamedTuple):
    """A block takes so many `rows`, with `size` threads for each."""

    rows: int
    size: int
    row_axis: str = "x"
    axis: str = "y"

    @classmethod
    def of(cls, rows: int, length: int, is_along: bool, gpu: Gpu) -> _Team:
        """Neighbouring threads read neighbouring elements: `is_along` a row, or across the rows."""
        useful = 1 << (max(length // _STEPS, 1).bit_length() - 1)
        if length <= _SHORT or (rows >= _PLENTY and not is_along):
            return cls(block_threads(gpu, rows), 1)

        def size_of(guess: int, others: Sequence[int], most: int) -> int:
            return choose("threads of a row", [guess, *portable(others, most, gpu)])

        if is_along or rows == 1:
            guess = min(max(useful, WARP), THREADS, gpu.max_threads)
            return cls(1, size_of(guess, (128, 32, 64, 512), length), "y", "x")
        threads = block_threads(gpu, rows * length)
        size = size_of(max(min(useful, threads // (WARP // 2)), 1), (4, 1, 32), threads)
        return cls(threads // size, size)

    def spread(self, sch: Schedule, rows: Sequence[LoopRV]) -> None:
        spread(sch, rows, self.rows, self.row_axis)

    def share(self, sch: Schedule, loops: Sequence[LoopRV]) -> None:
        if loops and self.size > 1:
            sch.bind(sch.split(fused(sch, loops), [None, self.size])[1], f"threadIdx.{self.axis}")


def _count(extents: Iterable[PrimExpr]) -> int:
    return math.prod(n.value if isinstance(n, IntImm) else _GUESSED_EXTENT for n in extents)


def _can_be_shared(block: tir.Block) -> bool:
    try:
        Reduction.of(block)
    except NoReductionError:
        return False
    return True


class Rows:
    def __init__(self, last: Stage) -> None:
        self.stages = [last]
        """Last first. All but the last are reductions."""
        self._names = {var: var for var in last.spatial}
        """For each stage's spatial variable, which of the last's it stands for."""
        self._shared = set(last.spatial) if last.is_reduction else None

    @property
    def has_reduction(self) -> bool:
        return self._shared is not None

    def admit(self, producer: Stage) -> bool:
        """Take in a reduction that only these stages read, if it has one result for each row."""
        loads = [load for stage in self.stages for load in stage.loads_of(producer)]
        names: dict[Var, Var | None] = {}
        for axis, var in enumerate(producer.store.indices):
            if isinstance(var, Var) and var in producer.extents:
                meant = {self._name_of(load.indices[axis]) for load in loads}
                names[var] = meant.pop() if len(meant) == 1 else None
        shared = {name for name in names.values() if name is not None}
        if not producer.is_reduction or len(shared) != len(names):
            return False
        if self._shared is not None and shared != self._shared:
            return False
        self._shared = shared
        self._names |= {var: name for var, name in names.items() if name is not None}
        self.stages.append(producer)
        return True

    def _name_of(self, index: PrimExpr) -> Var | None:
        return self._names.get(index) if isinstance(index, Var) else None

    def schedule(self, sch: Schedule, gpu: Gpu) -> None:
        last, *producers = stages = [stage.now(sch) for stage in self.stages]
        loops, shared = last.loops(), self._shared or set()
        axes = [var for var in last.spatial if var in shared]
        rest = [var for var in (*last.spatial, *last.reduced) if var not in shared]
        longest = max(stages, key=lambda x: _count(x.extents.values()))
        along = longest.reduced or rest
        team = _Team.of(
            _count(last.extents[var] for var in axes),
            _count(longest.extents[var] for var in along),
            bool(along) and reads_along(longest, along[-1]),
            gpu,
        )
        rows = [loops[var] for var in axes] or [_unit_loop(last)]
        depth = last.arrange([*rows, *(loops[var] for var in rest)]) + len(rows)
        for producer in producers:
            sch.compute_at(producer.rv, rows[-1])
        if last.is_reduction and not (team.size > 1 and _can_be_shared(last.block)):
            sch.reverse_compute_at(sch.cache_write(last.rv, 0, "local"), rows[-1])
        for stage in (x.now() for x in stages):
            if not stage.is_reduction or _can_be_shared(stage.block):
                own = set(map(sch.get_sref, stage.loops(depth).values()))
                inner = sch.get_loops(stage.rv)[depth:]
                first = next((k for k, x in enumerate(inner) if sch.get_sref(x) in own), len(inner))
                team.share(sch, inner[first:])
        team.spread(sch, rows)


def _unit_loop(stage: Stage) -> LoopRV:
    """A loop of one iteration, outside all the stage's others."""
    loops = stage.sch.get_loops(stage.rv)
    return stage.sch.add_unit_loop(loops[0] if loops else stage.rv)


def schedule_opaque(stage: Stage, gpu: Gpu) -> None:
    """A block that is not one plain store, such as an argmax, goes by the kinds of its axes."""
    sch, loops = stage.sch, stage.loops()
    kinds = {axis.var: axis.iter_type for axis in stage.block.iter_vars}
    rows = [loop for var, loop in loops.items() if kinds[var] == IterVar.DataPar]
    steps = [loop for var, loop in loops.items() if kinds[var] != IterVar.DataPar]
    count = _count(sch.get(loop).extent for loop in rows)
    length = _count(sch.get(loop).extent for loop in steps) if _can_be_shared(stage.block) else 1
    ends = [load.indices[-1] for load in find(tir.BufferLoad, stage.block.body) if load.indices]
    team = _Team.of(count, length, not set(stage.reduced).isdisjoint(tir.variables(*ends)), gpu)
    rows = rows or [_unit_loop(stage)]
    stage.arrange([*rows, *steps])
    team.share(sch, steps)
    team.spread(sch, rows)
