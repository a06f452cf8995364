"""Which elements the blocks under a loop touch, and which loops pass values between iterations."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.analysis.images import Box, Image, substituted
from treadle.analysis.nest import BlockSite, LoopSite, Nest, inside, is_one, touches
from treadle.analysis.regions import Span, range_of, span_of, union
from treadle.arith import AffineMap, Atom, Facts, Poly
from treadle.arith.facts import reads_state
from treadle.dtype import INT64
from treadle.ir.traversal import find
from treadle.tir import Buffer, BufferRegion, IterVar, Range, Var, op


@dataclass
class Access:
    """One element of a region. `offsets` range over the axes along which it has several."""

    site: BlockSite
    indices: list[Poly]
    offsets: dict[Var, Range]
    facts: Facts

    @classmethod
    def of(cls, site: BlockSite, region: BufferRegion) -> Access:
        """In terms of the block's variables."""
        facts = site.inner_facts()
        indices, offsets = [], {}
        for axis in region.region:
            indices.append(facts.poly(axis.min))
            if not is_one(axis.extent):
                offset = Var("offset", INT64)
                offsets[offset] = Range(axis.extent)
                inside(facts, offset, offsets[offset])
                indices[-1] += facts.poly(offset)
        return cls(site, indices, offsets, facts)

    @classmethod
    def of_variables(cls, site: BlockSite, variables: Iterable[Var]) -> Access:
        """The point of the block's own domain, as if that were a buffer."""
        return cls(site, list(map(Poly.of, variables)), {}, site.facts())

    def bound(self) -> Access:
        """In terms of the loops."""
        bindings = self.site.bindings()
        values = {var: self.facts.poly(value) for var, value in bindings.items()}
        indices = [substituted(index, values, self.facts) for index in self.indices]
        offsets = {var: tir.substitute(span, bindings) for var, span in self.offsets.items()}
        return Access(self.site, indices, offsets, self.facts)

    def image(self, loops: Sequence[LoopSite], indices: Sequence[Poly] | None = None) -> Image:
        """What a bound access, or some `indices` derived from it, comes to as `loops` run."""
        domains = domains_of(loops) | self.offsets
        indices = self.indices if indices is None else indices
        site, reducing = self.site, {loop.var for loop in self.site.reduction_loops}
        is_result = site.block.init is not None and reducing <= domains.keys()
        if is_result and all(index.variables.isdisjoint(reducing) for index in indices):
            return Image(indices, domains, op.all(*site.spatial_guards()), self.facts)
        return Image(indices, domains, site.stmt.predicate, self.facts)

    @functools.cached_property
    def _map(self) -> AffineMap:
        domains = {axis.var: axis.domain for axis in self.site.block.iter_vars} | self.offsets
        return AffineMap(list(map(self.facts.expr, self.indices)), domains, facts=self.facts)

    def variables_found(self) -> set[Var]:
        """The block's variables that the element determines."""
        plain = {index.atom.leaf for index in self.indices if index.atom is not None}
        axes = self.site.block.iter_vars
        spatial = {axis.var for axis in axes if axis.iter_type == IterVar.DataPar}
        if spatial <= plain.union(axis.var for axis in axes if is_one(axis.domain.extent)):
            return spatial
        return set(self._map.solution)

    def inverse(self, element: Sequence[Poly], facts: Facts) -> dict[Var, Poly]:
        """The values of the variables and offsets at which the block touches `element`."""
        leaves = zip((i.atom and i.atom.leaf for i in self.indices), element, strict=True)
        plain = {var: value for var, value in leaves if isinstance(var, Var)}
        unknowns = self.site.bindings().keys() | self.offsets.keys()
        if len(plain) == len(element) and plain.keys() <= unknowns:
            return {v: p for v in unknowns if (p := self.facts.poly(v)).value is not None} | plain
        values = dict(zip(self._map.outputs, element, strict=True))
        return {v: substituted(value, values, facts) for v, value in self._map.solution.items()}


def domains_of(loops: Iterable[LoopSite]) -> dict[Var, Range]:
    return {loop.var: loop.stmt.domain for loop in loops}


def loops_below(outer: LoopSite | None, site: BlockSite) -> list[LoopSite]:
    """The loops around a block that lie inside `outer`; all of them, if that is None."""
    return site.loops if outer is None else site.loops[len(outer.loops) + 1 :]


def bounds(outer: LoopSite | None, site: BlockSite, region: BufferRegion) -> list[Span | None]:
    """What holds a block's region throughout one iteration of `outer`."""
    return Access.of(site, region).bound().image(loops_below(outer, site)).bounds()


def exact_box(outer: LoopSite | None, site: BlockSite, region: BufferRegion) -> Box | None:
    return Access.of(site, region).bound().image(loops_below(outer, site)).box()


