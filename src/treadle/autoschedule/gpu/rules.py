"""The default schedule of a kernel on a GPU: which stages share a launch, and by which rule."""

from __future__ import annotations

import logging
from dataclasses import replace

from treadle import tir
from treadle.analysis.dependence import is_single_assignment, runs_whole_domain
from treadle.arith.facts import same_extents
from treadle.autoschedule.gpu.fallback import launched, mark_parallel
from treadle.autoschedule.gpu.maps import schedule_map
from treadle.autoschedule.gpu.products import product_in, tiled_product
from treadle.autoschedule.gpu.rows import Rows, schedule_opaque
from treadle.autoschedule.inlining import inline_stages, is_small_enough
from treadle.autoschedule.stages import Stage
from treadle.errors import ScheduleError
from treadle.ir.traversal import find
from treadle.kernels.definition import known
from treadle.kernels.index_types import with_one_index_type
from treadle.lowering.gpu.threads import has_launch
from treadle.schedule import Schedule
from treadle.target import Gpu
from treadle.tir import BufferLoad, PrimFunc, Stmt

_log = logging.getLogger("treadle.autoschedule")


def scheduled(func: PrimFunc, gpu: Gpu) -> PrimFunc:
    """`func` is a row of blocks in plain loops. In the result, threads do all of its work."""
    kernel = _Kernel(with_one_index_type(func), gpu)
    while kernel.waiting:
        kernel.take_last()
    return kernel.finished()


def _root(func: PrimFunc) -> tir.Block:
    assert isinstance(func.body, tir.BlockRealize)
    return func.body.block


def _needs_threads(stage: Stage) -> bool:
    axes = stage.block.iter_vars
    is_empty = any(known(x.domain.extent) == 0 for x in axes if x.iter_type == tir.IterVar.DataPar)
    return bool(axes) and not is_empty and not has_launch(stage.block)


def _is_pointwise(stage: Stage) -> bool:
    """Whether a stage's domain says all that there is to know of its loops."""
    site = stage.site
    is_whole = runs_whole_domain(site) and not tir.op.conjuncts(site.stmt.predicate)
    return is_whole and is_single_assignment(site)


class _Kernel:
    def __init__(self, func: PrimFunc, gpu: Gpu) -> None:
        self._gpu, self._local = gpu, set(_root(func).alloc_buffers)
        self._sch = sch = Schedule(func, error_render_level="fast")
        root = sch.get_block(_root(func).name_hint)
        given = [Stage.of(sch, rv) for rv in sch.get_child_blocks(root)]
        kept = inline_stages([x for x in given if x.is_regular], self._local, is_small_enough)
        stays = {stage.rv for stage in kept}
        self._stages = [x.now() for x in given if x.rv in stays or not x.is_regular]
        self.waiting = list(filter(_needs_threads, self._stages))
        self._written: dict[tir.Block, Stmt | None] = {}
        """The code that stands for a block's loops, where no schedule could give it."""

    def take_last(self) -> None:
        last = self.waiting.pop()
        if last.is_regular and self._takes_product(last):
            return
        attempt, rows = self._sch.copy(), self._rows(last) if last.is_regular else None
        try:
            if rows is None:
                schedule_opaque(last.now(attempt), self._gpu)
            elif rows.has_reduction:
                rows.schedule(attempt, self._gpu)
            else:
                schedule_map(last.now(attempt), self._gpu)
            self._sch = attempt
        except ScheduleError as refusal:
            _log.info("%s is left to the fallback: %s", last.block.name_hint, refusal)
            for stage in rows.stages if rows else [last]:
                mark_parallel(stage.now(self._sch))

    def _readers(self, stage: Stage) -> list[Stage]:
        def reads(other: Stage) -> bool:
            viewed = (view.source for view in other.block.match_buffers)
            used = {region.buffer for region in (*other.block.reads, *viewed)}
            used |= {load.buffer for load in find(BufferLoad, other.block)}
            return stage.store.buffer in used

        return [other for other in self._stages if other is not stage and reads(other)]

    def _is_private(self, stage: Stage, readers: list[Stage]) -> bool:
        """Whether nothing but these sees the result of a stage."""
        is_local = stage.is_regular and stage.store.buffer in self._local
        return is_local and set() < set(self._readers(stage)) <= set(readers)

    def _takes_product(self, last: Stage) -> bool:
        if not _is_pointwise(last):
            return False
        if product := product_in(last):
            self._written[last.block] = tiled_product(product, self._gpu)
            return True
        source = self.waiting[-1] if self.waiting else None
        if source and self._can_fuse(source, last) and (product := product_in(source)):
            self._written[self.waiting.pop().block] = None
            self._written[last.block] = tiled_product(replace(product, epilogue=last), self._gpu)
            return True
        return False

    def _can_fuse(self, source: Stage, last: Stage) -> bool:
        """Whether `last` can take each result as it is made, so that none is ever stored."""
        if not (self._is_private(source, [last]) and _is_pointwise(source)):
            return False
        result = source.store.buffer
        is_whole = same_extents(
            [n for n in result.shape if known(n) != 1], [source.extents[x] for x in source.spatial]
        )
        writers = [x for x in self._stages if any(r.buffer is result for r in x.block.writes)]
        is_apart = all(x.buffer is not last.store.buffer for x in find(BufferLoad, source.block))
        is_next = self._are_adjacent(source, last)
        return is_whole and writers == [source] and is_apart and is_next and last.finishes(source)

    def _are_adjacent(self, first: Stage, second: Stage) -> bool:
        between = self._stages[self._stages.index(first) + 1 : self._stages.index(second)]
        return all(isinstance(stage.block.body, tir.AssertStmt) for stage in between)

    def _rows(self, last: Stage) -> Rows:
        """The last stage, with the reductions that it needs one result of for each of its rows."""
        rows = Rows(last)
        for stage in reversed(self.waiting.copy()):
            if self._is_private(stage, rows.stages) and not product_in(stage):  # noqa: SIM102
                if rows.admit(stage):
                    self.waiting.remove(stage)
        return rows

    def finished(self) -> PrimFunc:
        func: PrimFunc = self._sch.mod["main"]
        root, nests = _root(func), []
        for nest in tir.statements(root.body):
            inner = nest
            while isinstance(inner, tir.For):
                inner = inner.body
            block = inner.block if isinstance(inner, tir.BlockRealize) else None
            nests.append(self._written[block] if block in self._written else launched(nest))
        fused = {x.store.buffer for x in self._stages if self._written.get(x.block, x) is None}
        root = root.replace(
            body=tir.sequence(filter(None, nests)),
            alloc_buffers=[buffer for buffer in root.alloc_buffers if buffer not in fused],
        )
        return func.replace(body=func.body.replace(block=root))
