"""Measures how long a compiled function takes."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from treadle.errors import BadValueError


class BenchmarkResult:
    """`results` has the seconds for one call, in each repeat."""

    def __init__(self, results: Iterable[float]) -> None:
        self.results = tuple(results)
        if not self.results:
            raise BadValueError("a benchmark has at least one result")
        self.mean, self.std = statistics.fmean(self.results), statistics.pstdev(self.results)
        self.median = statistics.median(self.results)
        self.min, self.max = min(self.results), max(self.results)

    def __repr__(self) -> str:
        names = "mean", "median", "min", "max", "std"
        figures = ", ".join(f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in names)
        return f"<BenchmarkResult of {len(self.results)}: {figures}>"


@dataclass(frozen=True)
class Timer:
    """Call it with the function's arguments. One call warms up, and is not counted.

    Each of `repeat` measurements is the mean of `number` calls, or of as many more as fill
    `min_repeat_ms`. `prepare` runs before each measurement, with the same arguments. `wait`
    returns when the work that the calls have queued is done.
    """

    function: Callable[..., Any]
    number: int = 10
    repeat: int = 1
    min_repeat_ms: float = 0
    cooldown_interval_ms: float = 0
    repeats_to_cooldown: int = 1
    prepare: Callable[..., Any] | None = None
    wait: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        for name in "number", "repeat", "repeats_to_cooldown":
            if not (isinstance(count := getattr(self, name), int) and count > 0):
                raise BadValueError(f"{name} must be a positive integer, not {count!r}")

    def __call__(self, *args: Any) -> BenchmarkResult:
        self.function(*args)
        number, wanted, results = self.number, self.min_repeat_ms / 1e3, []
        for done in range(1, self.repeat + 1):
            if self.prepare is not None:
                self.prepare(*args)
            while (seconds := self._seconds(number, args)) < wanted:
                number = math.ceil(number * 1.2 * wanted / max(seconds, 1e-7))
            results.append(seconds / number)
            if self.cooldown_interval_ms > 0 and done % self.repeats_to_cooldown == 0:
                time.sleep(self.cooldown_interval_ms / 1e3)
        return BenchmarkResult(results)

    def _seconds(self, number: int, args: tuple[Any, ...]) -> float:
        wait = self.wait or (lambda: None)
        wait()
        function, start = self.function, time.perf_counter()
        for _ in range(number):
            function(*args)
        wait()
        return time.perf_counter() - start
