"""Treadle on a GPU against PyTorch, in float16, on models with random weights.

    python benchmarks/gpu.py [bert resnet50 matmul] [--target opencl] [--small]

Treadle is built with each choice of `-tensor-cores` and `-graphs`. A time is that of one call among
many that are queued together. The engines take turns, and a ratio is taken within each round.
PyTorch runs on the GPU if the target is CUDA. With OpenCL, or with `--small` and a PyTorch that
finds no GPU, it runs on the CPU.
"""

from __future__ import annotations

import argparse
import copy
import io
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from models import Workload, image, tokens
from turns import BURST_SECONDS, Ratio, in_turns

import treadle
import tvm

EAGER, COMPILED = "PyTorch eager", "torch.compile"
FLAGS = "", " -graphs", " -tensor-cores", " -tensor-cores -graphs"
MODELS = {
    "bert": Workload(
        "bert", None, partial(tokens, "input_ids", "attention_mask"), architecture="BertModel"
    ),
    "resnet50": Workload("resnet50", None, image, architecture="ResNetForImageClassification"),
}
SMALL = {
    "bert": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    },
    "resnet50": {"embedding_size": 8, "hidden_sizes": [32], "depths": [1]},
}


class Product(torch.nn.Module):
    """On a GPU, PyTorch hands this to cuBLAS."""

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def problem(name: str, is_small: bool) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    if name == "matmul":
        side = 128 if is_small else 4096
        return Product(), list(torch.randn(2, side, side, generator=torch.manual_seed(0)))
    options = (SMALL[name] if is_small else {}) | {"num_labels": 1000}
    workload = replace(MODELS[name], options=options)
    return workload.network(), list(map(torch.from_numpy, workload.inputs().values()))


def exported(network: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> onnx.ModelProto:
    """The exporter mixes up the dtypes of fused attention, so it is given the plain form."""
    network = copy.deepcopy(network)
    for part in network.children():
        part.set_attn_implementation("eager")
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:
        torch.onnx.export(network, tuple(inputs), file, opset_version=17, dynamo=False)
        return onnx.load_from_string(file.getvalue())


@dataclass
class Engine:
    call: Callable[[], Any]
    wait: Callable[[], None]

    def error(self, exact: np.ndarray) -> float:
        """The largest, as a share of the largest value. Only a third call replays a graph again."""
        result = [self.call() for _ in range(3)][-1]
        actual = (result.cpu() if torch.is_tensor(result) else result).numpy()
        return float(np.abs(actual - exact).max() / np.abs(exact).max())

    def seconds(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self.call()
        self.wait()
        return (time.perf_counter() - start) / count

    def burst(self) -> float:
        return self.seconds(max(1, int(BURST_SECONDS / self.seconds(2))))


@torch.no_grad()
def compare(name: str, args: argparse.Namespace) -> bool:
    """Print one table. Return whether every engine is about as exact as PyTorch eager."""
    gpu = tvm.device(args.target)
    place = str(gpu) if gpu.type == "cuda" and torch.cuda.is_available() else "cpu"
    network, inputs = problem(name, args.small)
    inputs = [(x.half() if x.is_floating_point() else x).to(place) for x in inputs]
    widened = [x.float() if x.is_floating_point() else x for x in inputs]
    exact = network.to(place).half().float()(*widened).cpu().numpy()
    source = exported(network.half(), inputs)

    peers = {EAGER: network}
    if name != "matmul" and not args.small:
        peers[COMPILED] = torch.compile(network)
        peers[f"{COMPILED} with graphs"] = torch.compile(network, mode="reduce-overhead")
    wait = torch.get_device_module(place).synchronize
    engines = {title: Engine(partial(peer, *inputs), wait) for title, peer in peers.items()}
    given = [x if x.is_cuda else tvm.runtime.tensor(x.numpy(), gpu) for x in inputs]
    for flags in FLAGS:
        model = treadle.compile(source, target=args.target + flags, cache=False)
        engines[f"Treadle{flags}"] = Engine(partial(model, *given), gpu.sync)

    errors = {title: engine.error(exact) for title, engine in engines.items()}
    is_right = {title: error <= 4 * errors[EAGER] + 1e-3 for title, error in errors.items()}
    times = in_turns({title: engine.burst for title, engine in engines.items()}, args.rounds, 0)
    heads = [name, "ms", "error", *(f"speed over {peer}" for peer in peers)]
    print("", row(heads), row(["---"] * len(heads)), sep="\n")
    for title, own in times.items():
        error = f"{errors[title]:.1e}{'' if is_right[title] else ' WRONG'}"
        ratios = (Ratio.of(times[peer], own) for peer in peers)
        print(row([title, f"{1e3 * np.median(own):.3f}", error, *ratios]), flush=True)
    return all(is_right.values())


def row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def main(argv: Sequence[str] | None = None) -> int:
    names = ["matmul", *MODELS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {names}; by default all")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--small", action="store_true", help="tiny sizes, and no torch.compile")
    args = parser.parse_args(argv)
    for name in set(args.names) - set(names):
        parser.error(f"there is no {name!r}; there are {names}")
    gpu = tvm.device(args.target)
    try:
        gpu.require()
    except treadle.Error as error:
        parser.error(str(error))
    if gpu.type == "cuda" and not (args.small or torch.cuda.is_available()):
        parser.error("this PyTorch has no CUDA: install a build that has")
    print(f"{gpu.device_name}, PyTorch {torch.__version__}")
    # The reference is float32 throughout.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        verdicts = [compare(name, args) for name in args.names or names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
