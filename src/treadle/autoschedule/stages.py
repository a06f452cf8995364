"""What the rules read off a kernel: its stages, each one store in one block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from treadle import tir
from treadle.analysis.nest import BlockSite
from treadle.arith import Facts, Poly
from treadle.autoschedule.choices import choose
from treadle.ir.traversal import find
from treadle.passes.peephole import same_extents
from treadle.schedule import BlockRV, LoopRV, Schedule
from treadle.tir import BufferLoad, IntImm, IterVar, PrimExpr, Var

_ENOUGH_TASKS = 48
_WORTH_SHARING = 1 << 14
"""Fewer operations than this take less time than handing them to another thread."""


def known(extent: PrimExpr) -> int | None:
    return extent.value if isinstance(extent, IntImm) else None


@dataclass(frozen=True, eq=False)
class Stage:
    """A block as it was when this was made. `now` gives it after the steps that have changed it."""

    sch: Schedule
    rv: BlockRV
    block: tir.Block

    @classmethod
    def of(cls, sch: Schedule, rv: BlockRV) -> Stage:
        return cls(sch, rv, sch.get(rv))

    def now(self, sch: Schedule | None = None) -> Stage:
        return Stage.of(sch or self.sch, self.rv)

    @property
    def is_regular(self) -> bool:
        """Whether this is one store of scalars, to the element that its spatial variables name."""
        store, block = self.block.body, self.block
        if not isinstance(store, tir.BufferStore) or block.match_buffers or block.alloc_buffers:
            return False
        kinds = {axis.iter_type for axis in block.iter_vars}
        moving = [i for i in store.indices if i in self.extents]
        return (
            kinds <= {IterVar.DataPar, IterVar.CommReduce}
            and store.value.dtype.lanes == 1
            and (block.init is not None) == (IterVar.CommReduce in kinds)
            and all(isinstance(i, Var | IntImm) for i in store.indices)
            and set(moving) == set(self.spatial)
            and len(moving) == len(self.spatial)
        )

    @property
    def store(self) -> tir.BufferStore:
        assert isinstance(self.block.body, tir.BufferStore)
        return self.block.body

    @cached_property
    def loads(self) -> list[BufferLoad]:
        """What it reads, apart from its own result."""
        return [x for x in find(BufferLoad, self.block.body) if x.buffer is not self.store.buffer]

    @property
    def accesses(self) -> list[BufferLoad | tir.BufferStore]:
        return [self.store, *self.loads]

    def loads_of(self, producer: Stage) -> list[BufferLoad]:
        return [load for load in self.loads if load.buffer is producer.store.buffer]

    def finishes(self, product: Stage) -> bool:
        """Whether each element of this stage needs only the same element of a product."""
        own = self.spatial
        for load in self.loads_of(product):
            read = [
                i
                for i in load.indices
                if not isinstance(i, IntImm) and (i in self.extents or not isinstance(i, Var))
            ]
            if len(read) != len(own) or any(a is not b for a, b in zip(read, own, strict=True)):
                return False
        shapes = ([x.extents[var] for var in x.spatial] for x in (self, product))
        return not self.is_reduction and same_extents(*shapes)

    @cached_property
    def extents(self) -> dict[Var, PrimExpr]:
        """The extent of each variable that takes more than one value."""
        axes = self.block.iter_vars
        return {a.var: a.domain.extent for a in axes if known(a.domain.extent) != 1}

    def means(self, index: PrimExpr, var: Var) -> bool:
        """Whether an index is this variable, but for others that are only ever zero."""
        idle = {a.var: a.domain.min for a in self.block.iter_vars if a.var not in self.extents}
        return Facts().poly(tir.substitute(index, idle)) == Poly.of(var)

    def _of_kind(self, kind: int) -> list[Var]:
        return [
            a.var for a in self.block.iter_vars if a.iter_type == kind and a.var in self.extents
        ]

    @cached_property
    def spatial(self) -> list[Var]:
        """In the order of the result's axes, so that the last is the contiguous one."""
        order = {index: axis for axis, index in enumerate(self.store.indices)}
        return sorted(self._of_kind(IterVar.DataPar), key=lambda var: order.get(var, -1))

    @cached_property
    def reduced(self) -> list[Var]:
        return self._of_kind(IterVar.CommReduce)

    @property
    def is_reduction(self) -> bool:
        return self.block.init is not None

    @property
    def work(self) -> float:
        """The number of points in the block's domain; infinite if it is not known."""
        return math.prod(known(extent) or math.inf for extent in self.extents.values())

    @property
    def site(self) -> BlockSite:
        """Where the block is now."""
        site = self.sch.get_sref(self.rv).site
        assert isinstance(site, BlockSite)
        return site

    def loops(self, outer: int = 0) -> dict[Var, LoopRV]:
        """The loop that each variable runs in, leaving out the `outer` outermost loops."""
        realize = self.site.stmt
        inner = {self.sch.get(loop).loop_var: loop for loop in self.sch.get_loops(self.rv)[outer:]}
        return {
            axis.var: inner[var]
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True)
            for var in tir.variables(value)
            if var in inner and axis.var in self.extents
        }

    def arrange(self, order: Sequence[LoopRV]) -> int:
        """Make these the innermost loops, in this order. Return how many lie outside them."""
        current = {self.sch.get_sref(loop): loop for loop in self.sch.get_loops(self.rv)}
        places, wanted = list(current), [self.sch.get_sref(loop) for loop in order]
        start = min(map(places.index, wanted), default=len(places))
        target = [place for place in places[start:] if place not in wanted] + wanted
        if target != places[start:]:
            self.sch.reorder(*(current[place] for place in target))
        return len(places) - len(order)


def extent_of(sch: Schedule, loop: LoopRV) -> int | None:
    return known(sch.get(loop).extent)


def fused(sch: Schedule, loops: Sequence[LoopRV]) -> LoopRV:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def share_out(sch: Schedule, loops: Sequence[LoopRV], work: float, guess: int = 2) -> None:
    """Fuse outer loops until there are tasks enough, and make that loop parallel.

    An unknown extent counts as `guess`; but the first, usually a batch, counts as one.
    """
    if not loops or not choose("parallel", (work >= _WORTH_SHARING, work < _WORTH_SHARING)):
        return
    tasks = count = 0
    enough = choose("tasks", (_ENOUGH_TASKS, _ENOUGH_TASKS // 8, _ENOUGH_TASKS * 8))
    while count < len(loops) and tasks < enough:
        extent = extent_of(sch, loops[count]) or (guess if count else 1)
        tasks, count = max(tasks, 1) * extent, count + 1
    sch.parallel(fused(sch, loops[:count]))
