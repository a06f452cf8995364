"""Primitives that draw a choice at random. The trace keeps the decision, so a replay repeats it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.schedule.base import ScheduleBase, query
from treadle.schedule.handles import ExprRV, LoopRV
from treadle.schedule.legality import require


class Sampling(ScheduleBase):
    @query
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> ExprRV:
        """One of some numbers. The decision is its position."""
        weights = list(map(float, probs))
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
        site = self._loop(loop)
        require(n > 0, f"{{0}} cannot have {n} factors", site)
        extent = site.stmt.extent
        if not isinstance(extent, tir.IntImm) or extent.value < 1:
            self._arguments["decision"] = [-1] + [1] * (n - 1)
            return [None, *(self._sampled(1) for _ in range(n - 1))]
        require(decision is None or len(decision) == n, f"a decision has {n} factors", site)
        left, factors = extent.value, []
        for position in reversed(range(1, n)):
            if decision is not None:  # one made for another extent is fitted to this one
                factors.append(math.gcd(left, int(decision[position])))
            else:
                is_capped = position == n - 1 and max_innermost_factor > 0
                limit = max_innermost_factor if is_capped else left
                factors.append(self._random.choice([d for d in _divisors(left) if d <= limit]))
            left //= factors[-1]
        self._arguments["decision"] = factors = [left, *reversed(factors)]
        return list(map(self._sampled, factors))

    def _sampled(self, value: int) -> ExprRV:
        constant = tir.const(value)
        variable = tir.Var(f"v{len(self._samples)}", constant.dtype)
        self._samples[variable] = constant
        return variable


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
