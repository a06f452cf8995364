"""Primitives for the border of a domain: one that fills it apart, and one that rounds it up."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from treadle import tir
from treadle.analysis import with_signature
from treadle.analysis.dependence import has_plain_bindings
from treadle.analysis.nest import BlockSite, LoopSite, Site, is_one
from treadle.analysis.regions import Span, range_of, span_of
from treadle.arith import Poly
from treadle.arith.facts import reads_state
from treadle.ir.node import Node
from treadle.ir.structural import StructuralKey
from treadle.ir.traversal import rewrite, walk
from treadle.schedule.base import ScheduleBase, primitive
from treadle.schedule.domains import in_own_loops, over_new_axes, own_nest, spatial_axes
from treadle.schedule.edits import (
    Edit,
    allocating,
    condition,
    innermost_block,
    like,
    rewrapped,
    with_fresh_variables,
)
from treadle.schedule.handles import BlockRV, LoopRV
from treadle.schedule.inlining import only_store
from treadle.schedule.legality import (
    RefusalError,
    reduction_of,
    require,
    require_complete,
    require_pipeline,
)
from treadle.schedule.loops import require_simple
from treadle.tir import Buffer, BufferLoad, BufferStore, IterVar, PrimExpr, Range, Stmt, Var, op
from treadle.tir.builtin import IF_THEN_ELSE


class Borders(ScheduleBase):
    @primitive
    def decompose_padding(self, block: BlockRV | str, loop: LoopRV) -> BlockRV:
        """Take apart a block that stores `if_then_else(inside, value, pad)`.

        A new block, just before `loop`, stores `pad` everywhere, and is returned. The old one then
        stores `value` on the box where `inside` holds.
        """
        site, top = self._block(block), self._loop(loop)
        require(top in site.loops, "{1} is not a loop around {0}", site, top)
        require_pipeline(self._version(site), site.scope)
        require_complete(site)
        store = only_store(site)
        match store.value:
            case tir.Call(args=[inside, value, pad]) if store.value.op is IF_THEN_ELSE:
                pass
            case tir.Select(condition=inside, true_value=value, false_value=pad):
                pass
            case _:
                raise RefusalError(f"{site} does not choose between a value and padding", site)
        require(not reads_state(pad), "the padding of {0} is loaded from a buffer", site)
        spans = _interior(site, inside)
        loops = site.loops[len(top.loops) :]
        units = {outer.var: outer.stmt.min for outer in top.loops if is_one(outer.stmt.extent)}
        bindings = [tir.substitute(binding, units) for binding in site.stmt.iter_values]
        name = f"{site.block.name_hint}_pad_const"
        filler = site.block.replace(name_hint=name, reads=(), body=store.replace(value=pad))
        realize = site.stmt.replace(iter_values=bindings, block=filler)
        fill = with_fresh_variables(rewrapped([each.stmt for each in loops], realize))

        copier = site.block.replace(body=store.replace(value=value))
        narrowed, extents = _narrowed(site, realize.replace(block=copier), spans, loops)

        def resized(each: LoopSite, stmt: tir.For) -> Stmt:
            stmt = stmt.replace(extent=extents.get(each, stmt.extent))
            return tir.sequence([fill, stmt]) if each is top else stmt

        edits: dict[Site, Edit] = {each: functools.partial(resized, each) for each in loops}
        edits[site] = narrowed
        blocks = [innermost_block(fill), narrowed.block]
        return self._new_block(self._commit(edits, moved=site.outputs, partial=blocks), blocks[0])

    def can_decompose_padding(self, block: BlockRV | str, loop: LoopRV) -> bool:
        """Whether `decompose_padding` would be accepted."""
        return self._accepts(lambda: self.decompose_padding(block, loop))

    @primitive
    def pad_einsum(self, block: BlockRV | str, padding: Sequence[int]) -> None:
        """Round the extent of each variable of a block up to a multiple of its `padding`.

        Operands that this outgrows are copied into buffers padded with zeros, and the result out.
        """
        site = self._block(block)
        require_pipeline(self._version(site), site.scope)
        require_complete(site, reduction=True)
        store = only_store(site)
        top = own_nest(site)
        if top is None or top.loops or not has_plain_bindings(site):
            raise RefusalError(f"{site} does not have one loop of its own for each variable", site)
        for loop in site.loops:
            require_simple(loop)
        self._arguments["padding"] = multiples = list(map(int, padding))
        extents = _rounded_up(site, multiples)
        _require_zeros_harmless(site, extents)
        stages: dict[StructuralKey, tuple[BufferLoad, Buffer]] = {}

        def staged(node: Node) -> Node | None:
            if not isinstance(node, BufferLoad | BufferStore):
                return None
            if extents.keys().isdisjoint(tir.variables(*node.indices)):
                return None
            load = BufferLoad(node.buffer, node.indices)
            if (key := StructuralKey(load)) not in stages:
                stages[key] = load, _padded_buffer(site, load, extents)
            return node.replace(buffer=stages[key][1])

        axes = [
            a.replace(dom=Range(extents.get(a.var, a.domain.extent))) for a in site.block.iter_vars
        ]
        new = rewrite(site.block.replace(iter_vars=axes, reads=(), writes=()), staged)
        sizes = {value: extents.get(var) for var, value in site.bindings().items()}
        loops = [
            loop.stmt if (size := sizes.get(loop.var)) is None else loop.stmt.replace(extent=size)
            for loop in site.loops
        ]
        inputs = [pair for pair in stages.values() if pair[0].buffer is not store.buffer]
        outputs = [pair for pair in stages.values() if pair[0].buffer is store.buffer]
        parts = [
            *(_copy_in(load.buffer, padded) for load, padded in inputs),
            rewrapped(loops, site.stmt.replace(block=with_signature(new))),
            *(_copy_out(padded, load.buffer) for load, padded in outputs),
        ]
        buffers = (padded for _, padded in (*inputs, *outputs))
        self._commit({top: tir.sequence(parts), site.scope: allocating(site.scope, *buffers)})


def _interior(site: BlockSite, inside: PrimExpr) -> dict[Var, Span]:
    """The range of each variable that a condition narrows, which must be all that it does."""
    facts = site.inner_facts()
    spans: dict[Var, Span] = {}
    domains = {axis.var: span_of(axis.domain, facts) for axis in site.block.iter_vars}
    reason = "the condition of {0} is more than bounds on single variables"
    for part in op.conjuncts(inside):
        slacks = None if reads_state(part) else facts.slacks(part)
        require(slacks is not None, reason, site)
        for slack in slacks or ():
            if facts.nonnegative(slack):
                continue
            used = list(slack.variables & domains.keys())
            require(len(used) == 1, reason, site)
            [var], own = used, Poly.of(used[0])
            first, last = spans.get(var, domains[var])
            if var not in (slack - own).variables:
                spans[var] = facts.maximum(first, own - slack), last
            else:
                require(var not in (slack + own).variables, reason, site)
                spans[var] = first, facts.minimum(last, slack + own)
    require(bool(spans), "the condition of {0} always holds: there is no padding", site)
    for first, last in spans.values():
        require(not facts.nonnegative(first - last - 1), "{0} is all padding", site)
    return spans


def _narrowed(
    site: BlockSite, realize: tir.BlockRealize, spans: Mapping[Var, Span], loops: Sequence[LoopSite]
) -> tuple[tir.BlockRealize, dict[LoopSite, PrimExpr]]:
    """A block over part of its domain, with the new extents of the loops that can shrink to it."""
    facts = site.facts()
    axes, bindings, shifts, slacks, extents = [], [], {}, [], {}
    for axis, value in zip(site.block.iter_vars, realize.iter_values, strict=True):
        if axis.var in spans:
            first, last = spans[axis.var]
            box = range_of((first, last), axis.dtype, facts)
            shifts[axis.var] = axis.var + box.min
            loop = next((loop for loop in loops if loop.var is value), None)
            if loop is not None and _is_dedicated(loop, site, axis):
                extents[loop] = op.cast(box.extent, loop.var.dtype)
            else:
                slacks += [facts.poly(value) - first, last - facts.poly(value)]
                value = facts.expr(facts.poly(value) - first, axis.dtype)
            axis = axis.replace(dom=Range(box.extent))
        axes.append(axis)
        bindings.append(value)
    block = over_new_axes(site, axes, shifts, realize.block)
    predicate = op.all(condition(slacks, facts), *op.conjuncts(realize.predicate))
    return tir.BlockRealize(bindings, predicate, block), extents


def _is_dedicated(loop: LoopSite, site: BlockSite, axis: IterVar) -> bool:
    """Whether a loop does nothing but take one variable of a block through its domain."""
    others = [value for var, value in site.bindings().items() if var is not axis.var]
    uses = tir.variables(site.stmt.predicate, *others, *(each.stmt.domain for each in site.loops))
    facts = site.nest.facts
    return (
        loop.blocks == [site]
        and loop.var not in set(uses)
        and bool(loop.stmt.min == 0)
        and loop.stmt.step is None
        and span_of(loop.stmt.domain, facts) == span_of(axis.domain, facts)
    )


def _rounded_up(site: BlockSite, multiples: Sequence[int]) -> dict[Var, PrimExpr]:
    """The new extent of each variable that is not a multiple already."""
    axes, facts, extents = site.block.iter_vars, site.facts(), {}
    fits = len(multiples) == len(axes) and all(multiple > 0 for multiple in multiples)
    require(fits, f"{{0}} needs {len(axes)} positive multiples, not {multiples}", site)
    for axis, multiple in zip(axes, multiples, strict=True):
        extent = facts.poly(axis.domain.extent)
        rounded = facts.divide(extent + multiple - 1, Poly.of(multiple))[0] * multiple
        if rounded != extent:
            extents[axis.var] = facts.expr(rounded, axis.dtype)
    return extents


def _require_zeros_harmless(site: BlockSite, extents: Mapping[Var, PrimExpr]) -> None:
    """The added points overwrite no result, divide by no zero, and add only zeros to a sum."""
    for var in extents.keys() & site.bindings(IterVar.DataPar).keys():
        is_index = var in set(tir.variables(*only_store(site).indices))
        require(is_index, f"{var.name} is not an index of what {{0}} writes", site)
    divisions = (tir.Div, tir.Mod, tir.FloorDiv, tir.FloorMod)
    for part in walk(site.block.body, *filter(None, [site.block.init])):
        if isinstance(part, divisions) and not part.dtype.is_float:
            is_fixed = extents.keys().isdisjoint(tir.variables(part.b))
            require(is_fixed, "{0} would divide an integer by its padding", site)
    for var in extents.keys() & site.bindings(IterVar.CommReduce).keys():
        reduction = reduction_of(site)
        is_sum = isinstance(reduction.combiner.result[0], tir.Add)
        reason = f"the terms of {{0}} may not be zero where {var.name} is padded"
        require(is_sum and _vanishes(reduction.terms[0], var), reason, site)


def _vanishes(term: PrimExpr, var: Var) -> bool:
    """Whether a term is zero if the loads that use `var` are. Zero times an infinity is not."""
    match term:
        case BufferLoad(indices=indices):
            return any(index is var for index in indices)
        case tir.Cast(value=value):
            return _vanishes(value, var)
        case tir.Mul(a=a, b=b):
            factors = [x for x in (a, b) if not (isinstance(x, tir.FloatImm) and x.value * 0 == 0)]
            zeros = [_vanishes(factor, var) for factor in factors]
            return any(zeros) and (all(zeros) or not term.dtype.is_float)
        case tir.Add(a=a, b=b) | tir.Sub(a=a, b=b):
            return _vanishes(a, var) and _vanishes(b, var)
    return False


def _padded_buffer(site: BlockSite, load: BufferLoad, extents: Mapping[Var, PrimExpr]) -> Buffer:
    """A buffer with room for an access, which must run over all of the old one."""
    buffer, facts, shape = load.buffer, site.facts(), []
    domains = {axis.var: axis.domain.extent for axis in site.block.iter_vars}
    for index, size in zip(load.indices, buffer.shape, strict=True):
        extent = domains.get(index) if isinstance(index, Var) else tir.const(1)
        is_whole = extent is not None and facts.equal(extent, size)
        is_whole &= isinstance(index, Var) or bool(index == 0)
        require(is_whole, f"an index of {buffer.name} in {{0}} is no variable that spans it", site)
        shape.append(extents.get(index, size) if isinstance(index, Var) else size)
    variables = [index for index in load.indices if isinstance(index, Var)]
    reason = f"{{0}} touches only a diagonal of {buffer.name}"
    require(len(set(variables)) == len(variables), reason, site)
    return like(buffer, f"{buffer.name}_pad", shape=shape, strides=())


def _copy_in(buffer: Buffer, padded: Buffer) -> Stmt:
    axes = spatial_axes(padded.shape)
    point = [axis.var for axis in axes]
    sizes = zip(point, buffer.shape, padded.shape, strict=True)
    inside = op.all(*(var < old for var, old, new in sizes if old is not new))
    value = op.if_then_else(inside, BufferLoad(buffer, point), tir.const(0, buffer.dtype))
    return _copying(padded.name, axes, BufferStore(padded, value, point))


def _copy_out(padded: Buffer, buffer: Buffer) -> Stmt:
    axes = spatial_axes(buffer.shape)
    point = [axis.var for axis in axes]
    return _copying(padded.name, axes, BufferStore(buffer, BufferLoad(padded, point), point))


def _copying(name: str, axes: Sequence[IterVar], store: BufferStore) -> Stmt:
    return in_own_loops(with_signature(tir.Block(axes, (), (), name, store)))
