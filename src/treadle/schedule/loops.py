"""Primitives that reshape loops, and that say how a loop runs."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from treadle import tir
from treadle.analysis import with_signature
from treadle.analysis.dependence import (
    Access,
    carrying_loops,
    is_self_contained,
    is_single_assignment,
    starts_first,
    variables_in,
)
from treadle.analysis.nest import BlockSite, LoopSite, Site, inside, is_one, touches
from treadle.arith import Facts, Poly
from treadle.arith.facts import reads_state
from treadle.ir.traversal import find, rewrite
from treadle.schedule.base import ScheduleBase, primitive
from treadle.schedule.edits import nested, rebound, rewrapped, widest
from treadle.schedule.handles import BlockRV, ExprRV, LoopRV
from treadle.schedule.legality import (
    is_concurrent,
    is_private,
    require,
    require_independent,
    require_started,
    require_transparent,
    written_under,
)
from treadle.tir import ForKind, IterVar, PrimExpr, Range, Var, op


class Loops(ScheduleBase):
    @primitive
    def split(
        self,
        loop: LoopRV,
        factors: Sequence[int | ExprRV | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopRV]:
        """Replace a loop by nested ones of the given extents, one of which may be None.

        Where their product may pass the loop's extent, what is inside gets a predicate.
        `disable_predication` is the caller's word that it does not.
        """
        site = self._loop(loop)
        require_simple(site)
        facts, old = site.facts(), site.stmt
        extents = self._extents(site, factors, facts)
        variables = [site.var.renamed(f"{site.var.name}_{k}") for k in range(len(extents))]
        loops = list(zip(variables, extents, strict=True))
        position: PrimExpr = variables[0]
        for var, extent in loops[1:]:
            position = position * extent + var
        excess = math.prod(map(facts.poly, extents), start=Poly.of(1)) - facts.poly(old.extent)
        is_exact = disable_predication or facts.nonnegative(-excess)
        guard = None if is_exact else position < old.extent
        strides = itertools.accumulate(extents[:0:-1], operator.mul, initial=1)
        value = functools.reduce(operator.add, map(operator.mul, variables, list(strides)[::-1]))
        tidy = _tidying(site, loops, [value], preserve_unit_iters)
        body = rebound(old.body, {site.var: value}, tidy, guard)
        return self._new_loops(self._commit({site: nested(loops, body)}), variables)

    def _extents(
        self, site: LoopSite, factors: Sequence[int | ExprRV | None], facts: Facts
    ) -> list[PrimExpr]:
        """The factors of a split, in the loop's type, with the missing one worked out."""
        dtype, total = site.var.dtype, facts.poly(site.stmt.extent)
        given = [self._value(factor) for factor in factors if factor is not None]
        require(bool(factors) and len(factors) - len(given) < 2, _FACTORS, site)
        inner = {s.var for s in (site, *site.descendants) if isinstance(s, LoopSite)}
        for factor in given:
            is_usable = factor.dtype.is_int and not reads_state(factor)
            is_usable &= inner.isdisjoint(tir.variables(factor))
            require(is_usable, "a factor of {0} is no integer that is known outside it", site)
            is_positive = not facts.nonnegative(-facts.poly(factor))
            require(is_positive, "a factor of {0} is not positive", site)
        product = math.prod(map(facts.poly, given), start=Poly.of(1))
        is_large = facts.interval(product)[0] > dtype.limits[1]
        require(not is_large, f"the product of the factors of {{0}} overflows {dtype}", site)
        if len(given) == len(factors):
            reason = "the product of the factors may be less than the extent of {0}"
            require(facts.nonnegative(product - total), reason, site)
        missing = facts.expr(facts.divide(total + product - 1, product)[0], dtype)
        known = (facts.expr(facts.poly(factor), dtype) for factor in given)
        return [missing if factor is None else next(known) for factor in factors]

    @primitive
    def fuse(self, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        """Replace some perfectly nested loops, outermost first, by one."""
        sites = list(map(self._loop, loops))
        require(bool(sites), "there is no loop to fuse")
        for outer, inner in itertools.pairwise(sites):
            require(outer.stmt.body is inner.stmt, "{1} is not the whole body of {0}", outer, inner)
        for position, site in enumerate(sites):
            require_simple(site)
            require_rectangular(site, sites[:position])
        dtype = widest(site.var for site in sites)
        fused = Var("_".join(site.var.name for site in sites) + "_fused", dtype)
        facts = sites[0].facts()
        extents = [facts.poly(site.stmt.extent) for site in sites]
        unsigned = [
            site for site, e in zip(sites, extents, strict=True) if not facts.nonnegative(e)
        ]
        require(len(unsigned) < 2, "the extents of {0} and {1} may both be negative", *unsigned)
        total = math.prod(extents, start=Poly.of(1))
        reason = f"the number of iterations from {{0}} inward overflows {dtype}"
        require(facts.interval(total)[0] <= dtype.limits[1], reason, sites[0])
        digits = _digits(fused, extents, facts)
        values = {s.var: op.cast(d, s.var.dtype) for s, d in zip(sites, digits, strict=True)}
        loop = fused, _as_written(facts.expr(total, dtype), [s.stmt.extent for s in sites], facts)
        tidy = _tidying(sites[-1], [loop], values.values(), preserve_unit_iters)
        body = rebound(sites[-1].stmt.body, values, tidy)
        [handle] = self._new_loops(self._commit({sites[0]: nested([loop], body)}), [fused])
        for block in self._loop(handle).blocks:
            require_started(block)
        return handle

    @primitive
    def reorder(self, *ordered_loops: LoopRV) -> None:
        """Put some loops of one perfect nest in this order. The others keep their places."""
        given = list(map(self._loop, ordered_loops))
        require(len(set(given)) == len(given), "a loop is given twice", *given)
        if len(given) < 2:
            return
        top, bottom = min(given, key=lambda s: s.order), max(given, key=lambda s: s.order)
        chain = [*bottom.loops[len(top.loops) :], bottom]
        require(set(given) <= set(chain), "the loops are not in one nest and one scope", *given)
        for outer, inner in itertools.pairwise(chain):
            require(outer.stmt.body is inner.stmt, "{1} is not the whole body of {0}", outer, inner)
        wanted = iter(given)
        order = [next(wanted) if loop in given else loop for loop in chain]
        for position, loop in enumerate(order):
            require_rectangular(loop, order[position + 1 :])
        require_transparent(top)
        self._require_affine(top)
        for loop in chain:
            _require_unordered(loop)
        written = written_under(bottom)
        for buffer in written:
            self._require_permutable(chain, order, buffer)
        body = rewrapped([loop.stmt for loop in order], bottom.stmt.body)
        self._commit({top: body}, moved=written if any(map(is_concurrent, chain)) else ())

    def _require_affine(self, top: LoopSite) -> None:
        identities = self._version(top).identities
        for site in (top, *top.descendants):
            reason = "{0} does not move the blocks under it in an affine way"
            require(identities[site.order].is_affine, reason, site)

    def _require_permutable(
        self, chain: Sequence[LoopSite], order: Sequence[LoopSite], buffer: tir.Buffer
    ) -> None:
        """The touches of each element keep their order, or are of a kind that has none."""
        if is_private(self._version(chain[0]), chain[-1], buffer):
            return
        site, *others = dict.fromkeys(site for site, _ in chain[-1].accesses(buffer))
        is_regular = not others and is_single_assignment(site)
        if is_regular and site.block.init is None and not touches(site.block.reads, buffer):
            if not site.reduction_loops:
                return
            is_regular = False
        carrying = carrying_loops(chain, buffer)
        if carrying == [loop for loop in order if loop in carrying]:
            return
        if not others and _writes_apart(site, buffer):
            return
        spatial = set(tir.variables(*site.bindings(IterVar.DataPar).values()))
        commutes = all(c in site.reduction_loops and c.var not in spatial for c in carrying)
        reason = f"{{0}} and {{1}} set the order in which an element of {buffer.name} is touched"
        require(is_regular and commutes and starts_first(site), reason, *carrying[:2])

    @primitive
    def add_unit_loop(self, block_or_loop: LoopRV | BlockRV | str) -> LoopRV:
        """Put a loop of one iteration around a block or a loop."""
        site = self._site(block_or_loop)
        require(site.parent is not None, "no loop can go around the root block", site)
        var = Var("u", site.loops[-1].var.dtype if site.loops else "int32")
        nest = self._commit({site: nested([(var, tir.const(1, var.dtype))], site.stmt)})
        return self._new_loops(nest, [var])[0]

    @primitive
    def parallel(self, loop: LoopRV) -> None:
        """Share a loop's iterations among threads."""
        self._make_concurrent(self._loop(loop), ForKind.PARALLEL)

    @primitive
    def vectorize(self, loop: LoopRV) -> None:
        """Run a loop's iterations as the lanes of vectors."""
        self._make_concurrent(self._loop(loop), ForKind.VECTORIZED)

    @primitive
    def bind(self, loop: LoopRV, thread_axis: str) -> None:
        """Run a loop on a GPU's threads. The threads of one block can share a reduction."""
        site = self._loop(loop)
        known = thread_axis.partition(".")[0] in ("blockIdx", "threadIdx", "vthread")
        require(known, f"{thread_axis!r} is not blockIdx, threadIdx or vthread", site)
        thread = IterVar(None, site.var.renamed(thread_axis), IterVar.ThreadIndex, thread_axis)
        self._make_concurrent(site, ForKind.THREAD_BINDING, thread)

    def _make_concurrent(
        self, site: LoopSite, kind: ForKind, thread: IterVar | None = None
    ) -> None:
        _require_unordered(site)
        self._require_affine(site)
        buffers = written_under(site)
        if thread is not None and thread.thread_tag.startswith("threadIdx"):
            reductions = (b for b in site.blocks if site in b.reduction_loops)
            shared = {out for b in reductions if is_single_assignment(b) for out in b.outputs}
            buffers = [buffer for buffer in buffers if buffer not in shared]
        require_independent(self._version(site), site, buffers)
        self._commit({site: site.stmt.replace(kind=kind, thread_binding=thread)})

    @primitive
    def unroll(self, loop: LoopRV) -> None:
        site = self._loop(loop)
        self._commit({site: site.stmt.replace(kind=ForKind.UNROLLED, thread_binding=None)})


_FACTORS = "a split of {0} takes some factors, of which at most one is None"


def require_simple(site: LoopSite) -> None:
    loop = site.stmt
    require(loop.kind is ForKind.SERIAL, f"{{0}} is {loop.kind.name.lower()}, not serial", site)
    require(not loop.annotations, "{0} has annotations", site)
    counts = loop.min == 0 and (loop.step is None or is_one(loop.step))
    require(bool(counts), "{0} does not count from 0 in steps of 1", site)
    require(not reads_state(loop.extent), "the extent of {0} is loaded from a buffer", site)


def _require_unordered(loop: LoopSite) -> None:
    for site in loop.blocks:
        for axis, value in zip(site.block.iter_vars, site.stmt.iter_values, strict=True):
            if axis.iter_type not in (IterVar.DataPar, IterVar.CommReduce):
                reason = f"{{0}} moves {axis.var.name}, whose order {{1}} may depend on"
                require(loop.var not in set(tir.variables(value)), reason, loop, site)


def _writes_apart(site: BlockSite, buffer: tir.Buffer) -> bool:
    """Whether the points of a spatial block with a loose signature write different elements.

    What a call does with the buffer's address cannot be seen. There, "spatial" is taken on trust.
    """
    block, spatial = site.block, site.bindings(IterVar.DataPar)
    if len(spatial) < len(block.iter_vars) or touches(block.reads, buffer):
        return False
    if not is_self_contained(site) or not spatial.keys().isdisjoint(tir.variables(*block.writes)):
        return False
    if buffer.data in variables_in(block):
        return True
    written = [region for region in with_signature(block).writes if touches([region], buffer)]
    return len(written) == 1 and Access.of(site, written[0]).variables_found().issuperset(spatial)


def require_rectangular(site: LoopSite, others: Sequence[LoopSite]) -> None:
    used = set(tir.variables(site.stmt.min, site.stmt.extent))
    for other in others:
        require(other.var not in used, "the range of {0} depends on {1}", site, other)


def _tidying(
    site: LoopSite,
    loops: Sequence[tuple[Var, PrimExpr]],
    values: Iterable[PrimExpr],
    keep_units: bool,
) -> Callable[[PrimExpr], PrimExpr]:
    """What simplifies a binding, but for one that is just the value of a replaced variable."""
    plain = set(map(id, values)) if keep_units else set()
    facts = functools.cache(lambda: binding_facts(site, loops, keep_units))
    return lambda binding: binding if id(binding) in plain else facts().simplify(binding)


def binding_facts(site: Site, loops: Sequence[tuple[Var, PrimExpr]], keep_units: bool) -> Facts:
    """The ranges of the loops around and inside a site, with `loops` in its place."""
    facts = site.nest.facts.copy()
    inner = (s for s in site.descendants if isinstance(s, LoopSite))
    domains = [(s.var, s.stmt.domain) for s in site.loops]
    domains += [(var, Range(extent)) for var, extent in loops]
    domains += [(s.var, s.stmt.domain) for s in inner]
    for position, (var, domain) in enumerate(domains):
        if keep_units and is_one(domain.extent):  # a wider range keeps the variable in sums
            domain = Range.from_min_extent(domain.min, domain.extent + 1)
        if position < len(site.loops) + len(loops):
            inside(facts, var, domain)
        else:  # this loop may be empty where another, beside it, is not
            facts.bind(var, domain)
    return facts


def _as_written(expr: PrimExpr, sources: Sequence[PrimExpr], facts: Facts) -> PrimExpr:
    """An expression whose minimums are spelled as they are in those from which it was derived."""
    written = {facts.poly(part): part for part in find(tir.Min, *sources)}
    return rewrite(expr, lambda p: written.get(facts.poly(p))) if written else expr


def _digits(fused: Var, extents: Sequence[Poly], facts: Facts) -> list[PrimExpr]:
    """The value of each loop variable at one iteration of the fused loop."""
    sizes = [facts.expr(extent, fused.dtype) for extent in extents]
    first = next((k for k, extent in enumerate(extents) if extent != 1), len(extents) - 1)
    are_terms = all(len(extent.terms) == 1 for extent in extents[first + 1 :])
    digits: list[PrimExpr] = []
    above: PrimExpr = fused
    stride = Poly.of(1)
    for position in reversed(range(first, len(extents))):
        inner, stride = facts.expr(stride, fused.dtype), stride * extents[position]
        if extents[position] == 0 or (extents[position] == 1 and position > first):
            digits.append(tir.const(0, fused.dtype))
        elif stride == 0:
            digits.append(fused)
        elif are_terms:
            part = fused if position == first else fused % facts.expr(stride, fused.dtype)
            digits.append(part // inner)
        else:  # the simplifier cannot see through a product of sums
            digits.append(above if position == first else above % sizes[position])
            above //= sizes[position]
    return [tir.const(0, fused.dtype)] * first + digits[::-1]
