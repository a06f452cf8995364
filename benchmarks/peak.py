"""Measure how many float32 operations a second this machine's FMA units can do.

python benchmarks/peak.py [THREADS]
"""

import sys
import time

import numpy as np

import treadle
from treadle.target import Cpu, Target
from treadle.tuning.roofline import Roofline


def fma_loop():
    return Roofline(Cpu.of(Target("cpu"))).fma_loop()


if __name__ == "__main__":
    treadle.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 2)
    run, operations = fma_loop()
    ticks = [time.perf_counter()]
    for _ in range(200):
        run()
        ticks.append(time.perf_counter())
    median, best = operations / np.percentile(np.diff(ticks), [50, 0]) / 1e9
    print(f"{median:.0f} GFLOP/s (best {best:.0f})")
