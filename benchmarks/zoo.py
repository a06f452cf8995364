"""Checks models against PyTorch by both routes, `torch.export` and ONNX.

    python benchmarks/zoo.py [NAME ...] [--route export|onnx] [--target T] [--tiny] [--speed]

Each model is compiled once, with its batch and its sequence length symbolic, and run at several
shapes. The figure is the largest error over the largest magnitude of PyTorch's output.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.export._patches import register_lstm_while_loop_decomposition

import treadle
from treadle.tuning.comparison import difference

TOLERANCE = 1e-3
TRACED_AT = 2, 9
SHAPES = (1, 1), (3, 17), (1, 128)
"""Pairs of a batch and a sequence length."""

Feed = dict[str, torch.Tensor]
Inputs = Callable[[transformers.PretrainedConfig, int, int], Feed]


def text(config, batch: int, length: int) -> Feed:
    """Every row but the first ends in padding."""
    used = torch.cat([torch.tensor([length]), torch.randint(1, length + 1, [batch - 1])])
    mask = (torch.arange(length) < used[:, None]).long()
    return {"input_ids": torch.randint(5, config.vocab_size, mask.shape), "attention_mask": mask}


def translation(config, batch: int, length: int) -> Feed:
    target = text(config, batch, length // 2 + 1)["input_ids"]
    return {**text(config, batch, length), "decoder_input_ids": target}


def speech(config, batch: int, length: int) -> Feed:
    sound = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    target = {f"decoder_{name}": x for name, x in text(config, batch, length).items()}
    return {"input_features": sound, **target}


def image(config, batch: int, length: int) -> Feed:
    side = getattr(config, "image_size", 224)
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def series(config, batch: int, length: int) -> Feed:
    return {"series": torch.randn(batch, length, config.width)}


SEQUENCES = {
    "input_ids": "length",
    "attention_mask": "length",
    "series": "length",
    "decoder_input_ids": "target_length",
    "decoder_attention_mask": "target_length",
}
"""The inputs whose second axis is symbolic, and its name."""


class UNet(nn.Module):
    def __init__(self, width: int = 32, depth: int = 3, image_size: int = 128) -> None:
        super().__init__()
        self.config = transformers.PretrainedConfig(image_size=image_size)
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(self._stage, [3, *widths], widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(self._stage(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
            *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
        )

    def forward(self, pixel_values: torch.Tensor) -> list[torch.Tensor]:
        x, skipped = self.down[0](pixel_values), []
        for stage in self.down[1:]:
            skipped.append(x)
            x = stage(nn.functional.max_pool2d(x, 2))
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([skipped.pop(), widen(x)], 1))
        return [self.head(x)]


class Lstm(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.config = transformers.PretrainedConfig(width=width)
        self.layers = nn.LSTM(width, 2 * width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4 * width, 10)

    def forward(self, series: torch.Tensor) -> list[torch.Tensor]:
        return [self.head(self.layers(series)[0])]


class FirstOutput(nn.Module):
    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


@dataclass(frozen=True)
class Animal:
    """A class of Transformers, by its name, or one of the above. With no origin it is untrained."""

    architecture: str | type[nn.Module]
    origin: str | None
    inputs: Inputs
    tiny: dict[str, object]
    """The options that make it small enough for a test."""
    options: dict[str, object] = field(default_factory=dict)

    def network(self, is_tiny: bool) -> FirstOutput:
        torch.manual_seed(0)
        options = self.options | (self.tiny if is_tiny else {})
        is_trained = self.origin and not is_tiny
        if not isinstance(self.architecture, str):
            network = self.architecture(**options)
        elif is_trained:
            kind = getattr(transformers, self.architecture)
            network = kind.from_pretrained(self.origin, dtype=torch.float32, **options)
        else:
            kind = getattr(transformers, self.architecture)
            network = kind(kind.config_class(**options))
        feed = self.inputs(network.config, 4, 8)
        # Untrained batch statistics let the signal die out, and a comparison would check nothing.
        if not is_trained:
            for module in network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.momentum = 1.0
            network.train()(**feed)
        return FirstOutput(network, list(feed)).eval()


_WORDS = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_ENCODER = _LAYERS | {"intermediate_size": 48}
_UNCACHED = {"use_cache": False}

ZOO = {
    "distilbert": Animal(
        "DistilBertModel",
        "distilbert/distilbert-base-uncased",
        text,
        _WORDS | _LAYERS | {"hidden_dim": 48},
    ),
    "bert": Animal("BertModel", "google-bert/bert-base-uncased", text, _WORDS | _ENCODER),
    "gpt2": Animal("GPT2LMHeadModel", "openai-community/gpt2", text, _WORDS | _LAYERS, _UNCACHED),
    "smollm2": Animal(
        "LlamaForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        text,
        _WORDS | _ENCODER | {"num_key_value_heads": 2, "tie_word_embeddings": True},
        _UNCACHED,
    ),
    "t5": Animal(
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        translation,
        _WORDS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
        _UNCACHED | {"attn_implementation": "eager"},
    ),
    "vit": Animal(
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        image,
        _ENCODER | {"image_size": 32, "patch_size": 8},
    ),
    "resnet50": Animal(
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        image,
        {"embedding_size": 8, "hidden_sizes": [32], "depths": [2], "image_size": 32},
    ),
    "whisper": Animal(
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        speech,
        _WORDS
        | {"d_model": 24, "num_mel_bins": 8, "max_source_positions": 10}
        | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
        _UNCACHED,
    ),
    "mobilenetv2": Animal(
        "MobileNetV2ForImageClassification",
        None,
        image,
        {"depth_multiplier": 0.05, "expand_ratio": 1, "image_size": 64, "output_stride": 8},
        {"num_labels": 1000},
    ),
    "unet": Animal(UNet, None, image, {"width": 4, "depth": 1, "image_size": 8}),
    "lstm": Animal(Lstm, None, series, {"width": 6}),
}


def _symbolic_axes(feed: Feed) -> dict[str, dict[int, str]]:
    return {
        name: {0: "batch"} | ({1: SEQUENCES[name]} if name in SEQUENCES else {}) for name in feed
    }


def by_export(network: FirstOutput, feed: Feed, folder: Path) -> torch.export.ExportedProgram:
    shapes = [
        dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in _symbolic_axes(feed).values()
    ]
    # Without this, PyTorch fixes the length of an LSTM's sequence.
    with register_lstm_while_loop_decomposition(), warnings.catch_warnings(action="ignore"):
        return torch.export.export(
            network, (*feed.values(),), dynamic_shapes={"inputs": (*shapes,)}
        )


def by_onnx(network: FirstOutput, feed: Feed, folder: Path) -> Path:
    path, axes = folder / "model.onnx", _symbolic_axes(feed)
    with warnings.catch_warnings(action="ignore"):  # the tracer warns of every test on a shape
        torch.onnx.export(
            network,
            (*feed.values(),),
            path,
            input_names=list(feed),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return path


ROUTES = {"export": by_export, "onnx": by_onnx}


@dataclass(frozen=True)
class Trial:
    """One model, compiled by one route."""

    animal: Animal
    network: FirstOutput
    model: treadle.Model
    seconds: float

    @classmethod
    def of(cls, animal: Animal, network: FirstOutput, route: str, target: str = "cpu") -> Trial:
        feed = animal.inputs(network.network.config, *TRACED_AT)
        with tempfile.TemporaryDirectory() as folder:
            source, start = ROUTES[route](network, feed, Path(folder)), time.process_time()
            model = treadle.compile(source, target=target, cache=False)
        return cls(animal, network, model, time.process_time() - start)

    def inputs(self, batch: int, length: int) -> list[torch.Tensor]:
        torch.manual_seed(length)
        return list(self.animal.inputs(self.network.network.config, batch, length).values())

    def errors(self) -> Iterator[float]:
        for inputs in (self.inputs(*shape) for shape in SHAPES):
            with torch.no_grad():
                yield difference(self.model(*inputs), self.network(*inputs).numpy())


def milliseconds(runners: dict[str, Callable[..., object]], inputs: list[torch.Tensor]) -> str:
    """Medians of turns, so that a busy machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(15):
        for name, run in runners.items():
            start = time.perf_counter()
            with torch.no_grad():
                run(*inputs)
            times[name].append(time.perf_counter() - start)
    return ", ".join(f"{name} {statistics.median(t) * 1e3:.0f} ms" for name, t in times.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(ZOO)}")
    parser.add_argument("--route", choices=ROUTES, help="only this one")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--tiny", action="store_true", help="small versions with random weights")
    parser.add_argument("--speed", action="store_true", help="time the last shape too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - ZOO.keys():
        parser.error(f"there is no model {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_right = True
    for name in arguments.names or ZOO:
        network, runners = ZOO[name].network(arguments.tiny), {}
        for route in [arguments.route] if arguments.route else ROUTES:
            trial = Trial.of(ZOO[name], network, route, arguments.target)
            error, runners[route] = max(trial.errors()), trial.model
            is_right &= error <= TOLERANCE
            verdict = "ok" if error <= TOLERANCE else "WRONG"
            print(f"{name:12} {route:7} {error:.1e} {verdict}, compiled in {trial.seconds:.0f} s")
        if arguments.speed:
            inputs = trial.inputs(*SHAPES[-1])
            print(f"{name:12}", milliseconds(runners | {"PyTorch": network}, inputs))
        sys.stdout.flush()
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
