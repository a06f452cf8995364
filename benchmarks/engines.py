"""How each engine loads a workload: in float32, on so many threads, as its own guide advises."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Callable

import numpy as np
from models import Feed, Workload

Run = Callable[[Feed], np.ndarray]


def treadle(path: str, threads: int, dims: dict[str, int] | None = None) -> Run:
    import treadle

    treadle.set_num_threads(threads)
    model = treadle.compile(path, dims=dims, cache=False)
    return lambda feed: next(iter(model.run(feed).values()))


def onnxruntime(path: str, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def openvino(path: str, threads: int) -> Run:
    import openvino

    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed)[0]


def pytorch(workload: Workload, threads: int) -> Run:
    import torch

    torch.set_num_threads(threads)
    network = workload.network()
    return torch.inference_mode()(lambda feed: network(*map(torch.tensor, feed.values())).numpy())


def use_environment(environment: str) -> None:
    """Let this process import first what a virtual environment holds, such as Apache TVM."""
    sys.path.insert(0, sysconfig.get_path("purelib", vars={"base": environment}))


def apache_tvm(path: str, threads: int, shapes: dict[str, list[int]]) -> Run:
    """Untuned, for this processor, with the sizes pinned."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    import tvm

    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    built = tvm.compile(from_onnx(onnx.load(path), shapes), target)
    main = tvm.relax.VirtualMachine(built, tvm.cpu())["main"]
    return lambda feed: main(*map(tvm.runtime.tensor, feed.values())).numpy()
