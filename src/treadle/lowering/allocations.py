"""Moves each allocation into the innermost loop that can own it, and shrinks it to fit.

A tile's accumulator thereby becomes a few vectors, which LLVM keeps in registers, and each
iteration of a parallel loop gets scratch memory of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from treadle import tir
from treadle.arith import AffineMap, Facts, Poly
from treadle.arith.facts import reads_state
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import rewrite
from treadle.lowering.accesses import Access, Span, Usage, Usages, declaration
from treadle.lowering.blocks import allocating
from treadle.lowering.checking import checked, is_checking
from treadle.lowering.overcompute import follows_from_bounds, unguarded
from treadle.lowering.statements import walk_statements
from treadle.tir import Buffer, ForKind, PrimExpr, Stmt, Var


@dataclass(frozen=True)
class Home:
    """Where an allocation goes, and what it becomes."""

    owner: Var | None
    """The variable of the loop that allocates it; None to leave it where it is declared."""
    racing: frozenset[Var]
    """Parallel loops that must run serially, since their iterations share it and may collide."""
    buffer: Buffer | None = None
    """What replaces its buffer; None to keep it whole."""
    origin: Sequence[PrimExpr] = ()
    """The index in the old buffer of the new one's first element."""
    holds_overshoot: bool = False
    """Whether it has room for every access, even one whose guard fails."""


def place_allocations(
    body: Stmt, facts: Facts, choose: Callable[[Usage, Usages], Home] | None = None
) -> Stmt:
    """`choose` finds each allocation's home, where the rule of a CPU is not the one wanted."""
    if not any(isinstance(stmt, tir.Allocate) for stmt in walk_statements(body)):
        return body
    usages, choose = Usages(body, facts), choose or _home
    homes = {pointer: choose(usage, usages) for pointer, usage in usages.items() if usage.places}
    roomy = {pointer for pointer, home in homes.items() if home.holds_overshoot}
    racing = frozenset().union(*(home.racing for home in homes.values()))
    owned = defaultdict(list)
    for pointer, home in homes.items():
        owned[home.owner].append(pointer)

    def allocated(pointer: Var, body: Stmt) -> Stmt:
        buffer, old = homes[pointer].buffer, usages[pointer].allocation
        if buffer is not None:
            return allocating(buffer, body)
        declared = declaration(old)
        return old.replace(body=body if declared is None else declared.replace(body=body))

    def move(node: Node, check: bool = False) -> Node | None:
        if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer.data in homes:
            home = homes[node.buffer.data]
            if home.buffer is None:
                return None
            pairs = zip(node.indices, home.origin, strict=True)
            moved = node.replace(
                buffer=home.buffer, indices=[i - at if at != 0 else i for i, at in pairs]
            )
            return checked(moved, node) if check else moved
        if isinstance(node, tir.Allocate) and node.buffer_var in homes:
            inside, home = (declaration(node) or node).body, homes[node.buffer_var]
            return inside if home.owner is not None else allocated(node.buffer_var, inside)
        if isinstance(node, tir.For):
            inside = node.body
            for pointer in owned[node.loop_var]:
                inside = allocated(pointer, inside)
            kind = ForKind.SERIAL if node.loop_var in racing else node.kind
            return node.replace(body=inside, kind=kind)
        return None

    # These go past the buffer's declared edge on purpose, so they are not checked against it.
    relaxed = {
        id(branch): rewrite(loose, move)
        for pointer in roomy
        for access in usages[pointer].accesses
        if (branch := access.place.branch) is not None and branch.then_case is access.node
        if (loose := unguarded(access, roomy)) is not branch
    }
    moving = partial(move, check=is_checking())
    return rewrite(body, moving, before=lambda node: relaxed.get(id(node))) if homes else body


def sole_buffer(usage: Usage) -> Buffer | None:
    """The one dense buffer that is all of an allocation, if nothing else reaches its memory."""
    buffers, allocation = {access.node.buffer for access in usage.accesses}, usage.allocation
    if usage.exposures or len(buffers) != 1:
        return None
    [buffer] = buffers
    if buffer.strides or buffer.elem_offset != 0 or buffer.dtype is not allocation.dtype:
        return None
    if any(map(reads_state, allocation.extents)):
        return None
    shapes = buffer.shape, allocation.extents
    is_whole = structural_equal(*shapes) or Facts().equal(*(math.prod(s) for s in shapes))
    return buffer if is_whole else None


def _home(usage: Usage, usages: Usages) -> Home:
    is_understood = sole_buffer(usage) is not None
    return home_at(usage, usages, owning_depth(usages, usage, is_understood))


def home_at(usage: Usage, usages: Usages, depth: int) -> Home:
    """The home inside so many loops."""
    buffer, place = sole_buffer(usage), usage.places[0]
    owner = place.loops[depth - 1].loop_var if depth > usage.depth else None
    racing = _racing(usage, depth, is_understood=buffer is not None)
    if buffer is None:
        return Home(owner, racing)
    facts = place.facts[depth]
    outer = {loop.loop_var: loop.domain for loop in place.loops[:depth]}
    origin, shape, fitted = [], [], True
    for span, whole in zip(usages.box(usage.accesses, depth), buffer.shape, strict=True):
        sizes = span and facts.relaxed(span[1] - span[0] + 1, outer)
        if span and sizes and not facts.nonnegative(sizes[1] - facts.poly(whole) * 2 - 64):
            origin.append(facts.expr(span[0]))
            shape.append(facts.expr(facts.maximum(sizes[1], Poly.of(0))))
        else:
            origin.append(tir.const(0))
            shape.append(whole)
            fitted = False
    return Home(owner, racing, buffer.replace(shape=shape), origin, fitted)


