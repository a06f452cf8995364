"""Measure how many float32 operations a second this machine's FMA units can do.

python benchmarks/peak.py [THREADS]
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np
from turns import Process


def fma_loop(threads: int) -> Callable[[], int]:
    """A function that does nothing but FMAs on registers, and says how many operations it did."""
    import treadle
    from treadle.target import Cpu, Target
    from treadle.tuning.roofline import Roofline

    treadle.set_num_threads(threads)
    run, operations = Roofline(Cpu.of(Target("cpu"))).fma_loop()
    return lambda: (run(), operations)[1]


class Peak(Process):
    """A process that takes turns with the engines, since the peak drifts as their speed does."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.hold(fma_loop, threads)
        self._operations, _ = self.run()

    def rate(self) -> float:
        return self._operations / self.burst()


if __name__ == "__main__":
    with Peak(int(sys.argv[1]) if sys.argv[1:] else 2) as peak:
        median, best = np.percentile([peak.rate() for _ in range(15)], [50, 100]) / 1e9
    print(f"{median:.0f} GFLOP/s (best {best:.0f})")
