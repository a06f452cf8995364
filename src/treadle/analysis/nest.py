"""An index of a function's loops and blocks: where each is, and what surrounds it.

A `Nest` describes one immutable function, so a site never goes stale: an edit makes a new nest.
The blocks directly inside a block, however deep in loops, are its scope. Seen from that scope, a
block is its signature and nothing more.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.ir.node import Node
from treadle.ir.traversal import find
from treadle.tir import Buffer, BufferRegion, IterVar, PrimExpr, Range, Stmt, Var
from treadle.tir.stmt import is_no_op

_SITES = (tir.For, tir.BlockRealize)
_DECLARATIONS = (tir.DeclBuffer, tir.AllocateConst, tir.Allocate, tir.AssertStmt, tir.AttrStmt)


class Site:
    """A loop or a block. `order` counts sites as the function's text does."""

    stmt: Stmt

    def __init__(self, nest: Nest, parent: Site | None) -> None:
        self.nest, self.parent = nest, parent
        self.children: list[Site] = []
        self.order = self.last = len(nest.sites)
        self.is_plain = True
        """Whether its body is only a sequence of loops and blocks."""
        self.loops: list[LoopSite] = []
        """The loops around it in its scope, outermost first."""
        self._scope: BlockSite | None = parent if isinstance(parent, BlockSite) else None
        if isinstance(parent, LoopSite):
            self.loops, self._scope = [*parent.loops, parent], parent._scope

    @property
    def scope(self) -> BlockSite:
        """The nearest block around it. The root block is its own."""
        return self._scope or self.nest.root

    def encloses(self, other: Site) -> bool:
        return self.order < other.order <= self.last

    @property
    def descendants(self) -> list[Site]:
        return self.nest.sites[self.order + 1 : self.last + 1]

    @functools.cached_property
    def blocks(self) -> list[BlockSite]:
        """The outermost blocks inside it."""
        scope = self if isinstance(self, BlockSite) else self.scope
        return [s for s in self.descendants if isinstance(s, BlockSite) and s.scope is scope]

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Whether the signatures of `blocks` tell of every access that it makes."""
        return self.is_transparent_but(())

    def is_transparent_but(self, sites: Container[Site]) -> bool:
        """Whether that is so, but for loads in the bindings and predicates of some blocks."""
        scope = self if isinstance(self, BlockSite) else self.scope
        inner = [site for site in self.descendants if site.scope is scope]
        loaded = (b for s in inner if s not in sites for b in loaded_outside_blocks(s.stmt))
        is_plain = self.is_plain and all(s.is_plain for s in inner if isinstance(s, LoopSite))
        return is_plain and not any(map(self.writers, loaded))

    @property
    def is_in_init(self) -> bool:
        """Whether it is a part of the `init` of its scope."""
        init = self.scope.block.init
        return init is not None and any(part is self.stmt for part in find(type(self.stmt), init))

    def ancestors(self) -> Iterator[Site]:
        site = self.parent
        while site is not None:
            yield site
            site = site.parent

    def shared_loops(self, other: Site) -> list[LoopSite]:
        return [loop for loop in self.loops if loop.encloses(other)]

    def child_toward(self, inner: Site) -> Site:
        """The child that is `inner`, or encloses it."""
        return next(child for child in self.children if child.order <= inner.order <= child.last)

    def facts(self) -> Facts:
        """What holds of the variables that are defined around it."""
        return (self.nest.facts if self.parent is None else self.parent._inner_facts).copy()

    def inner_facts(self) -> Facts:
        """What holds of those and of its own variables."""
        return self._inner_facts.copy()

    @functools.cached_property
    def _inner_facts(self) -> Facts:
        outer = self.nest.facts if self.parent is None else self.parent._inner_facts
        return _entered(outer, *self._variables())

    def _variables(self) -> list[PrimExpr]:
        """Each variable that it defines, followed by its `min` and its `extent`."""
        raise NotImplementedError

    def accesses(self, buffer: Buffer) -> list[tuple[BlockSite, BufferRegion]]:
        """What `blocks` read and write of a buffer's memory."""
        return [
            (site, region)
            for site in self.blocks
            for region in (*site.block.writes, *site.block.reads)
            if region.buffer.data is buffer.data
        ]

    def writers(self, buffer: Buffer) -> list[BlockSite]:
        return [site for site in self.blocks if touches(site.block.writes, buffer)]

    def readers(self, buffer: Buffer) -> list[BlockSite]:
        return [site for site in self.blocks if touches(site.block.reads, buffer)]


