"""Time a cold compile, from an ONNX file to a model that can run, beside apache-tvm's.

    python benchmarks/compiling.py [WORKLOAD ...] [--tvm VENV]

Each compile has a fresh process, and its time includes importing the compiler. Treadle keeps the
sizes symbolic, and TVM is given pinned ones. pip gives an installed package its bytecode, so a
checkout is given its own first.
"""

from __future__ import annotations

import argparse
import compileall
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import engines
import numpy as np
from models import WORKLOADS, Workload
from turns import Process, Ratio, in_turns

THREADS = 2


def ours(workload: Workload) -> float:
    with Process() as process:
        return process.hold(engines.treadle, str(workload.path()), THREADS)


def theirs(workload: Workload, environment: str) -> float:
    shapes = {name: list(array.shape) for name, array in workload.inputs().items()}
    with Process() as process:
        process(engines.use_environment, environment)
        return process.hold(engines.apache_tvm, str(workload.path()), THREADS, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--tvm", metavar="VENV", help="an environment that has apache-tvm")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    compileall.compile_dir(Path(find_spec("treadle").origin).parent, quiet=1)
    for name in args.names or ["minilm", "resnet50"]:
        compiles = {"treadle": partial(ours, WORKLOADS[name])}
        if args.tvm:
            compiles["apache-tvm"] = partial(theirs, WORKLOADS[name], args.tvm)
        times = in_turns(compiles, args.rounds)
        line = "".join(f"   {engine} {np.median(own):.1f} s" for engine, own in times.items())
        ratio = f"   time {Ratio.of(*times.values())} of TVM's" if args.tvm else ""
        print(f"{name:<12}{line}{ratio}", flush=True)


if __name__ == "__main__":
    main()
