"""A primitive that computes a block's index arithmetic ahead of it, into tables."""

from __future__ import annotations

from collections import Counter

from treadle import tir
from treadle.analysis.dependence import is_self_contained
from treadle.analysis.nest import BlockSite, Site, inside
from treadle.arith.facts import reads_state
from treadle.ir.node import Node
from treadle.ir.structural import StructuralKey
from treadle.ir.traversal import find, rewrite, walk
from treadle.schedule.base import ScheduleBase, primitive
from treadle.schedule.domains import in_own_loops, spatial_axes
from treadle.schedule.edits import Edit, allocating, innermost_block, preceded_by
from treadle.schedule.handles import BlockRV
from treadle.schedule.inlining import only_store
from treadle.schedule.legality import require, require_storage_scope, require_transparent
from treadle.tir import BufferLoad, BufferRegion, IterVar, PrimExpr
from treadle.tir.buffer import decl_buffer

_DIVISIONS = (tir.FloorDiv, tir.FloorMod, tir.Div, tir.Mod)


class Tables(ScheduleBase):
    @primitive
    def cache_index(
        self, block: BlockRV | str, storage_scope: str, cse_thresh: int = 0
    ) -> list[BlockRV]:
        """Look up the indices of a block's loads that divide, in tables that new blocks fill.

        With a positive `cse_thresh`, so too any expression of its variables that occurs as often.
        """
        site = self._block(block)
        require_storage_scope(storage_scope)
        require_transparent(site.scope)
        require(is_self_contained(site), "{0} uses loop variables directly", site)
        store = only_store(site)
        chosen = _worth_a_table(site, store, cse_thresh)
        lookups: dict[StructuralKey, BufferLoad] = {}
        fills: list[tir.Stmt] = []

        def looked_up(node: Node) -> Node | None:
            if isinstance(node, BufferLoad) and node.buffer is store.buffer:
                return node
            if not isinstance(node, PrimExpr) or (key := StructuralKey(node)) not in chosen:
                return None
            if key not in lookups:
                lookups[key], fill = _table(site, node, len(fills), storage_scope)
                fills.append(fill)
            return lookups[key]

        body = store.replace(value=rewrite(store.value, before=looked_up))
        if not fills:
            return []
        reads = [*site.block.reads, *map(BufferRegion.coerce, lookups.values())]
        user = site.stmt.replace(block=site.block.replace(body=body, reads=reads))
        top, insert = site.scope.child_toward(site), preceded_by(tir.sequence(fills))
        edits: dict[Site, Edit] = {site: user}
        edits[top] = insert(user) if top is site else insert
        edits[site.scope] = allocating(site.scope, *(load.buffer for load in lookups.values()))
        nest = self._commit(edits)
        return [self._new_block(nest, innermost_block(fill)) for fill in fills]


def _axes_of(site: BlockSite, expr: PrimExpr) -> list[IterVar]:
    used = set(tir.variables(expr))
    return [axis for axis in site.block.iter_vars if axis.var in used]


def _worth_a_table(site: BlockSite, store: tir.BufferStore, threshold: int) -> set[StructuralKey]:
    indices = (index for load in find(BufferLoad, store.value) for index in load.indices)
    wanted = [index for index in indices if any(isinstance(p, _DIVISIONS) for p in walk(index))]
    if threshold > 0:
        counts: Counter[StructuralKey] = Counter()
        stack: list[Node] = [store.value]
        while stack:
            part = stack.pop()
            if isinstance(part, PrimExpr) and not part.is_atom:
                counts[key := StructuralKey(part)] += 1
                wanted += [part] * (counts[key] == threshold)
                stack += part.children()
    return {StructuralKey(expr) for expr in wanted if _can_go_ahead(site, expr)}


def _can_go_ahead(site: BlockSite, expr: PrimExpr) -> bool:
    """Whether an expression can be computed at every point of the variables that it uses."""
    axes, facts = _axes_of(site, expr), site.scope.inner_facts()
    own = site.bindings().keys()
    if not axes or expr.dtype.lanes != 1 or reads_state(expr) or find(tir.Let, site.block.body):
        return False
    if any(a.domain.min != 0 or not own.isdisjoint(tir.variables(a.domain)) for a in axes):
        return False
    for axis in axes:
        inside(facts, axis.var, axis.domain)
    divisors = (p.b for p in walk(expr) if isinstance(p, _DIVISIONS) and not p.dtype.is_float)
    return all(facts.prove(divisor > 0) for divisor in divisors)


def _table(site: BlockSite, expr: PrimExpr, number: int, scope: str) -> tuple[BufferLoad, tir.Stmt]:
    """The load that stands for an expression, and the loops that fill its table."""
    used = _axes_of(site, expr)
    axes = spatial_axes([axis.domain.extent for axis in used])
    shape = [axis.domain.extent for axis in axes]
    table = decl_buffer(shape, expr.dtype, f"index_var_{number}", scope=scope)
    element = BufferLoad(table, [axis.var for axis in axes])
    value = tir.substitute(expr, {old.var: new.var for old, new in zip(used, axes, strict=True)})
    store = tir.BufferStore(table, value, element.indices)
    block = tir.Block(axes, (), [BufferRegion.coerce(element)], f"index_{number}", store)
    return BufferLoad(table, [axis.var for axis in used]), in_own_loops(block)
