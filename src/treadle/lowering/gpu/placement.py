"""Decides who has a copy of each allocation, a thread or a block, and shrinks the copy to fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from treadle import tir
from treadle.arith import Facts
from treadle.arith.facts import reads_state
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import Steps, find, trampoline
from treadle.ir.type import PointerType
from treadle.lowering.accesses import Access, Place, Usage, Usages
from treadle.lowering.allocations import (
    Home,
    covers,
    home_at,
    owning_depth,
    place_allocations,
    shared_loops,
    sole_buffer,
    writes_apart,
)
from treadle.lowering.gpu.threads import (
    AXES,
    LOCAL,
    PER_BLOCK,
    SHARED,
    THREAD,
    VIRTUAL,
    is_in_block,
    scope_of,
    tag_of,
)
from treadle.lowering.overcompute import follows_from_bounds
from treadle.lowering.statements import walk_statements, with_parts
from treadle.tir import ForKind, IntImm, Stmt, Var

_UNMOVED = Home(None, frozenset())
_FITS_SHARED_BYTES = 4 << 10
"""A block's scratch of up to this size takes shared memory, without having asked for it."""


def known_bytes(allocation: tir.Allocate) -> float:
    """Infinite, if the size is not a constant."""
    extents = (n.value if isinstance(n, IntImm) else math.inf for n in allocation.extents)
    return math.prod((n for n in extents if n), start=allocation.dtype.itemsize)


# Buffers that name no scope


def assign_scopes(body: Stmt, facts: Facts) -> Stmt:
    """A global buffer that no value leaves a thread in, or a block, becomes that one's own."""
    pointers: dict[Var, Var] = {}

    def visit(stmt: Stmt, around: Sequence[str]) -> Steps[Stmt]:
        if (
            isinstance(stmt, tir.Allocate)
            and around
            and scope_of(old := stmt.buffer_var) == "global"
        ):
            assert isinstance(old.type_annotation, PointerType)
            scope = _scope_inside(stmt, around)
            pointers[old] = Var(old.name, old.type_annotation.replace(storage_scope=scope))
        inside = [*around, tag_of(stmt)] if tag_of(stmt) else around
        return (yield from with_parts(stmt, lambda part: visit(part, inside)))

    body = trampoline(visit(place_allocations(body, facts, _global_home), []))
    return tir.substitute(body, pointers)  # type: ignore[no-any-return]


def _scope_inside(allocation: tir.Allocate, around: Sequence[str]) -> str:
    if not any(map(is_in_block, walk_statements(allocation))):
        return LOCAL
    if any(tag.startswith((THREAD, VIRTUAL)) for tag in around):
        raise UnsupportedError(
            f"{allocation.buffer_var.name} is allocated between two loops over a block's threads: "
            'give it the scope "shared" or "local"'
        )
    return SHARED if known_bytes(allocation) <= _FITS_SHARED_BYTES else PER_BLOCK


def _global_home(usage: Usage, usages: Usages) -> Home:
    if scope_of(usage.allocation.buffer_var) != "global":
        return _UNMOVED
    loops, depth = shared_loops(usage), owning_depth(usages, usage, sole_buffer(usage) is not None)
    if any(is_in_block(loop) for place in usage.places for loop in place.loops[depth:]):
        outermost = next((k for k, loop in enumerate(loops) if is_in_block(loop)), depth)
        depth = max(min(depth, outermost), usage.depth)
    for level in range(depth, len(loops)):
        for store in filter(_accumulates, usage.accesses) if tag_of(loops[level]) else ():
            if not writes_apart(store, level):
                raise UnsupportedError(
                    f"two threads along {tag_of(loops[level])} may update one element of "
                    f'{store.node.buffer.name}: give it the scope "shared" or "local"'
                )
    return home_at(usage, usages, depth)


def _accumulates(access: Access) -> bool:
    store = access.node
    loads = find(tir.BufferLoad, store.value) if isinstance(store, tir.BufferStore) else ()
    return any(load.buffer is store.buffer for load in loads)


# Buffers in local and shared memory


def place_scoped_allocations(body: Stmt, facts: Facts) -> Stmt:
    """Each moves into its launch, and on into the innermost loop that fills it afresh."""
    return place_allocations(body, facts, _scoped_home)


