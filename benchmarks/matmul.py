"""Measure matrix products: the models' against the peak, and plain ones against NumPy.

    python benchmarks/matmul.py [--target "llvm -mcpu=x86-64-v3"]

A model's product has constant weights, which are packed when it is compiled. A plain one is written
in TVMScript or Relax with no schedule, and gets both of its operands in each call.

A product inside a model is not called from Python, so its share of the peak is also given without
the time of a call, which is that of a product of one element.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from peak import Peak
from turns import BLAS_PAUSE_SECONDS, Process, Ratio, in_turns, limit_threads
from tvm.script import tir as T

import tvm
from tvm import relax

Shape = tuple[int, int, int]

MODEL_SHAPES = {
    "MiniLM, 128 tokens": [(128, 384, 384), (128, 384, 1536), (128, 1536, 384)],
    "MiniLM, 512 tokens": [(512, 384, 384), (512, 384, 1536), (512, 1536, 384)],
    "DistilBERT, GPT-2": [(128, 768, 768), (128, 768, 3072), (128, 3072, 768)],
    "ViT-B/16": [(197, 768, 768), (197, 768, 3072), (197, 3072, 768)],
    "ResNet-50": [(3136, 64, 256), (784, 512, 128), (196, 256, 1024), (49, 2048, 512)],
    "MiniLM, 16 tokens": [(16, 384, 384), (16, 384, 1536), (16, 1536, 384)],
}
"""Rows, depth and columns."""
PLAIN_SHAPES = [(1024, 1024, 1024), (197, 768, 3072), (500, 500, 500)]


def in_relax(a: np.ndarray, b: np.ndarray, target: str, *, is_constant: bool) -> Callable:
    x, w = (relax.Var("x", relax.TensorStructInfo(each.shape, "float32")) for each in (a, b))
    builder = relax.BlockBuilder()
    with builder.function("main", [x] if is_constant else [x, w]):
        builder.emit_func_output(relax.op.matmul(x, relax.const(b) if is_constant else w))
    main = relax.VirtualMachine(tvm.compile(builder.get(), target), tvm.cpu())["main"]
    return partial(main, *map(tvm.runtime.tensor, [a] if is_constant else [a, b]))


def in_script(a: np.ndarray, b: np.ndarray, target: str) -> Callable:
    (m, k), (_, n) = a.shape, b.shape

    @T.prim_func
    def matmul(A: T.Buffer((m, k)), B: T.Buffer((k, n)), C: T.Buffer((m, n))):
        for i, j, r in T.grid(m, n, k):
            with T.block("C"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    C[vi, vj] = 0.0
                C[vi, vj] += A[vi, vr] * B[vr, vj]

    built = tvm.compile(matmul, target)
    tensors = [tvm.runtime.tensor(each) for each in (a, b, np.zeros((m, n), np.float32))]
    return lambda: (built(*tensors), tensors[-1])[1]


def in_numpy(a: np.ndarray, b: np.ndarray, target: str) -> Callable:
    return partial(np.matmul, a, b, out=a @ b)


def checked(make: Callable[..., Callable], shape: Shape, target: str) -> Callable:
    random, (m, k, n) = np.random.default_rng(0), shape
    a, b = random.standard_normal((m, k), np.float32), random.standard_normal((k, n), np.float32)
    run = make(a, b, target)
    np.testing.assert_allclose(np.from_dlpack(run()), a.astype(np.float64) @ b, atol=1e-3)
    return run


def against_the_peak(args: argparse.Namespace) -> None:
    packed = partial(in_relax, is_constant=True)
    with Process() as process, Process() as empty, Peak(args.threads) as peak:
        empty.hold(checked, packed, (1, 1, 1), args.target)
        for model, shapes in MODEL_SHAPES.items():
            print(model)
            for shape in shapes:
                process.hold(checked, packed, shape, args.target)
                bursts = {"seconds": process.burst, "call": empty.burst, "peak": peak.rate}
                found = in_turns(bursts, args.rounds)
                rates = 2 * np.prod(shape) / np.array(found["seconds"])
                net = 2 * np.prod(shape) / np.subtract(found["seconds"], found["call"])
                print(
                    f"  {shape!s:<20}{np.median(rates) / 1e9:5.0f} GFLOP/s"
                    f"   {Ratio.of(rates, found['peak'])} the peak;"
                    f" {Ratio.of(net, found['peak']).median:.2f}× without the call"
                )


def against_numpy(args: argparse.Namespace) -> None:
    plain = {"TVMScript": in_script, "Relax": partial(in_relax, is_constant=False)}
    with Process() as first, Process() as second, Process() as third:
        processes = dict(zip([*plain, "NumPy"], [first, second, third], strict=True))
        for shape in PLAIN_SHAPES:
            for name, process in processes.items():
                process.hold(checked, plain.get(name, in_numpy), shape, args.target)
            bursts = {name: process.burst for name, process in processes.items()}
            times = in_turns(bursts, args.rounds, BLAS_PAUSE_SECONDS)
            speeds = (f"{name} {Ratio.of(times['NumPy'], times[name])}" for name in plain)
            print(f"plain {shape!s:<20}against NumPy: {', '.join(speeds)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    limit_threads(args.threads)
    against_the_peak(args)
    against_numpy(args)


if __name__ == "__main__":
    main()
