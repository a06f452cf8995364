"""Primitives that take a reduction apart."""

from __future__ import annotations

from treadle import tir
from treadle.analysis import with_signature
from treadle.analysis.dependence import is_single_assignment, loops_found, starts_first
from treadle.analysis.nest import BlockSite, LoopSite, Site, touches
from treadle.schedule.base import ScheduleBase, primitive
from treadle.schedule.edits import Edit, preceded_by, rebound, rewrapped
from treadle.schedule.handles import BlockRV, LoopRV
from treadle.schedule.legality import require, require_transparent
from treadle.tir import IterVar, op


class Reductions(ScheduleBase):
    @primitive
    def decompose_reduction(self, block: BlockRV | str, loop: LoopRV) -> BlockRV:
        """Move a reduction's init into a block of its own, just before a loop, and return that."""
        site, top = self._block(block), self._loop(loop)
        require(top in site.loops, "{1} is not a loop around {0}", site, top)
        require_reduction(site)
        require_transparent(top)
        for outer in site.reduction_loops:
            require(not outer.encloses(top), "{0} is inside {1}, which reduces", top, outer)
        _require_each_point_once(site, top)
        init = _init_block(site)
        for other in top.blocks:
            clashes = [
                b
                for b in site.outputs
                if other.order < site.order and touches(other.block.reads, b)
            ]
            clashes += [
                r.buffer
                for r in (*init.reads, *init.writes)
                if touches(other.block.writes, r.buffer)
            ]
            require(
                other is site or not clashes, "the init of {0} cannot move past {1}", site, other
            )

        block_ = site.block
        reads = [*block_.writes, *(r for r in block_.reads if not touches(block_.writes, r.buffer))]
        update = block_.replace(init=None, reads=reads, name_hint=f"{block_.name_hint}_update")
        edits: dict[Site, Edit] = {site: site.stmt.replace(block=update)}
        edits[top] = preceded_by(_init_nest(site, top, init))
        return self._new_block(self._commit(edits), init)


def require_reduction(site: BlockSite) -> None:
    require(site.block.init is not None, "{0} is not a reduction: it has no init", site)
    reason = "{0} is not a reduction: it may write one element from several spatial points"
    require(is_single_assignment(site), reason, site)
    require(starts_first(site), "{0} is not a reduction: its init does not run first", site)


def _require_each_point_once(site: BlockSite, top: LoopSite) -> None:
    found = loops_found(site, site.bindings(), top)
    for loop in site.loops[len(top.loops) :]:
        require(loop.var in found, "{0} may start afresh in each iteration of {1}", site, loop)


def _init_block(site: BlockSite) -> tir.Block:
    block = site.block
    spatial = [axis for axis in block.iter_vars if axis.iter_type == IterVar.DataPar]
    values: dict[tir.Var, tir.PrimExpr] = {axis.var: axis.domain.min for axis in block.iter_vars}
    values |= {axis.var: axis.var.renamed() for axis in spatial}
    draft = block.replace(
        iter_vars=spatial,
        reads=(),
        name_hint=f"{block.name_hint}_init",
        body=block.init,
        init=None,
        alloc_buffers=(),
    )
    require(not block.match_buffers, "the init of {0} cannot leave its views behind", site)
    inputs = [r for r in with_signature(draft).reads if not touches(block.writes, r.buffer)]
    is_own = any(site.allocates(region.buffer) for region in inputs)
    require(not is_own, "the init of {0} reads a buffer that the block allocates", site)
    return tir.substitute(draft.replace(reads=inputs), values)  # type: ignore[no-any-return]


def _init_nest(site: BlockSite, top: LoopSite, init: tir.Block) -> tir.Stmt:
    """The init block, in copies of the loops from `top` inward that move its variables."""
    bindings = list(site.bindings(IterVar.DataPar).values())
    used = set(tir.variables(*bindings))
    kept: list[tir.For] = []
    values: dict[tir.Var, tir.PrimExpr] = {}
    for loop in reversed(site.loops[len(top.loops) :]):
        values[loop.var] = loop.stmt.min
        if loop.var in used:
            kept.insert(0, loop.stmt)
            values[loop.var] = loop.var.renamed(f"{loop.var.name}_init")
            used.update(tir.variables(loop.stmt.domain))
    # A condition on the reduction alone holds at its start, unless there is nothing to reduce.
    reducing = {loop.var for loop in site.reduction_loops} - used
    others = {loop.var for loop in site.loops} - reducing
    parts = ((part, set(tir.variables(part))) for part in op.conjuncts(site.stmt.predicate))
    guards = [part for part, seen in parts if seen & others or not seen & reducing]
    nest = rewrapped(kept, tir.BlockRealize(bindings, op.all(*guards), init))
    return rebound(nest, values)
