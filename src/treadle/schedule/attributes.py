"""Primitives that change what is said of a loop, a block or a buffer, and move nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import tir
from treadle.analysis.nest import BlockSite, LoopSite, Site
from treadle.dtype import DataType
from treadle.ir.containers import freeze
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.schedule.base import ScheduleBase, primitive
from treadle.schedule.domains import applied
from treadle.schedule.edits import changing_block, like, with_buffer
from treadle.schedule.handles import BlockRV, ExprRV, LoopRV
from treadle.schedule.layouts import MapLike
from treadle.schedule.legality import require, require_defined, require_storage_scope
from treadle.tir import Buffer, op

_ALIGNMENTS = "buffer_dim_align"


class Attributes(ScheduleBase):
    @primitive
    def annotate(
        self, block_or_loop: LoopRV | BlockRV | str, ann_key: str, ann_val: ExprRV | Any
    ) -> None:
        """Add an annotation: a number, a string, or a list or dict of such."""
        site = self._site(block_or_loop)
        require(ann_key not in _annotations(site), f"{{0}} already has {ann_key!r}", site)
        self._annotate(site, {**_annotations(site), ann_key: freeze(self._resolved(ann_val))})

    @primitive
    def unannotate(self, block_or_loop: LoopRV | BlockRV | str, ann_key: str) -> None:
        site = self._site(block_or_loop)
        require(ann_key in _annotations(site), f"{{0}} has no annotation {ann_key!r}", site)
        self._annotate(site, {k: v for k, v in _annotations(site).items() if k != ann_key})

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._resolved, value))
        if isinstance(value, Mapping):
            return {key: self._resolved(item) for key, item in value.items()}
        if isinstance(value, tir.PrimExpr) and not value.dtype.is_handle and tir.variables(value):
            return self._value(value)
        return value

    def _annotate(self, site: Site, annotations: Mapping[str, Any]) -> None:
        if isinstance(site, LoopSite):
            self._commit({site: site.stmt.replace(annotations=annotations)})
        else:
            self._commit({site: changing_block(annotations=annotations)})

    @primitive
    def set_scope(
        self, block: BlockRV | str, buffer_index: int | str | Buffer, storage_scope: str
    ) -> None:
        """Put an allocated buffer that a block writes in another kind of memory."""
        site, old = self._allocated(block)
        require_storage_scope(storage_scope)
        new = like(old, scope=storage_scope)
        self._replace(self._version(site), with_buffer(site.nest.func, old, new))

    @primitive
    def unsafe_set_dtype(self, block: BlockRV | str, buffer_index: int, dtype: str) -> None:
        """Store an allocated buffer as another type, which may change the result."""
        site, old = self._allocated(block)
        kind = DataType(dtype)
        new = {old: like(old, dtype=kind)}
        for view in find(tir.MatchBufferRegion, site.nest.func):
            if view.source.buffer in new:
                new[view.buffer] = like(view.buffer, dtype=kind)

        def converted(node: Node) -> Node | None:
            if isinstance(node, tir.BufferLoad) and node.buffer in new:
                return op.cast(node.replace(buffer=new[node.buffer]), node.dtype)
            if isinstance(node, tir.BufferStore) and node.buffer in new:
                value = op.cast(node.value, kind.with_lanes(node.value.dtype.lanes))
                return node.replace(buffer=new[node.buffer], value=value)
            return None

        self._replace(self._version(site), tir.substitute(rewrite(site.nest.func, converted), new))

    @primitive
    def storage_align(
        self, block: BlockRV | str, buffer_index: int, axis: int, factor: int, offset: int
    ) -> None:
        """Ask that the stride of one axis of an allocated buffer be `factor * k + offset`."""
        site, buffer = self._allocated(block)
        rank = len(buffer.shape)
        require(-rank <= axis < rank, f"{buffer.name} has {rank} axes, and no axis {axis}", site)
        require(factor > 0, f"the factor must be positive, not {factor}", site)
        known = site.block.annotations.get(_ALIGNMENTS, ())
        is_valid = all(isinstance(entry, Sequence) and len(entry) == 4 for entry in known)
        require(is_valid, f"each {_ALIGNMENTS} of {{0}} must be a list of four numbers", site)
        place = [self._arguments["buffer_index"], axis % rank]
        entries = [*(e for e in known if list(e[:2]) != place), [*place, factor, offset % factor]]
        self._annotate(site, {**site.block.annotations, _ALIGNMENTS: freeze(entries)})

    def _allocated(self, block: BlockRV | str) -> tuple[BlockSite, Buffer]:
        site = self._block(block)
        buffer = self._indexed_region(site, "write", "buffer_index").buffer
        is_allocated = any(other.allocates(buffer) for other in site.nest.blocks)
        require(is_allocated, f"{buffer.name}, which {{0}} writes, is not allocated here", site)
        require_defined(site, buffer)
        return site, buffer

    @primitive
    def reorder_block_iter_var(self, block: BlockRV | str, new_order: Sequence[int]) -> None:
        """List a block's variables in another order."""
        site = self._block(block)
        order, count = list(map(int, new_order)), len(site.block.iter_vars)
        require(
            sorted(order) == list(range(count)), f"{order} is no order of {count} variables", site
        )
        new = site.block.replace(iter_vars=[site.block.iter_vars[k] for k in order])
        values = [site.stmt.iter_values[k] for k in order]
        self._commit({site: site.stmt.replace(iter_values=values, block=new)})

    @primitive
    def unsafe_hide_buffer_access(
        self, block: BlockRV | str, buf_type: str, buf_index_array: Sequence[int]
    ) -> None:
        """Drop regions from a block's signature. Later steps no longer see those dependences."""
        site = self._block(block)
        require(
            buf_type in ("read", "write"), f'expected "read" or "write", not {buf_type!r}', site
        )
        regions, hidden = getattr(site.block, f"{buf_type}s"), set(map(int, buf_index_array))
        reason = f"{{0}} {buf_type}s {len(regions)} regions, so {sorted(hidden)} are not all of it"
        require(hidden <= set(range(len(regions))), reason, site)
        kept = [region for k, region in enumerate(regions) if k not in hidden]
        self._commit({site: changing_block(**{f"{buf_type}s": kept})})

    @primitive
    def annotate_buffer_access(
        self,
        block: BlockRV | str,
        buffer_index: int,
        buf_type: str,
        gen_new_ranges: MapLike,
    ) -> None:
        """State a region that a block reads or writes. Later steps take the caller's word for it.

        The function takes the block's variables, and gives an index or `(start, stop)` per axis.
        """
        site = self._block(block)
        require(
            buf_type in ("read", "write"), f'expected "read" or "write", not {buf_type!r}', site
        )
        buffer = self._indexed_region(site, buf_type, "buffer_index").buffer
        variables, facts = list(site.bindings()), site.nest.facts.copy()
        own = [var.renamed() for var in variables]
        if isinstance(gen_new_ranges, tir.IndexMap):
            given = applied(gen_new_ranges, own)
        else:
            given = list(gen_new_ranges(*own))
        if len(given) == len(buffer.shape):  # the trace keeps every start and stop, in one list
            given = [
                end
                for axis in given
                for end in (axis if isinstance(axis, Sequence) else (axis, axis + 1))
            ]
        require(
            len(given) == 2 * len(buffer.shape), f"{buffer.name} has {len(buffer.shape)} axes", site
        )
        self._arguments["gen_new_ranges"] = ends = tir.IndexMap(own, given)
        starts, stops = (applied(ends, variables)[k::2] for k in (0, 1))
        axes = [
            tir.Range.from_min_extent(a, facts.simplify(b - a))
            for a, b in zip(starts, stops, strict=True)
        ]
        position, key = self._arguments["buffer_index"], f"explicit_{buf_type}_region"
        regions = list(getattr(site.block, f"{buf_type}s"))
        regions[position] = tir.BufferRegion(buffer, axes)
        stated = sorted({position, *map(int, site.block.annotations.get(key, ()))})
        annotations = {**site.block.annotations, key: freeze(list(map(tir.const, stated)))}
        self._commit({site: changing_block(annotations=annotations, **{f"{buf_type}s": regions})})

    @primitive
    def enter_postproc(self) -> None:
        """Mark the place in the trace from which a search's post-processing starts."""


def _annotations(site: Site) -> Mapping[str, Any]:
    assert isinstance(site, LoopSite | BlockSite)
    return site.stmt.annotations if isinstance(site, LoopSite) else site.block.annotations
