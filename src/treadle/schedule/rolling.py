"""A buffer that keeps, from one tile to the next, the part of a sliding window that they share."""

from __future__ import annotations

from dataclasses import dataclass

from treadle import tir
from treadle.analysis.dependence import (
    exact_box,
    is_self_contained,
    overwrites,
    same_region,
    stale_reader,
    starts_first,
)
from treadle.analysis.images import Box, substituted
from treadle.analysis.nest import BlockSite, LoopSite, Site, is_one
from treadle.arith import Facts, Poly
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite
from treadle.schedule.base import ScheduleBase, primitive
from treadle.schedule.edits import Edit, changing_block
from treadle.schedule.handles import BlockRV
from treadle.schedule.legality import (
    RefusalError,
    require,
    require_defined,
    require_elementwise,
    require_final,
    require_intermediate,
    require_no_race,
    require_transparent,
)
from treadle.tir import Buffer, BufferRegion, ForKind, IterVar, PrimExpr, Var, op
from treadle.tir.buffer import point


@dataclass(frozen=True)
class _Slide:
    """Along one axis, each iteration of `loop` writes `width` elements from `start` on.

    The first `overlap` of them were written by the iteration before.
    """

    loop: LoopSite
    axis: int
    start: Poly
    width: int
    overlap: int


class Rolling(ScheduleBase):
    @primitive
    def rolling_buffer(self, block: BlockRV | str, write_buffer_index: int) -> None:
        """Have a producer under its consumers' loops skip what the previous tile has computed.

        The buffer becomes a ring along the outermost axis on which tiles overlap. Values then pass
        between iterations, so no block can be moved or cached afterwards.
        """
        site = self._block(block)
        written = self._indexed_region(site, "write", "write_buffer_index")
        old, consumers = written.buffer, site.consumers()
        self._require_repeatable(site, written)
        shared = min((site.shared_loops(c) for c in consumers), key=len, default=[])
        require(bool(shared), "{0} shares no loop with all of its consumers", site)
        for loop in site.reduction_loops:
            require(shared[-1].encloses(loop), "{0} is not finished in one tile", site, loop)
        box = exact_box(shared[-1], site, written)
        if box is None:
            raise RefusalError(f"what {site} writes in one tile is not a box", site, shared[-1])
        slides = [slide for loop in shared if (slide := _slide(loop, shared, box))]
        require(bool(slides), "no two tiles of {0} in a row overlap", site)
        ring = slides[0]
        for loop in shared[len(ring.loop.loops) :]:
            is_ordered = loop.stmt.kind in (ForKind.SERIAL, ForKind.UNROLLED)
            require(is_ordered, "the iterations of {0} do not run in order", loop)

        size = tir.const(ring.width, old.shape[ring.axis].dtype)
        new = old.replace(shape=[*old.shape[: ring.axis], size, *old.shape[ring.axis + 1 :]])
        edits: dict[Site, Edit] = {c: _on_ring(c, old, new, ring.axis) for c in (site, *consumers)}
        predicate = op.all(site.stmt.predicate, *(_is_new(site, written, s) for s in slides))
        edits[site] = _on_ring(site, old, new, ring.axis).replace(predicate=predicate)
        owned = [new if buffer is old else buffer for buffer in site.scope.block.alloc_buffers]
        edits[site.scope] = changing_block(alloc_buffers=owned)
        identity, nest = self._identity(site), self._commit(edits)
        version = self._version(nest.root)
        version.rolled |= {identity}
        require_no_race(version, [new])

    def _require_repeatable(self, site: BlockSite, written: BufferRegion) -> None:
        """Whichever tile computes an element gives it the same value, and that is all it does."""
        buffer, scope, version = written.buffer, site.scope, self._version(site)
        require_transparent(scope)
        require_intermediate(site, buffer)
        require_defined(site, buffer)
        require(not buffer.strides, f"{buffer.name} has strides, which fix its layout", site)
        writers = scope.writers(buffer)
        require(writers == [site], f"{{0}} and {{1}} both write {buffer.name}", *writers)
        for user, _ in scope.accesses(buffer):
            require_elementwise(user, buffer)
            require(user.order >= site.order, f"{{0}} reads {buffer.name} too early", user)
        spatial = site.bindings().keys() - site.bindings(IterVar.CommReduce).keys()
        facts = site.inner_facts()
        is_plain = (
            len(site.block.writes) == 1
            and all(is_one(axis.extent) and axis.min.is_atom for axis in written.region)
            and set(tir.variables(*written.region)) == spatial
            and all(same_region(written, r, facts) for s, r in scope.accesses(buffer) if s is site)
            and is_self_contained(site)
            and overwrites(site, buffer)
            and starts_first(site)
        )
        require(is_plain, f"{{0}} does not just define {buffer.name} at its own variables", site)
        rings = [b for i in version.rolled if (s := version.sites.get(i)) for b in s.outputs]  # type: ignore[attr-defined]
        for source in site.inputs:
            if source not in rings:
                require_final(site, source)
        if (reader := stale_reader(site.nest, rings)) is not None:
            raise RefusalError(f"{reader} may read what another tile wrote", reader)


def _slide(loop: LoopSite, shared: list[LoopSite], box: Box) -> _Slide | None:
    """How a loop moves a box, if along one axis alone, forward, and by less than its width."""
    axes = [k for k, span in enumerate(box.spans) if any(loop.var in e.variables for e in span)]
    others = {other.var for other in shared if other is not loop}
    if len(axes) != 1 or loop.stmt.min != 0 or loop.stmt.step is not None:
        return None
    first, last = box.spans[axes[0]]
    width = (last - first + 1).value
    is_alone = (
        first.variables.isdisjoint(others)
        and not any(loop.var in guard.variables for guard in box.guards)
        and loop.var not in set(tir.variables(*(other.stmt.domain for other in shared)))
    )
    if width is None or not is_alone:
        return None
    facts = Facts()
    step = substituted(first, {loop.var: Poly.of(loop.var) + 1}, facts) - first
    most = next((k for k in range(1, width) if facts.nonnegative(-step + k)), None)
    if most is None or not facts.nonnegative(step):
        return None
    return _Slide(loop, axes[0], first, width, width - most)


def _is_new(site: BlockSite, written: BufferRegion, slide: _Slide) -> PrimExpr:
    facts = site.facts()
    index = tir.substitute(written.region[slide.axis].min, site.bindings())
    place = facts.expr(facts.recombined(facts.poly(index) - slide.start), index.dtype)
    return op.any(slide.loop.var < 1, op.less_equal(slide.overlap, place))


def _on_ring(site: BlockSite, old: Buffer, new: Buffer, axis: int) -> tir.BlockRealize:
    """A block that indexes the ring. The order of the variables that go round it now matters."""
    size = new.shape[axis]
    turning: set[Var] = set()

    def wrapped(node: Node) -> Node | None:
        if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer is old:
            indices = list(node.indices)
            indices[axis] %= size
            return node.replace(buffer=new, indices=indices)
        if isinstance(node, BufferRegion) and node.buffer is old:
            ranges, along = list(node.region), node.region[axis]
            turning.update(tir.variables(along))
            ranges[axis] = point(along.min % size) if is_one(along.extent) else tir.Range(size)
            return BufferRegion(new, ranges)
        return None

    block = rewrite(site.block, wrapped)
    axes = [
        a.replace(iter_type=IterVar.Opaque)
        if a.var in turning and a.iter_type == IterVar.DataPar
        else a
        for a in block.iter_vars
    ]
    return site.stmt.replace(block=block.replace(iter_vars=axes))
