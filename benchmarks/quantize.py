"""Measure what `quantize=` gains and loses against Treadle's float32.

    python benchmarks/quantize.py [WORKLOAD ...]

For each model: its speed, its error, and the size of its saved file. Then one row times a weight
that no cache holds, against the rate at which a plain loop reads as much memory.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from compare import relative_error
from models import WORKLOADS, Feed
from turns import Process, Ratio, in_turns, limit_threads, median_seconds

import treadle
from treadle import relax, tir
from treadle.target import Cpu, Target
from treadle.tuning.roofline import Roofline

FORMATS = "int8", "int4"
LARGE = [(8192, 65536), (960, 560000)]
"""Depth and columns. In four bits, each has 256 MiB."""


def saved(source: object, path: Path, target: str, quantize: str | None) -> Callable:
    treadle.compile(source, target=target, quantize=quantize, cache=False).save(path)
    model = treadle.load(path)
    return lambda feed: next(iter(model.run(feed).values()))


def large_layer(shape: tuple[int, int], *options: object) -> Callable:
    block = np.random.default_rng(0).standard_normal((shape[0], 4096), np.float32)
    weights = np.take(block.astype(np.float16), np.arange(shape[1]) % 4096, 1)
    x = relax.Var("x", relax.TensorStructInfo([tir.SizeVar("m", "int64"), shape[0]], "float16"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.matmul(x, relax.const(weights), "float32"))
    return saved(builder.get(), *options)


def models(name: str, feed: Feed, path: Path, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        processes, sizes = {x: stack.enter_context(Process()) for x in (None, *FORMATS)}, {}
        for quantize, process in processes.items():
            process.hold(saved, WORKLOADS[name].path(), path, args.target, quantize)
            sizes[quantize] = path.stat().st_size
        outputs = {x: process.run(feed)[0] for x, process in processes.items()}
        bursts = {x: partial(process.burst, feed) for x, process in processes.items()}
        times = in_turns(bursts, args.rounds)
    print(f"{name}: {1000 * np.median(times[None]):.2f} ms, {sizes[None] / 1e6:.0f} MB")
    for x in FORMATS:
        error, size = relative_error(outputs[x], outputs[None]), sizes[x] / sizes[None]
        print(f"    {x}  {Ratio.of(times[None], times[x])}  error {error:.3f}  file {size:.1%}")


def one_row(shape: tuple[int, int], quantize: str, path: Path, args: argparse.Namespace) -> None:
    read, size = Roofline(Cpu.of(Target("cpu"))).read_loop()
    with Process() as process:
        process.hold(large_layer, shape, path, args.target, quantize)
        ours = partial(process.burst, {"x": np.ones((1, shape[0]), np.float16)})
        times = in_turns({"ours": ours, "read": partial(median_seconds, read)}, args.rounds)
    rate, most = path.stat().st_size / np.array(times["ours"]), size / np.array(times["read"])
    rates = f"{np.median(rate) / 1e9:.0f} of {np.median(most) / 1e9:.0f} GB/s"
    print(f"one row, {quantize}, {shape}: {rates}, {Ratio.of(rate, most)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["minilm", "distilbert", "vit", "resnet50"])
    parser.add_argument("--only", choices=["models", "rows"])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    limit_threads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.treadle")
        for name in args.names if args.only != "rows" else ():
            [feed] = WORKLOADS[name].feeds(["1x128"]).values()
            models(name, feed, path, args)
        for shape in LARGE if args.only != "models" else ():
            for quantize in FORMATS:
                one_row(shape, quantize, path, args)


if __name__ == "__main__":
    main()
