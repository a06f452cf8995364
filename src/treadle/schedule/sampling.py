"""Primitives that draw a choice at random. The trace keeps the decision, so a replay repeats it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from treadle import tir
from treadle.analysis.nest import BlockSite, LoopSite, is_one
from treadle.schedule.base import query
from treadle.schedule.handles import INLINE, STAY, BlockRV, ExprRV, LoopRV
from treadle.schedule.legality import require
from treadle.schedule.placement import Placement


class Sampling(Placement):
    @query
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> ExprRV:
        """One of some numbers. The decision is its position."""
        weights = list(map(float, probs))
        self._arguments["probs"] = [int(w) if w.is_integer() else w for w in weights]
        reason = f"{len(candidates)} candidates need as many weights, none negative, not {weights}"
        require(len(weights) == len(candidates) and min(weights, default=-1) >= 0, reason)
        if decision is None:
            require(sum(weights) > 0, "every weight is zero")
            [decision] = self._random.choices(range(len(weights)), weights)
        require(0 <= int(decision) < len(weights), f"there is no candidate {int(decision)}")
        self._arguments["decision"] = tir.const(int(decision))
        return self._sampled(int(candidates[decision]))

    @query
    def sample_perfect_tile(
        self,
        loop: LoopRV,
        n: int,
        max_innermost_factor: int = 16,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV | None]:
        """`n` factors of a loop's extent, for `split`. Of a symbolic one, they are None and 1s."""
        return self._tile(self._loop(loop), n, decision, most=max_innermost_factor)

    @query
    def sample_partitioned_tile(
        self,
        loop: LoopRV,
        n: int,
        partition_pos: int = 0,
        innerpart_factor: int = 1,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV | None]:
        """`sample_perfect_tile`, where the factors from `partition_pos` on have a product that
        `innerpart_factor` divides."""
        site = self._loop(loop)
        require(0 <= partition_pos < n, f"{n} factors have no position {partition_pos}", site)
        extent = site.facts().poly(site.stmt.extent).value
        divides = innerpart_factor > 0 and (extent or 1) % innerpart_factor == 0
        require(divides, f"{innerpart_factor} does not divide the extent of {{0}}", site)
        if decision is None and extent is not None and extent > 0:
            decision = self._factors(extent // innerpart_factor, n, 0)
            inner = self._factors(innerpart_factor, n - partition_pos, 0)
            for position, factor in enumerate(inner, partition_pos):
                decision[position] *= factor
        return self._tile(site, n, decision, most=0)

    @query
    def sample_compute_location(self, block: BlockRV | str, decision: int | None = None) -> LoopRV:
        """A place for `compute_at` to put a block, among those that it would accept.

        The decision is the position of a loop around the block's first consumer, or -1 to leave
        the block where it is, or -2 to inline it.
        """
        site = self._block(block)
        loops = next((consumer.loops for consumer in site.consumers()), [])
        places = {k: self._identity(loop) for k, loop in enumerate(loops)} | {-1: STAY, -2: INLINE}
        handles = {k: LoopRV() for k in places}
        self._handles |= {handles[k]: place for k, place in places.items()}
        candidates = [-2, -1, *_worthwhile(site)] if decision is None else [int(decision)]
        require(candidates[0] in places, f"{{0}} has no location {candidates[0]}", site)
        self._random.shuffle(candidates)
        self._arguments["decision"] = chosen = next(
            (
                k
                for k in candidates
                if self._accepts(functools.partial(self.compute_at, block, handles[k]))
            ),
            -1,
        )
        return handles[chosen]

    def _tile(
        self, site: LoopSite, n: int, decision: Sequence[int] | None, most: int
    ) -> list[ExprRV | None]:
        require(n > 0, f"{{0}} cannot have {n} factors", site)
        extent = site.stmt.extent
        if not isinstance(extent, tir.IntImm) or extent.value < 1:
            self._arguments["decision"] = [-1] + [1] * (n - 1)
            return [None, *(self._sampled(1) for _ in range(n - 1))]
        require(decision is None or len(decision) == n, f"a decision has {n} factors", site)
        left, factors = extent.value, []
        # A decision that was made for another extent is fitted to this one.
        for wanted in reversed((decision or self._factors(left, n, most))[1:]):
            factors.append(math.gcd(left, int(wanted)))
            left //= factors[-1]
        self._arguments["decision"] = factors = [left, *reversed(factors)]
        return list(map(self._sampled, factors))

    def _factors(self, number: int, n: int, most: int) -> list[int]:
        """`n` random factors of a number, of which the last is at most `most`, if that is given."""
        factors: list[int] = []
        for _ in range(n - 1):
            limit = most if most > 0 and not factors else number
            factors.append(self._random.choice([d for d in _divisors(number) if d <= limit]))
            number //= factors[-1]
        return [number, *reversed(factors)]

    def _sampled(self, value: int) -> ExprRV:
        constant = tir.const(value)
        variable = tir.Var(f"v{len(self._samples)}", constant.dtype)
        self._samples[variable] = constant
        return variable


def _worthwhile(site: BlockSite) -> list[int]:
    """The loops of a block's first consumer that run more than once, as far as its reduction."""
    for consumer in site.consumers():
        last = max((loop.order for loop in consumer.reduction_loops), default=consumer.order)
        loops = [loop for loop in consumer.loops if loop.order <= last]
        return [k for k, loop in enumerate(loops) if not is_one(loop.stmt.extent)]
    return []


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
