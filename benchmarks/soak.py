"""Check that memory stays flat over many calls, and that compile time is linear in depth, on Linux.

    python benchmarks/soak.py

The model is a stack of residual blocks: a layer norm, two matrix products and a ReLU. The status
is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import treadle

WIDTH = 16
CALLS, MOST_GROWTH = 100_000, 1 << 20
DEPTH, MOST_RATIO = 100, 12


def network(depth: int) -> onnx.ModelProto:
    blocks = (
        f"""a{i} = LayerNormalization(x{i}, g{i})  b{i} = MatMul(a{i}, u{i})  c{i} = Relu(b{i})
            d{i} = MatMul(c{i}, v{i})  x{i + 1} = Add(d{i}, x{i}) """
        for i in range(depth)
    )
    kind = f"float[batch, length, {WIDTH}]"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>'
        f"stack ({kind} x0) => ({kind} x{depth}) {{ {''.join(blocks)} }}"
    )
    random = np.random.default_rng(0)
    for i in range(depth):
        for name, rank in ("g", 1), ("u", 2), ("v", 2):
            weight = random.standard_normal([WIDTH] * rank, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{i}"))
    return model


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def memory_is_flat() -> bool:
    """There are more shapes than a model remembers plans for, and one call in a hundred fails."""
    model, random = treadle.compile(network(2), cache=False), np.random.default_rng(0)
    x, readings = np.ones((8, 128, WIDTH), np.float32), []
    for _ in range(10):
        for call, (batch, length) in enumerate(random.integers(1, (9, 129), (CALLS // 10, 2))):
            try:
                model(x[:batch, :length, : None if call % 100 else 1])
            except treadle.Error:
                assert call % 100 == 0
        readings.append(resident_bytes())
    print(
        f"resident MiB at each tenth of {CALLS:,} calls:", *(f"{n / 2**20:.1f}" for n in readings)
    )
    return max(readings) - readings[0] <= MOST_GROWTH


def compile_seconds(depth: int) -> float:
    source = network(depth)
    gc.collect()
    start = time.process_time()
    treadle.compile(source, cache=False)
    return time.process_time() - start


def compiling_is_linear(rounds: int) -> bool:
    compile_seconds(1)  # loads the compiler
    times = [[compile_seconds(depth) for depth in (DEPTH, 10 * DEPTH)] for _ in range(rounds)]
    shallow, deep = np.min(times, axis=0)
    print(
        f"processor seconds to compile {DEPTH} and {10 * DEPTH:,} blocks: "
        f"{shallow:.2f} and {deep:.2f}, or {deep / shallow:.1f}×"
    )
    return bool(deep <= MOST_RATIO * shallow)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="each depth counts its best round")
    rounds = parser.parse_args().rounds
    return 0 if all([memory_is_flat(), compiling_is_linear(rounds)]) else 1


if __name__ == "__main__":
    sys.exit(main())