def _scoped_home(usage: Usage, usages: Usages) -> Home:
    pointer = usage.allocation.buffer_var
    if (scope := scope_of(pointer)) not in (LOCAL, SHARED):
        return _UNMOVED
    launches = {next(filter(tag_of, place.loops), None) for place in usage.places}
    if launches == {None}:
        return _UNMOVED  # and so is reported as work that is not bound to threads
    if len(launches) > 1:
        raise BadValueError(
            f"{pointer.name} is in {scope} memory, which lasts for one launch, but is used outside "
            "it too: compute it at a loop that is bound to threads"
        )
    view = _as_the_block_sees(usage) if scope == SHARED else usage
    loops = [x for x in shared_loops(view) if scope == LOCAL or not is_in_block(x)]
    least = max([view.depth, *(k for k, loop in enumerate(loops, 1) if tag_of(loop) in AXES)])
    if least == view.depth and not any(map(tag_of, usage.places[0].loops[: usage.depth])):
        return _UNMOVED  # a launch of one block
    if sole_buffer(usage) is None or usage.places[0].in_while:
        return home_at(view, usages, least)
    most = next((k for k, x in enumerate(loops) if x.kind == ForKind.VECTORIZED), len(loops))
    depth = next((k for k in range(most, least, -1) if _is_filled(view, usages, k)), least)
    if depth == least > view.depth:
        _require_own_values(view, usages, least)
    return home_at(view, usages, depth)


def _as_the_block_sees(usage: Usage) -> Usage:
    """With the loops over a block's threads innermost, where each access runs over them all."""

    def moved(place: Place) -> Place:
        ends = {g.a: g.b for g in place.guards if isinstance(g, tir.LT) and isinstance(g.b, IntImm)}
        loops = [
            x.replace(extent=ends[x.loop_var]) if is_in_block(x) and x.loop_var in ends else x
            for x in sorted(place.loops, key=is_in_block)
        ]
        facts = [place.facts[0]]
        for loop in loops:
            facts.append(facts[-1].copy().bind(loop.loop_var, loop.domain))
        return replace(place, loops=tuple(loops), facts=tuple(facts))

    return Usage(
        usage.allocation,
        sum(not is_in_block(loop) for loop in usage.places[0].loops[: usage.depth]),
        [Access(access.node, moved(access.place)) for access in usage.accesses],
        list(map(moved, usage.exposures)),
    )


def _is_filled(usage: Usage, usages: Usages, depth: int) -> bool:
    """Whether each iteration of so many loops starts by storing a box that holds all it reads.

    A guard on the inner loops alone is taken to cut short a split, as it does in any schedule.
    """
    first, *others = usage.accesses
    if not isinstance(first.node, tir.BufferStore):
        return False
    outer = {loop.loop_var for loop in first.place.loops[:depth]}
    for guard in first.place.guards:
        is_common = all(any(guard is g for g in other.place.guards) for other in others)
        is_steady = outer.isdisjoint(tir.variables(guard)) and not reads_state(guard)
        if not (is_common or is_steady or follows_from_bounds(guard, first)):
            return False
    own = [loop for loop in first.place.loops[depth:] if not is_in_block(loop)][:1]
    if own and any(own[0].loop_var in tir.variables(i) for i in first.node.indices):
        beside = (other for other in others if own[0] in other.place.loops)
        if not all(structural_equal(x.node.indices, first.node.indices) for x in beside):
            return False
    return _holds([first], usage, usages, depth)


def _holds(stores: Sequence[Access], usage: Usage, usages: Usages, depth: int) -> bool:
    facts, shape = stores[0].place.facts[depth], stores[0].node.buffer.shape
    boxes = zip(usages.box(stores, depth), usages.box(usage.accesses, depth), shape, strict=True)
    return all(covers(mine, all_, facts.poly(whole), facts) for mine, all_, whole in boxes)


def _require_own_values(usage: Usage, usages: Usages, depth: int) -> None:
    """Owners that each store their own part of a buffer cannot read the parts of others."""
    stores = [access for access in usage.accesses if isinstance(access.node, tir.BufferStore)]
    owners = {loop.loop_var for loop in usage.places[0].loops[:depth] if tag_of(loop)}
    box = usages.box(stores, depth) if stores else []
    is_parted = any(span and not owners.isdisjoint(span[0].variables) for span in box)
    if is_parted and not _holds(stores, usage, usages, depth):
        pointer = usage.allocation.buffer_var
        owner = "thread" if scope_of(pointer) == LOCAL else "block"
        raise BadValueError(
            f"{pointer.name} is in {scope_of(pointer)} memory, but a {owner} may read a part of it "
            f"that another {owner} wrote"
        )
