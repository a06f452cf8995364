"""Primitives that add one block which copies a whole tile, in each iteration of a loop."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.analysis.dependence import Access, hull_of, loops_below
from treadle.analysis.images import Image
from treadle.analysis.nest import BlockSite, LoopSite, inside
from treadle.analysis.regions import Span, range_of, span_of
from treadle.arith import Poly
from treadle.schedule.base import primitive
from treadle.schedule.caches import Caches, Stage, require_sole_definition
from treadle.schedule.edits import condition, followed_by, nested, preceded_by
from treadle.schedule.handles import BlockRV, LoopRV
from treadle.schedule.legality import (
    RefusalError,
    require,
    require_final,
    require_init_fed,
    require_pipeline,
    require_storage_scope,
)
from treadle.schedule.loops import require_rectangular
from treadle.schedule.placement import is_shared_by
from treadle.tir import Buffer, BufferLoad, BufferRegion, IterVar, PrimExpr, Range, Var, op


class Transfers(Caches):
    @primitive
    def read_at(
        self, loop: LoopRV, block: BlockRV | str, read_buffer_index: int, storage_scope: str
    ) -> BlockRV:
        """Copy what a block reads in one iteration of a loop, and have it read the copy."""
        site, top = self._block(block), self._loop(loop)
        buffer = self._indexed_region(site, "read", "read_buffer_index").buffer
        stage, beside = self._transfer(site, top, buffer, storage_scope), top.child_toward(site)
        require_final(site, buffer)
        require_init_fed(site, buffer, [*top.loops, top])
        for writer in beside.writers(buffer) if isinstance(beside, LoopSite) else ():
            require(False, f"{{0}} writes {buffer.name} while the copy is in use", writer)
        reads = (_image(site, r, top, stage) for r in site.block.reads if r.buffer is buffer)
        stage.cover(hull_of([image.bounds() for image in reads], stage.facts), [site])
        copy = _tile_copy(stage, top, buffer, stage.cache, op.all())
        return self._stage(stage, copy, [site], beside, preceded_by(copy), is_whole=False)

    @primitive
    def write_at(
        self, loop: LoopRV, block: BlockRV | str, write_buffer_index: int, storage_scope: str
    ) -> BlockRV:
        """Have a block write a new buffer, and copy that out in each iteration of a loop."""
        site, top = self._block(block), self._loop(loop)
        written = self._indexed_region(site, "write", "write_buffer_index")
        buffer = written.buffer
        stage, beside = self._transfer(site, top, buffer, storage_scope), top.child_toward(site)
        require_sole_definition(site, buffer)
        for outer in site.reduction_loops:
            require(top.encloses(outer), "{0} is not finished in one iteration of {1}", site, top)
        for reader in beside.readers(buffer) if isinstance(beside, LoopSite) else ():
            require(reader is site, f"{{0}} reads {buffer.name} before it is copied", reader)
        box = _image(site, written, top, stage).box()
        facts = stage.facts.copy()
        for axis, size in zip(box.axes, buffer.shape, strict=True) if box else ():
            inside(facts, axis, Range(size))
        guards = [guard for guard in box.guards if not facts.nonnegative(guard)] if box else []
        if box is None or any(not guard.variables.isdisjoint(box.axes) for guard in guards):
            reason = f"what one iteration of {top} writes to {buffer.name} is not a box"
            raise RefusalError(reason, top, site)
        stage.cover(box.spans, [site])
        copy = _tile_copy(stage, top, stage.cache, buffer, condition(guards, stage.facts))
        return self._stage(stage, copy, [site], beside, followed_by(copy), is_whole=False)

    def _transfer(self, site: BlockSite, top: LoopSite, buffer: Buffer, storage: str) -> Stage:
        require(top in site.loops, "{1} is not a loop around {0}", site, top)
        require_storage_scope(storage)
        require_pipeline(self._version(site), site.scope)
        for outer in (*top.loops, top):
            require_rectangular(outer, outer.loops)
        return Stage(site.scope, top, buffer, storage)


def _image(site: BlockSite, region: BufferRegion, top: LoopSite, stage: Stage) -> Image:
    """What one iteration of a loop touches, with the threads that share the copy."""
    threads = [outer for outer in (*top.loops, top) if is_shared_by(outer, stage.cache)]
    return Access.of(site, region).bound().image([*threads, *loops_below(top, site)])


def _tile_copy(
    stage: Stage, top: LoopSite, source: Buffer, target: Buffer, predicate: PrimExpr
) -> tir.BlockRealize:
    """A block whose variables are the loops that move the tile. It stays inside the buffer."""
    facts, shape = stage.facts.copy(), source.shape
    ranges = [range_of(s, size.dtype, facts) for s, size in zip(stage.spans, shape, strict=True)]
    loops = [(Var(f"ax{k}", axis.extent.dtype), axis.extent) for k, axis in enumerate(ranges)]
    point = [axis.min + var for axis, (var, _) in zip(ranges, loops, strict=True)]
    for var, extent in loops:
        facts.bind(var, Range(extent))
    wholes = [span_of(Range(size), facts) for size in shape]
    guard = condition(_slacks(list(map(facts.poly, point)), wholes), facts)
    body: tir.Stmt = tir.BufferStore(target, BufferLoad(source, point), point)
    body = nested(loops, tir.IfThenElse(guard, body) if op.conjuncts(guard) else body)
    regions = [BufferRegion(source, ranges)], [BufferRegion(target, ranges)]
    block = tir.Block((), *regions, stage.name, body, annotations={"auto_copy": True})
    domains = {outer.var: outer.stmt.domain for outer in (*top.loops, top)}
    moving = [var for var in tir.variables(*ranges, guard) if var in domains]
    axes = [IterVar(domains[v], v.renamed(f"v{k}"), IterVar.DataPar) for k, v in enumerate(moving)]
    block = tir.substitute(block, {var: axis.var for var, axis in zip(moving, axes, strict=True)})
    return tir.BlockRealize(moving, predicate, block.replace(iter_vars=axes))


def _slacks(point: Sequence[Poly], spans: Sequence[Span]) -> list[Poly]:
    pairs = zip(point, spans, strict=True)
    return [slack for index, (first, last) in pairs for slack in (index - first, last - index)]