class LoopSite(Site):
    stmt: tir.For

    @property
    def var(self) -> Var:
        return self.stmt.loop_var

    def _variables(self) -> list[PrimExpr]:
        return [self.var, self.stmt.min, self.stmt.extent]

    def __str__(self) -> str:
        return f"the loop {self.var.name}"


class BlockSite(Site):
    stmt: tir.BlockRealize

    @property
    def block(self) -> tir.Block:
        return self.stmt.block

    def bindings(self, kind: int | None = None) -> dict[Var, PrimExpr]:
        """The values of its variables, or of those of one `iter_type`."""
        pairs = zip(self.block.iter_vars, self.stmt.iter_values, strict=True)
        return {axis.var: value for axis, value in pairs if kind in (None, axis.iter_type)}

    @functools.cached_property
    def reduction_loops(self) -> list[LoopSite]:
        """The loops, of more than one iteration, on which a reduction variable depends."""
        used = set(tir.variables(*self.bindings(IterVar.CommReduce).values()))
        return [loop for loop in self.loops if loop.var in used and not is_one(loop.stmt.extent)]

    def spatial_guards(self) -> list[PrimExpr]:
        """The parts of its predicate that decide whether a reduction starts.

        One on the reduction alone holds at its start, unless there is nothing to reduce; and an
        empty reduction is started all the same.
        """
        spatial = set(tir.variables(*self.bindings(IterVar.DataPar).values()))
        reducing = {loop.var for loop in self.reduction_loops} - spatial
        running = {loop.var for loop in self.loops if not is_one(loop.stmt.extent)}
        others = (running | spatial.intersection(loop.var for loop in self.loops)) - reducing
        parts = ((part, set(tir.variables(part))) for part in tir.op.conjuncts(self.stmt.predicate))
        return [part for part, seen in parts if seen & others or not seen & reducing]

    @property
    def inputs(self) -> list[Buffer]:
        """The buffers that it reads and does not write."""
        read = (r.buffer for r in self.block.reads if not touches(self.block.writes, r.buffer))
        return list(dict.fromkeys(read))

    @property
    def outputs(self) -> list[Buffer]:
        return list(dict.fromkeys(region.buffer for region in self.block.writes))

    def producers(self) -> list[BlockSite]:
        """The earlier blocks of its scope that write what it reads."""
        read = [region.buffer for region in self.block.reads]
        earlier = (site for site in self.scope.blocks if site.order < self.order)
        return [site for site in earlier if any(touches(site.block.writes, b) for b in read)]

    def consumers(self) -> list[BlockSite]:
        """The later blocks of its scope that read what it writes."""
        later = (site for site in self.scope.blocks if site.order > self.order)
        return [s for s in later if any(touches(s.block.reads, b) for b in self.outputs)]

    def allocates(self, buffer: Buffer) -> bool:
        return any(buffer is own for own in self.block.alloc_buffers)

    def _variables(self) -> list[PrimExpr]:
        axes = self.block.iter_vars
        return [part for a in axes for part in (a.var, a.domain.min, a.domain.extent)]

    def __str__(self) -> str:
        return f"the block {self.block.name_hint!r}"


