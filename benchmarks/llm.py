"""Compare a `LanguageModel`'s speed and quality with llama.cpp's, at equal quantisation.

    python benchmarks/llm.py --llama VENV --gguf MODEL-F16.gguf

`VENV` has `llama-cpp-python`, built from source for this processor, and the GGUF file has the same
checkpoint in float16. With neither, only Treadle is measured. llama.cpp runs with and without its
flash attention, and the faster counts.
"""

from __future__ import annotations

import argparse
import ctypes
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import engines
import numpy as np
from turns import Process, Ratio, in_turns, limit_threads, median_seconds

import treadle
from treadle.target import Cpu, Target
from treadle.tuning.roofline import Roofline

PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, DEEP, STEPS, TOGETHER, JUDGED = 256, 4096, 32, 8, 1024
TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"
FIRST_TOKEN = """import sys, treadle
lm = treadle.LanguageModel(sys.argv[1], quantize=sys.argv[2], target=sys.argv[3])
print(next(iter(lm.stream("Once upon a"))), flush=True)
lm.sequence().feed([1] * 256)
print(next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))"""


class Ours:
    def __init__(self, path: Path) -> None:
        self.lm = treadle.load(path)
        self.sequence = self.lm.sequence()
        self.feed, self.cut = self.sequence.feed, self.sequence.truncate

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.lm.sequence().feed(tokens, all_logits=True)

    def together(self, tokens: list[int]) -> float:
        sequences = [self.lm.sequence() for _ in range(TOGETHER)]
        self.lm.feed(sequences, [tokens[k : k + PROMPT // 4] for k in range(TOGETHER)])
        start = time.perf_counter()
        for token in tokens[:STEPS]:
            self.lm.feed(sequences, [[token]] * TOGETHER)
        return STEPS * TOGETHER / (time.perf_counter() - start)


class Llama:
    def __init__(self, path: Path, threads: int, is_flash: bool) -> None:
        import llama_cpp

        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": is_flash}
        self.open = partial(llama_cpp.Llama, str(path), verbose=False, **options)
        self.model = self.open(n_ctx=DEEP + 256)
        self.feed = self.model.eval

    def cut(self, length: int) -> None:
        self.model.n_tokens = length

    def logits(self, tokens: list[int]) -> np.ndarray:
        model = self.open(n_ctx=len(tokens), logits_all=True)
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()


def held(kind: type, *args: object) -> Callable:
    """A function that calls an engine's method by name, or gives its tokens a second."""
    engine = kind(*args)

    def call(what: str, tokens: list[int], depth: int = 0) -> object:
        if what not in ("prompt", "decode"):
            return getattr(engine, what)(tokens)
        engine.cut(depth)
        start = time.perf_counter()
        for piece in [tokens] if what == "prompt" else [[token] for token in tokens]:
            engine.feed(piece)
        return len(tokens) / (time.perf_counter() - start)

    return call


def reference(name: str) -> tuple[list[int], np.ndarray, int]:
    """The text's tokens, transformers' logits for the first of them, and the count of weights."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT.read_text("utf-8"))
    with torch.no_grad():
        logits = model(torch.tensor([tokens[:JUDGED]])).logits[0].numpy()
    return np.resize(tokens, DEEP).tolist(), logits, model.num_parameters()


def divergence(exact: np.ndarray, logits: np.ndarray) -> float:
    from scipy.special import log_softmax

    p, q = (log_softmax(x, -1) for x in (exact, logits))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def compile_to(path: Path, name: str, quantize: str, target: str) -> int:
    """It gives the bytes of the weights."""
    lm = treadle.LanguageModel(name, quantize=quantize, target=target)
    lm.save(path)
    return sum(weight.nbytes for weight in lm._decoder.executable.constants)


def quantize_gguf(source: Path, path: Path, form: str) -> None:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))


def first_token(name: str, quantize: str, target: str) -> tuple[float, int]:
    """The seconds from a process's start, and its peak memory after a prompt."""
    start, command = (
        time.perf_counter(),
        [sys.executable, "-c", FIRST_TOKEN, name, quantize, target],
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        return time.perf_counter() - start, int(process.stdout.read().split()[-1]) << 10


def measure(quantize: str, judge: tuple, folder: Path, args: argparse.Namespace) -> None:
    (tokens, exact, count), saved, gguf = judge, folder / "model.treadle", folder / "model.gguf"
    with Process() as process:
        start = time.perf_counter()
        size = process(compile_to, saved, args.name, quantize, args.target)
    print(f"{quantize}: compiled in {time.perf_counter() - start:.0f} s", end="; ")
    seconds, memory = min(first_token(args.name, quantize, args.target) for _ in range(3))
    print(f"first token in {seconds:.2f} s; {memory / 1e6:.0f} MB for {size / 1e6:.0f} of weights")

    with ExitStack() as stack:
        processes = {"Treadle": (ours := stack.enter_context(Process()))}
        ours.hold(held, Ours, saved)
        sizes = {"Treadle": size}
        for name in ["llama.cpp", "flash"] if args.llama else []:
            processes[name] = peer = stack.enter_context(Process())
            peer(engines.use_environment, args.llama)
            if name == "llama.cpp":
                peer(quantize_gguf, args.gguf, gguf, PEER_FORMATS[quantize])
                sizes[name] = gguf.stat().st_size
            peer.hold(held, Llama, gguf, args.threads, name == "flash")
        for name, own in sizes.items():
            gap = divergence(exact, processes[name].run("logits", tokens[:JUDGED])[0])
            print(f"  {name}: KL divergence {gap:.4f}, {8 * own / count:.2f} bits a weight")

        def rates(title: str, *call: object, **others: Callable[[], float]) -> dict[str, list]:
            turns = {name: lambda x=x: x.run(*call)[0] for name, x in processes.items()}
            found = in_turns(turns | others, args.rounds)
            line = f"  {title}: {np.median(found['Treadle']):.0f} tokens a second"
            if args.llama:
                peer = max(found["llama.cpp"], found["flash"], key=np.median)
                line += f"; llama.cpp {np.median(peer):.0f}, {Ratio.of(found['Treadle'], peer)}"
            print(line, flush=True)
            return found

        rates(f"a prompt of {PROMPT}", "prompt", tokens[:PROMPT])
        read, amount = Roofline(Cpu.of(Target("cpu"))).read_loop()
        found = rates(
            "decoding",
            *("decode", tokens[:STEPS], PROMPT // 4),
            most=lambda: amount / median_seconds(read) / size,
            together=lambda: ours.run("together", tokens)[0],
        )
        print(f"    of the memory's bandwidth: {Ratio.of(found['Treadle'], found['most'])}")
        print(f"    {TOGETHER} sequences over one: {Ratio.of(found['together'], found['Treadle'])}")
        for process in processes.values():
            process.run("prompt", tokens)
        rates(f"decoding at a depth of {DEEP}", "decode", tokens[:STEPS], DEEP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama", metavar="VENV")
    parser.add_argument("--gguf", type=Path, metavar="FILE")
    parser.add_argument("--quantize", nargs="+", choices=PEER_FORMATS, default=PEER_FORMATS)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if bool(args.llama) != bool(args.gguf):
        parser.error("--llama and --gguf go together")
    limit_threads(args.threads)
    with Process() as process:
        judge = process(reference, args.name)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE_DIR"] = folder
        for quantize in args.quantize:
            measure(quantize, judge, Path(folder), args)


if __name__ == "__main__":
    main()
