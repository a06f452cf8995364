"""Compare Treadle's speed with ONNX Runtime's, and with OpenVINO's where that is installed.

    python benchmarks/compare.py                          # every workload
    python benchmarks/compare.py minilm --tokens 1x16 1x128 8x128

Each engine runs in a process of its own. They take turns in short bursts, so that a change in the
machine's load falls on all alike, and a ratio is taken within each round. A model is compiled
once, with symbolic sizes where it has them, whatever the inputs are.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
from models import WORKLOADS, Feed, Workload

Run = Callable[[Feed], np.ndarray]

BURST_SECONDS = 0.15
PAUSE_SECONDS = 0.1
"""Long enough for the threads of the engine that just ran to stop spinning."""
TOLERANCE = 1e-4


def load_treadle(path: str, threads: int) -> Run:
    import treadle

    treadle.set_num_threads(threads)
    model = treadle.compile(path, cache=False)
    return lambda feed: next(iter(model.run(feed).values()))


def load_onnxruntime(path: str, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def load_openvino(path: str, threads: int) -> Run:
    import openvino

    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed)[0]


ENGINES = {"treadle": load_treadle, "onnxruntime": load_onnxruntime, "openvino": load_openvino}

# In an engine's process

_run: Run


def load(engine: str, path: str, threads: int) -> float:
    """Load the model. Return the seconds that it took, the engine's imports included."""
    global _run
    start = time.perf_counter()
    _run = ENGINES[engine](path, threads)
    return time.perf_counter() - start


def infer(feed: Feed) -> np.ndarray:
    return _run(feed)


def burst(feed: Feed) -> float:
    """The median seconds of a few runs, after one that wakes the threads and fills the caches."""
    _run(feed)
    ticks = [time.perf_counter()]
    while len(ticks) <= 2 or ticks[-1] - ticks[0] < BURST_SECONDS:
        _run(feed)
        ticks.append(time.perf_counter())
    return float(np.median(np.diff(ticks)))


# In the main process

Processes = dict[str, ProcessPoolExecutor]


def measure(processes: Processes, feed: Feed, rounds: int) -> dict[str, list[float]]:
    """Each engine's time in each round. The order of the engines rotates."""
    engines = list(processes)
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    for turn in range(rounds):
        for engine in np.roll(engines, turn):
            time.sleep(PAUSE_SECONDS)
            times[engine].append(processes[engine].submit(burst, feed).result())
    return times


def compare(processes: Processes, feed: Feed, rounds: int) -> bool:
    """Print a line for each engine. Return whether Treadle's output agrees with the others'."""
    outputs = {engine: each.submit(infer, feed).result() for engine, each in processes.items()}
    times = measure(processes, feed, rounds)
    agrees = True
    for engine, own in times.items():
        line = f"    {engine:<12}{1000 * statistics.median(own):9.2f} ms"
        if engine != "treadle":
            low, ratio, high = np.percentile(np.divide(own, times["treadle"]), [25, 50, 75])
            gap = np.abs(outputs["treadle"] - outputs[engine]).max() / np.abs(outputs[engine]).max()
            line += f"   Treadle's speed {ratio:.2f}× (quartiles {low:.2f} to {high:.2f})"
            line += f"   difference {gap:.1e}" + ("" if gap <= TOLERANCE else "   WRONG")
            agrees &= bool(gap <= TOLERANCE)
        print(line, flush=True)
    return agrees


def feeds(workload: Workload, shapes: list[str]) -> list[Feed]:
    if "input_ids" not in workload.inputs():
        return [workload.inputs()]
    sizes = (map(int, shape.split("x")) for shape in shapes)
    return [workload.inputs(batch=batch, length=length) for batch, length in sizes]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--tokens", nargs="+", default=["1x128"], metavar="BATCHxLENGTH")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"no workload is named {unknown.pop()}; there are {', '.join(WORKLOADS)}")

    engines = [engine for engine in ENGINES if engine != "openvino" or find_spec(engine)]
    spawn = multiprocessing.get_context("spawn")
    agrees = True
    for name in args.names or WORKLOADS:
        path = str(WORKLOADS[name].path())
        with ExitStack() as stack:
            processes = {e: stack.enter_context(ProcessPoolExecutor(1, spawn)) for e in engines}
            took = {e: p.submit(load, e, path, args.threads).result() for e, p in processes.items()}
            print(f"{name}, {args.threads} threads: cold compile {took['treadle']:.1f} s")
            for feed in feeds(WORKLOADS[name], args.tokens):
                print(f"  input {list(next(iter(feed.values())).shape)}")
                agrees &= compare(processes, feed, args.rounds)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
