"""Compare the tutorial's matmul with NumPy's, and time the schedule steps that make it.

    python benchmarks/schedule.py [--size 1024] [--threads 2]

Each runs in a process of its own. They take turns in short bursts, so that a change in the
machine's load falls on both alike, and a ratio is taken within each round.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import runpy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tvm

TUTORIAL = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "matmul_schedule.py"))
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


def scheduled(size: int, target: str) -> tuple[tvm.IRModule, list[float]]:
    """The tutorial's last stage, and the seconds of each step."""
    sch, seconds = tvm.tir.Schedule(TUTORIAL["matmul"](size, size, size)), list[float]()
    list(TUTORIAL["stages"](Timed(sch, seconds), *TUTORIAL["register_tile"](target)))
    return sch.mod, seconds


# In an engine's process

_run: Callable[[], object]


def load(engine: str, size: int, target: str) -> None:
    global _run
    matmul = np.matmul if engine == "NumPy" else tvm.compile(scheduled(size, target)[0], target)
    a, b, c = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    _run = partial(matmul, a, b, c)
    _run()
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-3)


def burst() -> float:
    """The median seconds of a few calls, after one that wakes the threads and fills the caches."""
    _run()
    ticks = [time.perf_counter()]
    while len(ticks) <= 2 or ticks[-1] - ticks[0] < BURST_SECONDS:
        _run()
        ticks.append(time.perf_counter())
    return float(np.median(np.diff(ticks)))


# In the main process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--target", default="cpu", help='such as "llvm -mcpu=x86-64-v3", for AVX2')
    args = parser.parse_args()
    for library in "OPENBLAS", "OMP", "MKL", "TREADLE":  # the engines' processes inherit these
        os.environ[f"{library}_NUM_THREADS"] = str(args.threads)

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        processes = {"Treadle": ours, "NumPy": theirs}
        for engine, process in processes.items():
            process.submit(load, engine, args.size, args.target).result()
        times: dict[str, list[float]] = {engine: [] for engine in processes}
        for _ in range(args.rounds):
            for engine, process in processes.items():
                time.sleep(PAUSE_SECONDS)
                times[engine].append(process.submit(burst).result())

    print(f"{args.size}×{args.size}×{args.size}, float32, {args.threads} threads")
    for engine, own in times.items():
        seconds = statistics.median(own)
        print(f"{engine:8}{seconds * 1e3:8.2f} ms{2 * args.size**3 / seconds / 1e9:8.1f} GFLOP/s")
    low, ratio, high = np.percentile(np.divide(times["NumPy"], times["Treadle"]), [25, 50, 75])
    print(f"speed: {ratio:.2f}× NumPy's (quartiles {low:.2f} to {high:.2f})")
    steps = [scheduled(args.size, args.target)[1] for _ in range(args.rounds)]
    print(f"a step: median {np.median(steps) * 1e3:.2f} ms, of {len(steps[0])}")


if __name__ == "__main__":
    main()
