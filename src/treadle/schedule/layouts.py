"""Primitives that change how a buffer is laid out, or how a block's domain is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tir
from treadle.analysis.dependence import is_single_assignment, starts_first
from treadle.analysis.nest import BlockSite, LoopSite, Nest, Site, sizes_of
from treadle.arith import Facts
from treadle.arith.facts import reads_state
from treadle.errors import BadValueError
from treadle.ir.traversal import walk
from treadle.schedule.base import BufferName, ScheduleBase, primitive
from treadle.schedule.domains import applied, in_own_loops, over_new_axes, own_nest
from treadle.schedule.edits import reindexed, widest, with_buffer
from treadle.schedule.handles import BlockRV
from treadle.schedule.legality import RefusalError, require, require_defined, require_elementwise
from treadle.schedule.padding import Padding, PadLike
from treadle.tir import IndexMap, IterVar, PrimExpr, Range, op

MapLike = IndexMap | Callable[..., Any]


class Layouts(ScheduleBase):
    @primitive
    def set_axis_separator(
        self, block: BlockRV | str, buffer: BufferName, axis_separators: Sequence[int] | None
    ) -> None:
        """Cut a buffer's axes into groups, each of which flattens to one physical dimension."""
        site = self._block(block)
        old = self._region(site, buffer).buffer
        self._arguments["axis_separators"] = cuts = list(map(int, axis_separators or ()))
        fits = cuts == sorted(cuts) and all(0 <= cut <= len(old.shape) for cut in cuts)
        require(fits, f"{cuts} are no rising positions among the axes of {old.name}", site)
        require_defined(site, old)
        func = with_buffer(site.nest.func, old, old.replace(axis_separators=cuts))
        self._replace(self._version(site), func)

    @primitive
    def transform_layout(
        self,
        block: BlockRV | str,
        buffer: BufferName,
        index_map: MapLike,
        pad_value: PadLike = None,
        *,
        assume_injective_transform: bool = False,
        axis_separators: Sequence[int] = (),
    ) -> None:
        """Move each element of a buffer, an allocated one or a parameter, to its mapped index.

        A map that leaves gaps needs `assume_injective_transform`, or a `pad_value` to fill them:
        a number, or a function of the new indices.
        """
        site = self._block(block)
        old = self._region(site, buffer).buffer
        require_defined(site, old)
        mapping, separators = self._index_map(index_map, old.shape, site)
        self._arguments["axis_separators"] = separators = separators or list(axis_separators)
        version = self._version(site)
        if list(mapping.final_indices) == list(mapping.initial_indices):
            func = with_buffer(site.nest.func, old, old.replace(axis_separators=separators))
            self._replace(version, func)
            return
        require(not old.strides, f"{old.name} has strides, which fix its layout", site)
        require_elementwise(site.nest.root, old)
        shape, inverse, gaps = inverted(mapping, old.shape, site)
        new = old.replace(shape=shape, axis_separators=separators)
        padding = None if pad_value is None else Padding(old, new, inverse, gaps, pad_value, site)
        self._arguments["pad_value"] = padding and padding.recorded
        reason = f"the index map leaves gaps in {old.name}, and no pad_value is given"
        require(gaps is None or padding is not None or assume_injective_transform, reason, site)

        def move(indices: Sequence[PrimExpr]) -> list[PrimExpr]:
            require(
                all(i.dtype.lanes == 1 for i in indices), f"{old.name} has vector accesses", site
            )
            pairs = zip(mapping.initial_indices, indices, strict=True)
            values = {var: op.cast(index, var.dtype) for var, index in pairs}
            return [tir.substitute(final, values) for final in mapping.final_indices]

        func = reindexed(site.nest.func, old, new, move, all_ranges(site.nest))
        nest = self._replace(version, tir.substitute(func, {old: new}))
        if padding is not None and gaps is not None:
            edits, heirs, partial = padding.edits(nest)
            self._commit(edits, heirs=heirs, partial=partial)

    @primitive
    def transform_block_layout(self, block: BlockRV | str, index_map: MapLike) -> None:
        """Give a block new variables, one-to-one with the old, and a new loop for each."""
        site = self._block(block)
        axes = site.block.iter_vars
        mapping, _ = self._index_map(index_map, [axis.domain.extent for axis in axes], site)
        top = own_nest(site)
        if top is None:
            raise RefusalError(f"{site} does not run over its domain in loops of its own", site)
        reason = "{0} may depend on the order of its points"
        require(is_single_assignment(site) and starts_first(site), reason, site)
        require(
            all(axis.domain.min == 0 for axis in axes), "a domain of {0} does not start at 0", site
        )
        shape, inverse, padding = inverted(mapping, [axis.domain.extent for axis in axes], site)
        require(padding is None, "the index map leaves gaps in the domain of {0}", site)
        kinds = {
            var: axis.iter_type for var, axis in zip(mapping.initial_indices, axes, strict=True)
        }
        new_axes = []
        for position, (index, extent) in enumerate(zip(mapping.final_indices, shape, strict=True)):
            used = {kinds[var] for var in tir.variables(index) if var in kinds} or {IterVar.DataPar}
            require(len(used) == 1, "a new variable of {0} mixes spatial and reduction ones", site)
            new_axes.append(IterVar(Range(extent), f"v{position}", used.pop()))
        # A variable that is only moved stays one, even where it has a single value.
        moved = {i: a.var for i, a in zip(mapping.final_indices, new_axes, strict=True)}
        solved = zip(
            mapping.initial_indices, applied(inverse, [a.var for a in new_axes]), strict=True
        )
        point = [moved.get(old, value) for old, value in solved]
        new = over_new_axes(site, new_axes, dict(zip(site.bindings(), point, strict=True)))
        self._commit({top: in_own_loops(new)}, heirs={site: new})

    def _index_map(
        self, given: MapLike, shape: Sequence[PrimExpr], site: Site
    ) -> tuple[IndexMap, list[int]]:
        """A map over a shape, with its axis separators. The trace keeps it as an `IndexMap`."""
        dtype = widest(shape)
        separators: list[int] = []
        if not isinstance(given, IndexMap):
            given, separators = IndexMap.from_func_with_separators(
                given, len(shape), index_dtype=dtype
            )
        self._arguments["index_map"] = given
        rank = len(given.initial_indices)
        require(rank == len(shape), f"the index map takes {rank} indices, not {len(shape)}", site)
        final = [self._value(index) for index in given.final_indices]
        defined = {*given.initial_indices, *sizes_of(site.nest.func)}
        for var in tir.variables(*final):
            require(
                var in defined,
                f"the index map uses {var.name}, which is no size of the function",
                site,
            )
        require(not any(map(reads_state, final)), "the index map loads from a buffer", site)
        return given.replace(final_indices=final, inverse_index_map=None).with_dtype(
            dtype
        ), separators


def inverted(
    mapping: IndexMap, shape: Sequence[PrimExpr], site: Site
) -> tuple[list[PrimExpr], IndexMap, PrimExpr | None]:
    """The shape that a map gives, its inverse, and the condition on that for a gap, if any."""
    facts = site.nest.facts.copy()
    for divisor in (
        part.b for part in walk(mapping) if isinstance(part, tir.FloorDiv | tir.FloorMod)
    ):
        if set(mapping.initial_indices).isdisjoint(tir.variables(divisor)):
            facts.assume(divisor >= 1)  # the caller's word
    try:
        new_shape = mapping.map_shape(shape, facts)
        inverse, gaps = mapping.non_surjective_inverse(shape, facts)
    except BadValueError as error:
        raise RefusalError(str(error), site) from None
    return new_shape, inverse, None if isinstance(gaps, tir.IntImm) and not gaps else gaps


def all_ranges(nest: Nest) -> Facts:
    """The range of every variable of a function."""
    facts = nest.facts.copy()
    for site in nest.sites:
        if isinstance(site, LoopSite):
            facts.bind(site.var, site.stmt.domain)
        elif isinstance(site, BlockSite):
            for axis in site.block.iter_vars:
                facts.bind(axis.var, axis.domain)
    return facts
