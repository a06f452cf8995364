"""Places the intermediate tensors of a stretch in one arena, though their sizes are symbolic.

The arena is a row of slots. Tensors whose lives do not overlap take turns in a slot, and a slot is
as large as its largest tenant turns out to be.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.arith import Facts, Poly
from treadle.runtime.tensor import ALIGNMENT


@dataclass(eq=False)
class Lifetime:
    """`size` bytes that the steps from `first` to `last` use."""

    size: Poly
    first: int
    last: int


@dataclass(eq=False)
class _Slot:
    size: Poly
    busy_until: int


def plan_arena(
    lifetimes: Sequence[Lifetime], facts: Facts
) -> tuple[list[Poly], dict[Lifetime, int]]:
    """Give the aligned size of each slot, and the slot of each lifetime. These come in order."""
    slots: list[_Slot] = []
    homes = {}
    for life in lifetimes:
        # The slot that was used last is the likeliest to be in the cache.
        free = sorted((s for s in slots if s.busy_until < life.first), key=lambda s: -s.busy_until)
        fitting = [slot for slot in free if facts.nonnegative(slot.size - life.size)]
        if not free:
            slots.append(slot := _Slot(life.size, life.last))
        elif fitting:
            slot = fitting[0]
            for other in fitting:
                if facts.nonnegative(slot.size - other.size - 1) or facts.nonnegative(
                    slot.size - other.size * 2
                ):
                    slot = other
        else:
            slot = free[0]
            slot.size = facts.maximum(slot.size, life.size)
        slot.busy_until = life.last
        homes[life] = slots.index(slot)
    line = Poly.of(ALIGNMENT)
    return [facts.divide(slot.size + line - 1, line)[0] * line for slot in slots], homes


def margin(slot: Poly, tenant: Lifetime, facts: Facts) -> Poly:
    """How far into a slot of this size a tenant starts: it lies in the middle, on a cache line.

    Threads part a tensor in order. So whatever the tenants' sizes, the first half of the threads
    keeps to the first half of the slot, and writes to no line that the other half has cached.
    """
    return facts.divide(slot - tenant.size, Poly.of(2 * ALIGNMENT))[0] * ALIGNMENT
