"""Compare Treadle's speed, untuned, with ONNX Runtime's, OpenVINO's and PyTorch's.

    python benchmarks/compare.py --chart docs/speed.svg        # every workload
    python benchmarks/compare.py minilm --tokens 3x37 --engines onnxruntime

Each engine loads a model once, with symbolic sizes where it has them, whatever the inputs are. The
engine `pinned` is Treadle again, compiled for just the sizes at hand. After each engine's time come
Treadle's speed against it, with its quartiles, and how far apart their outputs are. The status is 1
if they are too far apart. A quantised model's roundings differ from engine to engine, so each
output is compared with the float32 model's instead, and Treadle's must be about as near as any.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import engines
import numpy as np
from chart import bar_chart
from models import WORKLOADS, Feed, Quantized, Shipped, Workload, token_sizes
from peak import Peak
from turns import Process, Ratio, in_turns

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
OTHERS = ["pytorch", "pinned"]
TOLERANCE = 1e-4
"""Of the output's largest magnitude."""
SLACK = 1.25
"""Treadle's error on a quantised model may be so many times a peer's."""
KINDS = {
    Workload: "the faster peer, in float32",
    Shipped: "ONNX Runtime, on shipped files",
    Quantized: "the faster peer, on quantised files",
}


@dataclass(frozen=True)
class Result:
    title: str
    speeds: dict[str, Ratio]
    """Treadle's speed against each peer."""
    agrees: bool
    kind: type = Workload


def measure(
    workload: Workload | Shipped | Quantized, peak: Peak, args: argparse.Namespace
) -> Iterator[Result]:
    """Only a `Workload` has a PyTorch model. A shipped file's users run it on ONNX Runtime."""
    path, kind = str(workload.path()), type(workload)
    able = {Workload: args.engines, Shipped: ["onnxruntime"], Quantized: PEERS}[kind]
    names = [name for name in args.engines if name in able]
    with ExitStack() as stack:
        loaded = {name: stack.enter_context(Process()) for name in ["treadle", *names]}
        for name, process in loaded.items():
            if name != "pinned":
                model = workload if name == "pytorch" else path
                process.hold(getattr(engines, name), model, args.threads)
        for title, feed in workload.feeds(args.tokens).items():
            if "pinned" in loaded and (sizes := token_sizes(feed)):
                loaded["pinned"].hold(engines.treadle, path, args.threads, sizes)
            else:
                loaded.pop("pinned", None)
            with Process() as process:
                operations = process(workload.operations, feed) if kind is Workload else 0
                exact = None
                if kind is Quantized:
                    process.hold(engines.onnxruntime, str(workload.original.path()), args.threads)
                    exact, _ = process.run(feed)
            outputs = {name: process.run(feed)[0] for name, process in loaded.items()}
            bursts = {name: partial(process.burst, feed) for name, process in loaded.items()}
            times = in_turns({**bursts, "peak": peak.rate}, args.rounds)
            if args.tvm and kind is Workload:
                outputs["apache-tvm"], seconds = apache_tvm_once(path, feed, args)
                times["apache-tvm"] = [seconds] * args.rounds
            yield replace(report(title, operations, outputs, times, exact), kind=kind)


def apache_tvm_once(path: str, feed: Feed, args: argparse.Namespace) -> tuple[np.ndarray, float]:
    """It is too slow to take turns."""
    with Process() as process:
        process(engines.use_environment, args.tvm)
        shapes = {name: list(array.shape) for name, array in feed.items()}
        process.hold(engines.apache_tvm, path, args.threads, shapes)
        return process.run(feed)


def relative_error(output: np.ndarray, exact: np.ndarray) -> float:
    """The root mean square of the difference, over that of the exact output."""
    return float(np.linalg.norm(output - exact) / np.linalg.norm(exact))


def report(
    title: str,
    operations: int,
    outputs: dict[str, np.ndarray],
    times: dict[str, list[float]],
    exact: np.ndarray | None = None,
) -> Result:
    """`exact` is the float32 model's output, if this model is quantised."""
    ours, peak, agrees = times["treadle"], times["peak"], True
    work = f": {operations / 1e9:.2f} GFLOP; peak {np.median(peak) / 1e9:.0f} GFLOP/s"
    print(title + work * bool(operations))
    for name, output in outputs.items():
        share = Ratio.of(np.divide(operations, times[name]), peak).median
        line = f"    {name:<12}{1000 * np.median(times[name]):9.3f} ms"
        line += f"{share:6.0%} of peak" * bool(operations)
        line += f"   {Ratio.of(times[name], ours)}" * (name != "treadle")
        is_right = True
        if exact is not None:
            line += f"   error {(own := relative_error(output, exact)):.3f}"
            is_right = relative_error(outputs["treadle"], exact) <= SLACK * own
        elif name != "treadle":
            gap = np.abs(outputs["treadle"] - output).max() / np.abs(output).max()
            line += f"   difference {gap:.0e}"
            is_right = bool(gap <= TOLERANCE)
        line += "" if is_right else "   WRONG"
        agrees &= is_right
        print(line, flush=True)
    return Result(title, {PEERS[n]: Ratio.of(times[n], ours) for n in times if n in PEERS}, agrees)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    installed = [name for name in PEERS if find_spec(name)]
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--tokens", nargs="+", default=[], metavar="BATCHxLENGTH")
    parser.add_argument("--engines", nargs="+", choices=installed + OTHERS)
    parser.add_argument("--tvm", metavar="VENV", help="an environment that has apache-tvm")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    parser.set_defaults(engines=installed + OTHERS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"no workload is named {unknown.pop()}; there are {', '.join(WORKLOADS)}")

    with Peak(args.threads) as peak:
        workloads = [WORKLOADS[name] for name in args.names or WORKLOADS]
        results = [result for each in workloads for result in measure(each, peak, args)]
    compared = [result for result in results if result.speeds]
    for kind, what in KINDS.items():
        speeds = (x.speeds.values() for x in compared if x.kind is kind)
        if leads := [min(speed.median for speed in each) for each in speeds]:
            mean = statistics.geometric_mean(leads)
            print(f"against {what}: geometric mean {mean:.2f}×, least {min(leads):.2f}×")
    if compared and args.chart:
        chart = bar_chart({result.title: result.speeds for result in compared})
        args.chart.write_text(chart, encoding="utf-8")
    return 0 if all(result.agrees for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
