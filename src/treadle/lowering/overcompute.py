"""Lets a register tile at the edge of its buffer run whole, with no guard in its inner loop.

The elements past the edge land in scratch memory that has room for them, and nothing valid reads
them. Only the loads need care: a row past the edge repeats the last row, and a lane past the edge
is masked, unless the operand is padded and can simply be read.
"""

from __future__ import annotations

from collections.abc import Collection

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.arith.facts import reads_state
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.lowering.accesses import Access, in_bounds
from treadle.lowering.statements import guarded
from treadle.tir import ForKind, PrimExpr, Stmt, Var, builtin, op


def follows_from_bounds(guard: PrimExpr, store: Access) -> bool:
    """Whether the guard fails only for elements that lie outside the buffer."""
    return not reads_state(guard) and store.facts_inside.prove(guard)


def unguarded(access: Access, roomy: Collection[Var]) -> Stmt:
    """Rewrite the `if` around a store, without the conditions that only cut its tile short.

    The `roomy` allocations have space for every access, whether or not its guard holds.
    """
    branch, store = access.place.branch, access.node
    assert branch is not None
    assert isinstance(store, tir.BufferStore)
    calls = find(tir.Call, store)
    if any(call.op is builtin.CHECKED_INDEX or not builtin.is_pure(call) for call in calls):
        return branch
    kinds = {loop.loop_var: loop.kind for loop in access.place.loops}
    conditions = op.conjuncts(branch.condition)
    edges = {
        id(guard): tile
        for guard in conditions
        if (tile := [v for v in tir.variables(guard) if kinds.get(v) in _TILE_KINDS])
        and follows_from_bounds(guard, access)
    }
    if not edges:
        return branch
    kept = [guard for guard in conditions if id(guard) not in edges]
    facts = access.place.facts[-1].copy()
    facts.assume(op.all(*(g for g in access.place.guards if id(g) not in edges)))

    def is_safe(load: tir.BufferLoad) -> bool:
        return load.buffer.data in roomy or facts.prove(in_bounds(load))

    def made_safe(load: Node) -> Node | None:
        """A choice counts as one load, since its condition may be what keeps that in bounds."""
        if not (isinstance(load, tir.BufferLoad) or builtin.is_call(load, builtin.IF_THEN_ELSE)):
            return None
        assert isinstance(load, PrimExpr)
        if all(map(is_safe, find(tir.BufferLoad, load))):
            return load
        used, masks, safe = set(tir.variables(load)), [], load
        for guard in conditions:
            tile = edges.get(id(guard), [])
            last = _last_valid(guard, tile[0], facts) if len(tile) == 1 else None
            if last is not None and kinds[tile[0]] == ForKind.UNROLLED:
                safe = tir.substitute(safe, {tile[0]: op.minimum(tile[0], last)})
            elif not used.isdisjoint(tile) or (
                tile and last is None and not _starts_inside(guard, tile, facts)
            ):
                masks.append(guard)
        return op.if_then_else(op.all(*masks), safe, tir.const(0, load.dtype))

    return guarded(op.all(*kept), store.replace(value=rewrite(store.value, before=made_safe)))


_TILE_KINDS = (ForKind.UNROLLED, ForKind.VECTORIZED)


def _starts_inside(guard: PrimExpr, tile: list[Var], facts: Facts) -> bool:
    """Whether the guard holds for the tile's first element, whose loads are therefore safe."""
    return facts.prove(tir.substitute(guard, {var: tir.const(0, var.dtype) for var in tile}))


def _last_valid(guard: PrimExpr, var: Var, facts: Facts) -> PrimExpr | None:
    """For a guard that means `var <= last`, and that holds at zero, give `last`."""
    if not isinstance(guard, tir.LT) or not _starts_inside(guard, [var], facts):
        return None
    last = facts.poly(guard.b) - facts.poly(guard.a) - 1 + Poly.of(var)
    return None if var in last.variables else facts.expr(last, var.dtype)