def hull_of(boxes: Sequence[Sequence[Span | None]], facts: Facts) -> list[Span | None]:
    """Axis by axis, the union of some bounds."""
    axes = [[span for span in axis if span is not None] for axis in zip(*boxes, strict=True)]
    return [union(axis, facts) if len(axis) == len(boxes) else None for axis in axes]


@functools.lru_cache(maxsize=1024)
def variables_in(block: tir.Block) -> frozenset[Var]:
    return frozenset(tir.variables(block))


def is_self_contained(site: BlockSite) -> bool:
    """Whether a block sees the loops around it only through its variables."""
    used = variables_in(site.block)
    return not any(loop.var in used for loop in site.loops)


def is_single_assignment(site: BlockSite) -> bool:
    """Whether each element that a block writes belongs to one point of its spatial domain.

    The block reads such an element only at that point, and no reduction variable moves it.
    """
    block = site.block
    spatial, reduced = site.bindings(IterVar.DataPar), site.bindings(IterVar.CommReduce)
    if len(spatial) + len(reduced) != len(block.iter_vars) or not is_self_contained(site):
        return False
    for region in block.writes:
        access = Access.of(site, region)
        if any(not index.variables.isdisjoint(reduced) for index in access.indices):
            return False
        if not access.variables_found().issuperset(spatial):
            return False
        same_memory = (r for r in (*block.reads, *block.writes) if touches([r], region.buffer))
        if not all(same_region(region, other, access.facts) for other in same_memory):
            return False
    return True


def overwrites(site: BlockSite, buffer: Buffer) -> bool:
    """Whether a block writes a buffer with no regard to what it held."""
    block = site.block
    accumulates = block.init is None and touches(block.reads, buffer)
    return touches(block.writes, buffer) and not accumulates


def same_region(a: BufferRegion, b: BufferRegion, facts: Facts) -> bool:
    return a.buffer is b.buffer and all(
        facts.equal(x.min, y.min) and facts.equal(x.extent, y.extent)
        for x, y in zip(a.region, b.region, strict=True)
    )


def loops_found(site: BlockSite, variables: Container[Var], top: LoopSite) -> set[Var]:
    """The variables of the loops from `top` inward that some of a block's variables determine."""
    indices = [value for var, value in site.bindings().items() if var in variables]
    domains = domains_of(site.loops[len(top.loops) :])
    # A binding may have been simplified knowing that the block's domain is not empty.
    return set(AffineMap(indices, domains, site.stmt.predicate, site.inner_facts()).solution)


def carrying_loops(chain: Sequence[LoopSite], buffer: Buffer) -> list[LoopSite]:
    """Those of some perfectly nested loops in which two touches of one element may differ."""
    accesses = chain[-1].accesses(buffer)
    site, region = accesses[0]
    first = Access.of(site, region)
    if any(other.buffer is not region.buffer for _, other in accesses):
        found: set[Var] = set()
    elif all(s is site and same_region(r, region, first.facts) for s, r in accesses):
        found = loops_found(site, first.variables_found(), chain[0])
        if not is_self_contained(site):
            found |= _found_by_bounds(chain, accesses)
    else:
        found = _found_by_bounds(chain, accesses)
    return [loop for loop in chain if loop.var not in found and not is_one(loop.stmt.extent)]


def _found_by_bounds(
    chain: Sequence[LoopSite], accesses: Sequence[tuple[BlockSite, BufferRegion]]
) -> set[Var]:
    facts = chain[-1].inner_facts()
    guards = [
        {slack for part in op.conjuncts(site.stmt.predicate) for slack in facts.slacks(part) or ()}
        for site, _ in accesses
    ]
    for guard in sorted(set.intersection(*guards), key=repr):
        if guard.variables.isdisjoint(loop.var for loop in loops_below(chain[-1], accesses[0][0])):
            facts.suppose(guard)
    indices, domains = [], domains_of(chain)
    for span in hull_of([bounds(chain[-1], *access) for access in accesses], facts):
        if span is not None:
            offset, axis = Var("offset", INT64), range_of(span, INT64, facts)
            domains[offset] = Range(axis.extent)
            indices.append(axis.min + offset)
    return set(AffineMap(indices, domains, facts=facts).solution)


def starts_first(site: BlockSite) -> bool:
    """Whether the first iteration of the reduction loops is the one that runs a block's `init`."""
    facts = site.facts()
    firsts = {loop.var: facts.poly(loop.stmt.min) for loop in site.reduction_loops}
    return all(
        substituted(facts.poly(value), firsts, facts) == facts.poly(axis.domain.min)
        for axis, value in zip(site.block.iter_vars, site.stmt.iter_values, strict=True)
        if axis.iter_type == IterVar.CommReduce
    )


def has_plain_bindings(site: BlockSite) -> bool:
    """Whether each variable of a block is bound to a loop of its own, over the same range."""
    loops = {loop.var: loop.stmt for loop in site.loops}
    facts = site.nest.facts
    for axis, value in zip(site.block.iter_vars, site.stmt.iter_values, strict=True):
        loop = loops.pop(value, None) if isinstance(value, Var) else None
        if loop is None or span_of(loop.domain, facts) != span_of(axis.domain, facts):
            return False
    return not op.conjuncts(site.stmt.predicate)


