"""Time a fresh process from its start to its first answer, beside ONNX Runtime's.

    python benchmarks/starting.py [WORKLOAD ...] [--rounds N]

One script serves both engines. Treadle runs it with an empty cache, again with the cache that this
left, and then on a second checkpoint, whose weights all differ. pip gives an installed package its
bytecode, so a checkout is given its own first.
"""

from __future__ import annotations

import argparse
import compileall
import os
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from models import WORKLOADS
from onnx import numpy_helper
from turns import Ratio, in_turns

SCRIPT = """
import importlib, os, sys, numpy
engine, model, inputs = sys.argv[1:]
importlib.import_module(engine).InferenceSession(model).run(None, dict(numpy.load(inputs)))
os._exit(0)
"""


def first_answer(engine: str, model: Path, inputs: Path, cache: str = "") -> float:
    command = [sys.executable, "-c", SCRIPT, engine, model, inputs]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"TREADLE_CACHE_DIR": cache}, check=True)
    return time.perf_counter() - start


def starts_of_treadle(model: Path, second: Path, inputs: Path) -> list[float]:
    with TemporaryDirectory() as cache:
        return [first_answer("treadle", file, inputs, cache) for file in (model, model, second)]


def fine_tuned(model: Path, path: Path) -> Path:
    """The same graph, with a little noise on each weight."""
    proto, random = onnx.load(model), np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        if (values := numpy_helper.to_array(tensor)).dtype == np.float32 and values.size > 8:
            noise = random.normal(1, 0.01, values.shape).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values * noise, tensor.name))
    onnx.save(proto, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    compileall.compile_dir(Path(find_spec("treadle").origin).parent, quiet=1)
    cold_ratios = []
    for name in args.names or ["minilm", "piper", "rapidocr"]:
        with TemporaryDirectory() as folder:
            model, inputs = WORKLOADS[name].path(), Path(folder, "inputs.npz")
            np.savez(inputs, **WORKLOADS[name].inputs())
            other = fine_tuned(model, Path(folder, "second.onnx"))
            starts = {
                "theirs": partial(first_answer, "onnxruntime", model, inputs),
                "ours": partial(starts_of_treadle, model, other, inputs),
            }
            theirs, ours = in_turns(starts, args.rounds).values()
        cold, cached, second = zip(*ours, strict=True)
        cold_ratios.append(Ratio.of(cold, theirs).median)
        print(
            f"{name:<12}ONNX Runtime {median(theirs):.2f} s"
            f"   cold {median(cold):.2f} s, {Ratio.of(cold, theirs)}"
            f"   cached {median(cached):.2f} s, {Ratio.of(cached, theirs)}"
            f"   second checkpoint {Ratio.of(second, cold).median:.0%} of cold",
            flush=True,
        )
    print(f"geometric mean of the cold ratios: {geometric_mean(cold_ratios):.1f}×")


if __name__ == "__main__":
    main()