def shared_loops(usage: Usage) -> list[tir.For]:
    """The loops around every use."""
    nests = zip(*(place.loops for place in usage.places), strict=False)
    return [loops[0] for loops in takewhile(lambda loops: len(set(loops)) == 1, nests)]


def owning_depth(usages: Usages, usage: Usage, is_understood: bool) -> int:
    """How many loops can go around the allocation."""
    shared = list(takewhile(lambda loop: loop.kind != ForKind.VECTORIZED, shared_loops(usage)))
    if usage.places[0].in_while or any(map(reads_state, usage.allocation.extents)):
        return usage.depth
    candidates = reversed(range(usage.depth, len(shared) if is_understood else 0))
    depth = next((k + 1 for k in candidates if _starts_afresh(usages, usage, k)), usage.depth)
    # No value passes from one iteration of a parallel loop to another.
    while depth < len(shared) and shared[depth].kind == ForKind.PARALLEL:
        depth += 1
    return depth


def _racing(usage: Usage, depth: int, is_understood: bool) -> frozenset[Var]:
    """A schedule counts on each iteration of these having its own copy, unless they write apart."""
    concurrent = (ForKind.PARALLEL, ForKind.VECTORIZED)
    stores = [access for access in usage.accesses if isinstance(access.node, tir.BufferStore)]
    return frozenset(
        loop.loop_var
        for level, loop in enumerate(shared_loops(usage))
        if level >= depth
        and loop.kind in concurrent
        and not (is_understood and all(writes_apart(store, level) for store in stores))
    )


def writes_apart(store: Access, level: int) -> bool:
    """Whether no two iterations of the loop at this level store to one element."""
    if any(position.dtype.lanes != 1 for position in store.node.indices):
        return False
    loops, guard = store.place.loops[level:], tir.op.all(*store.place.guards)
    domains = {loop.loop_var: loop.domain for loop in loops}
    mapping = AffineMap(store.node.indices, domains, guard, store.place.facts[level])
    return mapping.determines(loops[0].loop_var)


def _starts_afresh(usages: Usages, usage: Usage, depth: int) -> bool:
    """Whether each iteration of the loop at this depth writes an element before it reads it."""
    first, *others = usage.accesses
    if not isinstance(first.node, tir.BufferStore) or not _always_writes(first, others, depth + 1):
        return False
    facts = first.place.facts[depth + 1]
    written, touched = usages.box([first], depth + 1), usages.box(usage.accesses, depth + 1)
    return all(
        covers(mine, theirs, facts.poly(whole), facts)
        for mine, theirs, whole in zip(written, touched, first.node.buffer.shape, strict=True)
    )


def _always_writes(store: Access, others: list[Access], depth: int) -> bool:
    """Whether a store fills a dense box in each iteration that reads anything."""
    place = store.place
    inner = {loop.loop_var: loop.domain for loop in place.loops[depth:]}
    outer = {loop.loop_var for loop in place.loops[:depth]}
    moving = [set(tir.variables(i)) & inner.keys() for i in store.node.indices]
    for guard in place.guards:
        shared = all(any(guard is theirs for theirs in other.place.guards) for other in others)
        used = set(tir.variables(guard))
        # A condition on inner loops alone, such as a reduction's start, is the same each time.
        steady = (
            used.isdisjoint(outer) and not reads_state(guard) and not used & set().union(*moving)
        )
        if not (shared or steady or follows_from_bounds(guard, store)):
            return False
    # A load in the same loop could run before the element that it wants is written.
    shared_loops = {
        a.place.loops[depth].loop_var
        for a in others
        if len(a.place.loops) > depth and not structural_equal(a.node.indices, store.node.indices)
    }
    if inner and next(iter(inner)) in shared_loops and any(moving):
        return False
    return all(_is_dense(i, inner, place.facts[-1]) for i in store.node.indices)


def _is_dense(position: PrimExpr, loops: dict[Var, tir.Range], facts: Facts) -> bool:
    """Whether an index skips no value in its span: each stride is within reach of lesser ones."""
    poly, reach = facts.poly(position), Poly.of(1)
    steps = []
    for atom in poly.atoms:
        if not atom.variables.isdisjoint(loops):
            span = facts.relaxed(Poly.of(atom), loops)
            plain = atom.kind is None or _is_dense(facts.expr(atom.args[0]), loops, facts)
            if span is None or not plain:
                return False
            steps.append((poly.split(atom)[0], span[1] - span[0]))
    for stride, count in sorted(steps, key=lambda step: facts.interval(step[0])[1]):
        if facts.sign(stride) <= 0 or not facts.nonnegative(reach - stride):
            return False
        reach += stride * count
    return True


def covers(written: Span | None, touched: Span | None, extent: Poly, facts: Facts) -> bool:
    if written is None:
        return False
    low, high = touched or (Poly.of(0), extent - 1)
    starts = facts.nonnegative(low - written[0]) or facts.nonnegative(-written[0])
    return starts and any(facts.nonnegative(written[1] - end) for end in (high, extent - 1))
