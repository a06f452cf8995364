"""Measure `torch.compile(backend="treadle")` against eager PyTorch.

    python benchmarks/torch_compile.py mlp resnet training
    python benchmarks/torch_compile.py smollm
    python benchmarks/torch_compile.py whisper
    python benchmarks/torch_compile.py smollm --freeze

Each engine has a process of its own, so the memory is that of a program which uses only it.
"""

from __future__ import annotations

import argparse
import resource
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from turns import Process, Ratio, in_turns, limit_threads

SMALL, LARGE = (64, 128, 128, 10), (784, 512, 256, 10)
NEW_TOKENS = 32
PROMPTS = "The capital of France is", "Write a short story about a robot who learns to paint."
"""The second has another length, so that Dynamo makes the graphs that a real program has."""

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


def perceptron(widths: tuple[int, ...]) -> Any:
    from torch import nn

    pairs = pairwise(widths)
    return nn.Sequential(*(x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())))[:-1]


def mlp(widths: tuple[int, ...], rows: int, compiled: Compile) -> Callable[[], Any]:
    import torch

    return partial(compiled(perceptron(widths).eval()), torch.randn(rows, widths[0]))


def training(compiled: Compile) -> Callable[[], Any]:
    import torch

    network, x = perceptron(LARGE), torch.randn(64, LARGE[0])
    run, weights = compiled(network), list(network.parameters())

    @torch.enable_grad()
    def gradient() -> Any:
        return torch.autograd.grad(run(x).square().mean(), weights)[0]

    return gradient


def resnet(compiled: Compile) -> Callable[[], Any]:
    import torch
    from transformers import ResNetForImageClassification

    run = compiled(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))
    image = torch.randn(1, 3, 224, 224)
    return lambda: run(image).logits


def generating(model: Any, inputs: Any, **options: Any) -> Callable[[], Any]:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(model.generate, **inputs, **lengths, do_sample=False, **options)


def smollm(compiled: Compile) -> Callable[[], Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model.forward, tokenizer = compiled(model.forward), AutoTokenizer.from_pretrained(name)
    first, second = (generating(model, tokenizer(x, return_tensors="pt")) for x in PROMPTS)
    first()
    return second


def whisper(compiled: Compile) -> Callable[[], Any]:
    import torch
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    for part in model, model.get_encoder():  # `generate` calls the encoder by itself
        part.forward = compiled(part.forward)
    return generating(model, {"input_features": torch.randn(1, 80, 3000)}, language="en")


CASES = {
    "mlp": {
        f"MLP {'-'.join(map(str, widths))}, {rows} rows": partial(mlp, widths, rows)
        for widths in (SMALL, LARGE)
        for rows in (1, 8, 64)
    },
    "training": {"the larger MLP's gradients, 64 rows": training},
    "resnet": {"ResNet-50": resnet},
    "smollm": {f"SmolLM2-135M, {NEW_TOKENS} tokens": smollm},
    "whisper": {f"Whisper tiny, {NEW_TOKENS} tokens": whisper},
}


def prepared(case: Callable[[Compile], Any], options: dict[str, Any] | None) -> Callable[[], Any]:
    """With no options, the engine is eager PyTorch."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    compiled = partial(torch.compile, backend="treadle", options=options, disable=options is None)
    (run := case(compiled))()
    return run


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    limit_threads(args.threads)
    with Process() as eager, Process() as ours:
        for title, case in (pair for name in args.cases for pair in CASES[name].items()):
            eager.hold(prepared, case, None)
            start = ours.hold(prepared, case, {"freeze": args.freeze})
            np.testing.assert_allclose(ours.run()[0], eager.run()[0], rtol=1e-3, atol=1e-3)
            times = in_turns({"eager": eager.burst, "ours": ours.burst}, args.rounds)
            seconds, ratio = np.median(times["ours"]), Ratio.of(times["eager"], times["ours"])
            print(f"{title}: {seconds * 1e3:.4g} ms, {ratio} as fast as eager")
            peaks = f"{ours(peak_gigabytes):.2f} GB, and eager's {eager(peak_gigabytes):.2f} GB"
            print(f"  ready in {start:.0f} s, with a peak memory of {peaks}", flush=True)


if __name__ == "__main__":
    main()