def moves_affinely(loop: LoopSite) -> bool:
    """Whether a loop takes the blocks under it through boxes, in steps of one size with no gaps.

    That is, no binding multiplies it by a loop variable or has it alone with a stride, and no
    predicate ties it to the loop of another variable.
    """
    for site in loop.blocks:
        facts, running = site.facts(), {outer.var for outer in site.loops}
        for value in (value for value in site.stmt.iter_values if not value.is_atom):
            for product in find(tir.Mul, value):
                sides = [running.intersection(tir.variables(x)) for x in (product.a, product.b)]
                if all(sides) and loop.var in sides[0] | sides[1]:
                    return False
            poly = facts.poly(value)
            stride = poly.split(Atom.of(loop.var))[0].value
            if poly.variables == {loop.var} and abs(stride or 0) > 1:
                return False
        axes = running.intersection(v for v in site.stmt.iter_values if isinstance(v, Var))
        for part in op.conjuncts(site.stmt.predicate) if loop.var in axes else ():
            tied = axes.intersection(tir.variables(part))
            if loop.var in tied and len(tied) > 1 and not reads_state(part):
                return False
    return True


def runs_whole_domain(site: BlockSite) -> bool:
    """Whether a block runs at every point of its domain."""
    if has_plain_bindings(site):
        return True
    access = Access.of_variables(site, site.bindings()).bound()
    box = access.image(site.loops).box()
    facts = site.inner_facts()
    return box is not None and box.holds([facts.poly(var) for var in site.bindings()], facts)


def stale_reader(nest: Nest, ignored: Container[Buffer] = ()) -> BlockSite | None:
    """A block that shares a loop with a producer, but may read what another iteration wrote.

    Reading a reduction that is not finished counts too.
    """
    return next((site for site in nest.blocks[1:] if is_stale(site, ignored)), None)


def is_stale(site: BlockSite, ignored: Container[Buffer] = ()) -> bool:
    for region in (region for region in site.block.reads if region.buffer not in ignored):
        writers = [w for w in site.scope.writers(region.buffer) if w is not site]
        shared = max((site.shared_loops(w) for w in writers), key=len, default=[])
        if shared and not _is_fresh(site, region, writers, shared[-1]):
            return True
    return False


def _is_fresh(
    site: BlockSite, region: BufferRegion, writers: Sequence[BlockSite], loop: LoopSite
) -> bool:
    if any(r.encloses(site) for writer in writers for r in writer.reduction_loops):
        return False
    read = Access.of(site, region).bound()
    facts = read.facts.assume(site.stmt.predicate)
    for index, size in zip(read.indices, region.buffer.shape, strict=True):
        facts.suppose(index)
        facts.suppose(facts.poly(size) - 1 - index)
    boxes = (
        exact_box(loop, writer, written)
        for writer in writers
        if loop.encloses(writer) and writer.order < site.order
        for written in writer.block.writes
        if written.buffer is region.buffer
    )
    return any(box is not None and box.holds(read.indices, facts) for box in boxes)


def reader_of_unwritten(scope: BlockSite) -> BlockSite | None:
    """A block whose domain takes it past the end of all that is written of some scratch memory."""

    def last(site: BlockSite, region: BufferRegion) -> list[float]:
        facts = site.inner_facts()
        return [facts.interval(span_of(axis, facts)[1])[1] for axis in region.region]

    for buffer in scope.block.alloc_buffers:
        users = scope.accesses(buffer)
        written = [last(site, region) for site, region in users if region in site.block.writes]
        ends = [max(axis) for axis in zip(*written, strict=False)]
        sizes = [scope.nest.facts.bounds(size)[1] for size in buffer.shape]
        short = [
            k for k, (end, size) in enumerate(zip(ends, sizes, strict=False)) if end < size - 1
        ]
        for site, region in users if short else ():
            is_plain = region.buffer is buffer and has_plain_bindings(site)
            if is_plain and any(last(site, region)[k] > ends[k] for k in short):
                return site
    return None


def covers(written: Access, read: Access) -> bool:
    """Whether all that a block reads over its domain, another writes over its own."""
    domains = {axis.var: axis.domain for axis in written.site.block.iter_vars} | written.offsets
    box = Image(written.indices, domains, tir.const(True), written.facts).box()
    return box is not None and box.holds(read.indices, read.facts)


def is_elementwise(site: BlockSite, buffer: Buffer) -> bool:
    """Whether a block touches a buffer by loads and stores alone."""
    blocks = (inner.block for inner in (site, *site.descendants) if isinstance(inner, BlockSite))
    is_viewed = any(v.source.buffer is buffer for block in blocks for v in block.match_buffers)
    return not is_viewed and buffer.data not in variables_in(site.block)