class Nest:
    """The sites of a function, in the order of its text."""

    def __init__(self, func: tir.PrimFunc, facts: Facts | None = None) -> None:
        self.func = func
        self.sites: list[Site] = []
        self.facts = facts or size_facts(func)
        stack: list[tuple[Node, Site | None]] = [(func.body, None)]
        while stack:
            stmt, parent = stack.pop()
            if isinstance(stmt, _SITES):
                site = self._add(stmt, parent)
                stack += [(part, site) for part in reversed(_bodies(site))]
            elif isinstance(stmt, Stmt):
                if parent is not None and not (isinstance(stmt, tir.SeqStmt) or is_no_op(stmt)):
                    parent.is_plain = False
                if not isinstance(stmt, tir.BufferStore):
                    stack += [(part, parent) for part in reversed(stmt.children())]
        for site in reversed(self.sites):
            site.last = site.children[-1].last if site.children else site.order

    def _add(self, stmt: tir.For | tir.BlockRealize, parent: Site | None) -> Site:
        site: Site = (LoopSite if isinstance(stmt, tir.For) else BlockSite)(self, parent)
        site.stmt = stmt
        self.sites.append(site)
        if parent is not None:
            parent.children.append(site)
        return site

    @property
    def root(self) -> BlockSite:
        assert isinstance(self.sites[0], BlockSite)
        return self.sites[0]

    @property
    def blocks(self) -> list[BlockSite]:
        return [site for site in self.sites if isinstance(site, BlockSite)]


def _bodies(site: Site) -> list[Stmt]:
    if isinstance(site, LoopSite):
        return [site.stmt.body]
    assert isinstance(site, BlockSite)
    body = site.block.body
    while isinstance(body, _DECLARATIONS):
        body = body.body
    return [body] if site.block.init is None else [site.block.init, body]


@functools.lru_cache(maxsize=256)
def loaded_outside_blocks(stmt: Stmt) -> list[Buffer]:
    """The buffers in a loop's range, or in a block's bindings and predicate."""
    parts = (part for part in stmt.children() if isinstance(part, PrimExpr) and not part.is_atom)
    return [load.buffer for load in find(tir.BufferLoad, *parts)]


def touches(regions: Sequence[BufferRegion], buffer: Buffer) -> bool:
    return any(region.buffer.data is buffer.data for region in regions)


def is_one(extent: PrimExpr) -> bool:
    return isinstance(extent, tir.IntImm) and extent.value == 1


def size_facts(func: tir.PrimFunc) -> Facts:
    """That no extent of a parameter is negative."""
    facts = Facts()
    for buffer in func.buffer_map.values():
        for extent in buffer.shape:
            if not isinstance(extent, tir.IntImm):
                facts.suppose(facts.poly(extent))
    return facts


@functools.lru_cache(maxsize=256)
def _entered(outer: Facts, *variables: Any) -> Facts:
    """Most loops outlive a step, and so does what has been derived about them."""
    facts = outer.copy()
    for start in range(0, len(variables), 3):
        inside(facts, variables[start], Range.from_min_extent(*variables[start + 1 : start + 3]))
    return facts


def inside(facts: Facts, var: Var, domain: Range) -> Facts:
    """Bind a variable. Where it has a value its domain is not empty, nor any factor of that."""
    facts.bind(var, domain)
    if not isinstance(domain.extent, tir.IntImm):
        extent = facts.poly(domain.extent)
        factors = [Poly.of(atom) for atom in extent.atoms]
        is_product = len(extent.terms) == 1 and all(facts.sign(f) > 0 for f in factors)
        for positive in factors if is_product else [extent]:
            if facts.interval(positive)[0] < 1:
                facts.suppose(positive - 1)
    return facts


def sizes_of(func: tir.PrimFunc) -> list[Var]:
    """The variables that a function's signature defines."""
    shapes = (size for buffer in func.buffer_map.values() for size in buffer.shape)
    return tir.variables(*func.params, *shapes)
