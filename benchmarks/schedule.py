"""Compare the tutorial's matmul with NumPy's, and time the schedule steps that make it.

python benchmarks/schedule.py [--size 1024] [--threads 2]
"""

from __future__ import annotations

import argparse
import runpy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from turns import BLAS_PAUSE_SECONDS, Process, Ratio, in_turns, limit_threads

import tvm

TUTORIAL = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "matmul_schedule.py"))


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


def product(engine: str, size: int, target: str) -> Callable[[], object]:
    matmul = np.matmul if engine == "NumPy" else tvm.compile(scheduled(size, target)[0], target)
    a, b, c = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    matmul(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-3)
    return partial(matmul, a, b, c)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--target", default="cpu", help='such as "llvm -mcpu=x86-64-v3", for AVX2')
    args = parser.parse_args()
    limit_threads(args.threads)

    with Process() as ours, Process() as theirs:
        processes = {"Treadle": ours, "NumPy": theirs}
        for engine, process in processes.items():
            process.hold(product, engine, args.size, args.target)
        bursts = {engine: process.burst for engine, process in processes.items()}
        times = in_turns(bursts, args.rounds, BLAS_PAUSE_SECONDS)

    print(f"{args.size}×{args.size}×{args.size}, float32, {args.threads} threads")
    for engine, own in times.items():
        seconds = statistics.median(own)
        print(f"{engine:8}{seconds * 1e3:8.2f} ms{2 * args.size**3 / seconds / 1e9:8.1f} GFLOP/s")
    print(f"against NumPy: {Ratio.of(times['NumPy'], times['Treadle'])}")
    steps = [scheduled(args.size, args.target)[1] for _ in range(args.rounds)]
    print(f"a step: median {np.median(steps) * 1e3:.2f} ms, of {len(steps[0])}")


if __name__ == "__main__":
    main()
