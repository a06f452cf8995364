"""Primitives that stage one access of a block in a buffer indexed by the block's variables."""

from __future__ import annotations

from treadle import tir
from treadle.analysis.dependence import (
    Access,
    is_self_contained,
    is_single_assignment,
    loops_below,
    same_region,
)
from treadle.analysis.nest import BlockSite, Site, is_one
from treadle.arith import AffineMap, Poly
from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite
from treadle.schedule.base import BufferName, primitive
from treadle.schedule.caches import copy_block, innermost_shared, require_sole_definition
from treadle.schedule.domains import applied
from treadle.schedule.edits import Edit, allocating, followed_by, like, preceded_by
from treadle.schedule.handles import BlockRV
from treadle.schedule.layouts import Layouts, MapLike
from treadle.schedule.legality import (
    RefusalError,
    require,
    require_elementwise,
    require_final,
    require_pipeline,
    require_storage_scope,
)
from treadle.schedule.placement import placed
from treadle.tir import BufferLoad, BufferRegion, IterVar


class Reindexing(Layouts):
    @primitive
    def reindex(self, block: BlockRV | str, buffer: BufferName) -> BlockRV:
        """Stage an access in a buffer with an axis for each variable that the access uses."""
        site = self._block(block)
        region = self._region(site, buffer)
        axes = _axes_used(site, region)
        shape = [axis.domain.extent for axis in axes]
        cache = like(
            region.buffer,
            f"{region.buffer.name}_reindex",
            shape=shape,
            strides=(),
            axis_separators=(),
        )
        return self._restage(site, region, BufferLoad(cache, [a.var for a in axes]))

    @primitive
    def reindex_cache_read(
        self, block: BlockRV | str, read_buffer_index: int, storage_scope: str, index_map: MapLike
    ) -> BlockRV:
        """`reindex` a read, at the indices to which a map takes the block's variables."""
        site = self._block(block)
        region = self._indexed_region(site, "read", "read_buffer_index")
        return self._restage(site, region, self._element(site, region, storage_scope, index_map))

    @primitive
    def reindex_cache_write(
        self, block: BlockRV | str, write_buffer_index: int, storage_scope: str, index_map: MapLike
    ) -> BlockRV:
        """`reindex` a write, at the indices to which a map takes the block's variables."""
        site = self._block(block)
        region = self._indexed_region(site, "write", "write_buffer_index")
        return self._restage(site, region, self._element(site, region, storage_scope, index_map))

    def _element(
        self, site: BlockSite, region: BufferRegion, scope: str, index_map: MapLike
    ) -> BufferLoad:
        """The element of a new buffer that stands for an access."""
        require_storage_scope(scope)
        extents = [axis.domain.extent for axis in site.block.iter_vars]
        mapping, separators = self._index_map(index_map, extents, site)
        pairs = zip(site.block.iter_vars, mapping.initial_indices, strict=True)
        indices = applied(mapping, [axis.var.astype(own.dtype) for axis, own in pairs])
        domains = {axis.var: axis.domain for axis in _axes_used(site, region)}
        others = site.bindings().keys() - domains.keys()
        fits = (
            others.isdisjoint(tir.variables(*indices))
            and AffineMap(indices, domains, facts=site.facts()).is_injective
        )
        require(
            fits,
            "the index map is not one-to-one on the variables that the access of {0} uses",
            site,
        )
        try:
            shape = mapping.map_shape(extents, site.facts())
        except BadValueError as error:
            raise RefusalError(str(error), site) from None
        name = f"{region.buffer.name}_{scope}"
        return BufferLoad(
            like(region.buffer, name, scope, shape=shape, strides=(), axis_separators=separators),
            indices,
        )

    def _restage(self, site: BlockSite, region: BufferRegion, element: BufferLoad) -> BlockRV:
        buffer, scope = region.buffer, site.scope
        require_pipeline(self._version(site), scope)
        is_write = buffer in site.outputs
        if is_write:
            require_sole_definition(site, buffer)
            require(
                is_single_assignment(site),
                f"{{0}} may write an element of {buffer.name} twice",
                site,
            )
            neighbours = [reader for reader in scope.readers(buffer) if reader.order > site.order]
        else:
            require_final(site, buffer)
            neighbours = scope.writers(buffer)
        shared = [loop for other in neighbours if (loop := innermost_shared(site, other))]
        loop = max(shared, key=lambda loop: loop.order, default=None)
        holder, axes = loop or scope, _axes_used(site, region)
        facts = holder.inner_facts()
        image = (
            Access.of_variables(site, (a.var for a in axes)).bound().image(loops_below(loop, site))
        )
        copies = [IterVar(axis.domain, axis.var.renamed(), IterVar.DataPar) for axis in axes]
        points = [Poly.of(copy.var) for copy in copies]
        spans, guards = image.bounds(), []
        if loop is None and self._is_whole(site):
            spans = [None] * len(axes)
        elif is_write:
            if (box := image.box()) is None:
                raise RefusalError(f"what {site} writes to {buffer.name} is not a box", site)
            guards = box.guards_at(points, facts)
        renamed = {axis.var: copy.var for axis, copy in zip(axes, copies, strict=True)}
        ends = [tir.substitute(end, renamed) for end in (_access(site, region), element)]
        copy = copy_block(element.buffer.name, copies, *ends[:: -1 if is_write else 1])
        stmt = placed(
            copy, dict(zip(renamed.values(), spans, strict=True)), facts, loop is None, guards
        )

        def redirected(node: Node) -> Node | None:
            if isinstance(node, BufferRegion) and node.buffer is buffer:
                return BufferRegion.coerce(element)  # type: ignore[no-any-return]
            if isinstance(node, BufferLoad | tir.BufferStore) and node.buffer is buffer:
                return node.replace(buffer=element.buffer, indices=element.indices)
            return None

        user = site.stmt.replace(block=rewrite(site.block, redirected))
        insert, beside = (followed_by if is_write else preceded_by)(stmt), holder.child_toward(site)
        edits: dict[Site, Edit] = {site: user, scope: allocating(scope, element.buffer)}
        edits[beside] = insert(user) if beside is site else insert
        partial = [] if self._is_whole(site) else [copy]
        return self._new_block(
            self._commit(edits, moved=[buffer, element.buffer], partial=partial), copy
        )


def _access(site: BlockSite, region: BufferRegion) -> BufferLoad:
    """The one element of a buffer that a block touches, which must exist at each of its points."""
    buffer, facts = region.buffer, site.inner_facts()
    require_elementwise(site, buffer)
    others = (r for r in (*site.block.reads, *site.block.writes) if r.buffer is buffer)
    is_point = all(is_one(axis.extent) for axis in region.region) and is_self_contained(site)
    is_point &= all(same_region(region, other, facts) for other in others)
    require(is_point, f"{{0}} touches several elements of {buffer.name}", site)
    indices = [axis.min for axis in region.region]
    is_inside = all(
        facts.within(facts.poly(i), facts.poly(n))
        for i, n in zip(indices, buffer.shape, strict=True)
    )
    require(is_inside, f"at some points, the index of {{0}} may lie outside {buffer.name}", site)
    return BufferLoad(buffer, [i if i.is_atom else facts.simplify(i) for i in indices])


def _axes_used(site: BlockSite, region: BufferRegion) -> list[IterVar]:
    used = set(tir.variables(_access(site, region)))
    axes = [axis for axis in site.block.iter_vars if axis.var in used]
    require(all(axis.domain.min == 0 for axis in axes), "a domain of {0} does not start at 0", site)
    return axes
