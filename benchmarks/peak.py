"""Measure how many float32 operations a second this machine's FMA units can do.

python benchmarks/peak.py [THREADS]
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from tvm.script import tir as T

import treadle
import tvm
from treadle.dtype import FLOAT32
from treadle.target import Cpu, Target

_CHAINS = 12
"""Independent sums: enough to fill two units of latency four, and few enough for 16 registers."""
_STEPS, _TASKS = 40_000, 64


def fma_loop() -> tuple[Callable[[], object], float]:
    """A function that does nothing but FMAs on registers, and how many operations it does."""
    lanes = Cpu.of(Target("cpu")).lanes(FLOAT32)

    @T.prim_func
    def chains(state: T.Buffer((_TASKS, _CHAINS, lanes), "float32")):
        for task in T.parallel(_TASKS):
            sums = T.decl_buffer((_CHAINS, lanes), "float32", scope="local")
            for chain in T.unroll(_CHAINS):
                for lane in T.vectorized(lanes):
                    sums[chain, lane] = state[task, chain, lane]
            for _ in range(_STEPS):
                for chain in T.unroll(_CHAINS):
                    for lane in T.vectorized(lanes):
                        sums[chain, lane] = sums[chain, lane] * 0.75 + 0.25
            for chain in T.unroll(_CHAINS):
                for lane in T.vectorized(lanes):
                    state[task, chain, lane] = sums[chain, lane]

    kernel = tvm.compile(chains, "llvm")
    state = np.random.default_rng(0).random((_TASKS, _CHAINS, lanes), np.float32)
    return lambda: kernel(state), 2.0 * state.size * _STEPS


if __name__ == "__main__":
    treadle.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 2)
    run, operations = fma_loop()
    ticks = [time.perf_counter()]
    for _ in range(200):
        run()
        ticks.append(time.perf_counter())
    median, best = operations / np.percentile(np.diff(ticks), [50, 0]) / 1e9
    print(f"{median:.0f} GFLOP/s (best {best:.0f})")
