"""Compare the tutorial's matmul with NumPy's, and time the schedule steps that make it.

    python benchmarks/schedule.py [--size 1024] [--threads 2]

The two take turns in short bursts, so that a change in the machine's load falls on both alike, and
a ratio is taken within each round.
"""

from __future__ import annotations

import argparse
import os
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TUTORIAL = Path(__file__).parents[1] / "examples" / "matmul_schedule.py"
BURST_SECONDS = 0.2
PAUSE_SECONDS = 0.3
"""Long enough for the threads of the one that just ran to stop spinning."""


class Timed:
    """A schedule that keeps the time of each step that changes its function."""

    def __init__(self, sch: Any, seconds: list[float]) -> None:
        self._sch, self._seconds = sch, seconds

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def step(*args: Any) -> Any:
            start = time.perf_counter()
            result = getattr(self._sch, name)(*args)
            if not name.startswith("get"):
                self._seconds.append(time.perf_counter() - start)
            return result

        return step


def burst(run: Callable[[], object]) -> float:
    """The median time of a call, over as many as fit in a burst."""
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < BURST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    for library in "OPENBLAS", "OMP", "MKL", "TREADLE":  # NumPy reads these when it is imported
        os.environ[f"{library}_NUM_THREADS"] = str(args.threads)
    import numpy as np

    import tvm

    tutorial, size = runpy.run_path(str(TUTORIAL)), args.size
    steps: list[float] = []
    for _ in range(args.rounds):
        sch = tvm.tir.Schedule(tutorial["matmul"](size, size, size))
        list(tutorial["stages"](Timed(sch, steps), *tutorial["register_tile"]("cpu")))
    kernel = tvm.compile(sch.mod)
    a, b, ours, theirs = np.random.default_rng(0).standard_normal((4, size, size), np.float32)
    rounds = [
        (burst(lambda: kernel(a, b, ours)), burst(lambda: np.matmul(a, b, out=theirs)))
        for _ in range(args.rounds)
    ]
    np.testing.assert_allclose(ours, theirs, atol=1e-3)

    print(f"{size}×{size}×{size}, float32, {args.threads} threads")
    for name, times in zip(["Treadle", "NumPy"], zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(times)
        print(f"{name:8}{seconds * 1e3:8.2f} ms{2 * size**3 / seconds / 1e9:8.1f} GFLOP/s")
    ratios = sorted(numpy / treadle for treadle, numpy in rounds)
    print(f"speed: {statistics.median(ratios):.2f}× NumPy's ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"a step: median {statistics.median(steps) * 1e3:.2f} ms, of {len(steps) // args.rounds}")


if __name__ == "__main__":
    main()
