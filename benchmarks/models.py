"""The benchmark workloads: each one's ONNX file and its inputs.

Models that have no published ONNX file are exported with PyTorch, once, into the user's cache
directory. `python benchmarks/models.py [NAME ...]` prepares the files and prints their paths.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]

_TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}


def tokens(*names: str, batch: int = 1, length: int = 128) -> Feed:
    """Token ids and masks for a text model. Every row but the first ends in padding."""
    random = np.random.default_rng(0)
    used = np.r_[length, random.integers(1, length + 1, batch - 1)]
    mask = (np.arange(length) < used[:, None]).astype(np.int64)
    feed = {
        "input_ids": random.integers(1000, 30000, (batch, length)) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    return {name: feed[name] for name in names}


def token_sizes(feed: Feed) -> dict[str, int]:
    """The symbolic sizes of a model, as these inputs have them."""
    ids = feed.get("input_ids")
    return {} if ids is None else {name: ids.shape[axis] for axis, name in _TOKEN_AXES.items()}


def image() -> Feed:
    """One normalised image of 224×224."""
    return {"pixel_values": _normal(1, 3, 224, 224)}


@dataclass(frozen=True)
class Workload:
    """A model, and what it is run on.

    The Transformers class `architecture` loads it from `origin`, a Hugging Face repository; with no
    origin its weights are random. It is exported to ONNX unless a file is `published`, as the pair
    of a repository and a path. A text model is measured at each of its `shapes`.
    """

    name: str
    origin: str | None
    inputs: Callable[..., Feed]
    published: tuple[str, str] | None = None
    architecture: str = "AutoModel"
    options: dict[str, object] = field(default_factory=dict)
    shapes: tuple[str, ...] = ("1x128",)

    def feeds(self, shapes: Sequence[str] = ()) -> dict[str, Feed]:
        """The inputs to measure, each by a title. A shape is written BATCHxLENGTH."""
        if "input_ids" not in self.inputs():
            return {self.name: self.inputs()}
        sizes = (map(int, shape.split("x")) for shape in shapes or self.shapes)
        return {f"{self.name} {n}×{t}": self.inputs(batch=n, length=t) for n, t in sizes}

    def path(self) -> Path:
        """The ONNX file, which is downloaded or exported on first use."""
        if self.published:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(*self.published))
        return _made_once(self.name, partial(export, self))

    def network(self) -> Any:
        """A PyTorch module, from the inputs in their order to the model's first output."""
        import torch
        import transformers

        feed = {name: torch.from_numpy(array) for name, array in self.inputs().items()}
        architecture = getattr(transformers, self.architecture)
        if self.origin:
            network = architecture.from_pretrained(self.origin, **self.options)
        else:
            torch.manual_seed(0)
            network = architecture(architecture.config_class(**self.options))
            # With untrained batch statistics the signal dies out, and a comparison checks nothing.
            for module in network.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1.0
            network.train()(**feed)

        class FirstOutput(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.network = network

            def forward(self, *arrays: torch.Tensor) -> torch.Tensor:
                return self.network(**dict(zip(feed, arrays, strict=True)))[0]

        return FirstOutput().eval()

    def operations(self, feed: Feed) -> int:
        """Twice the multiplications in the model's products and convolutions, done plainly."""
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        network = self.network().requires_grad_(False)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            network(*map(torch.tensor, feed.values()))
        return counter.get_total_flops()


@dataclass(frozen=True)
class Shipped:
    """An ONNX file as its makers ship it, with its sizes symbolic, and what it is run on.

    It is the `file` of an installed wheel, or of a Hugging Face repository if `origin` has a slash.
    """

    name: str
    origin: str
    file: str
    inputs: Callable[[], Feed]

    def feeds(self, shapes: Sequence[str] = ()) -> dict[str, Feed]:
        return {self.name: self.inputs()}

    def path(self) -> Path:
        if "/" in self.origin:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.origin, self.file))
        return Path(distribution(self.origin).locate_file(self.file))


@dataclass(frozen=True)
class Quantized:
    """A workload's model as ONNX Runtime's quantiser leaves it.

    It is the `published` file of the original's repository, or else is made here by `quantize`.
    """

    original: Workload
    quantize: Callable[[Workload, Path], None] | None = None
    published: str = ""
    shapes: tuple[str, ...] = ("1x128",)

    @property
    def name(self) -> str:
        return f"{self.original.name}-int8"

    def feeds(self, shapes: Sequence[str] = ()) -> dict[str, Feed]:
        return replace(self.original, name=self.name).feeds(shapes or self.shapes)

    def path(self) -> Path:
        if self.quantize:
            return _made_once(self.name, partial(self.quantize, self.original))
        return replace(self.original, published=(self.original.published[0], self.published)).path()


def _dynamically(workload: Workload, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(workload.path(), path)


def _statically(workload: Workload, path: Path) -> None:
    """In the QDQ form, calibrated on the input that is measured."""
    from onnxruntime.quantization import quantize_static

    reader = SimpleNamespace(get_next=partial(next, iter([workload.inputs()]), None))
    quantize_static(workload.path(), path, reader, per_channel=True, reduce_range=True)


def _made_once(name: str, write: Callable[[Path], None]) -> Path:
    from platformdirs import user_cache_path  # which `make cuda` does without

    path = user_cache_path("treadle-benchmarks") / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(unfinished := path.with_suffix(".partial"))
        unfinished.replace(path)
    return path


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _chunk_of_speech() -> Feed:
    state = np.zeros((2, 1, 128), np.float32)
    return {"input": _normal(1, 576) / 10, "state": state, "sr": np.array(16000, np.int64)}


def _bytes_of_a_file() -> Feed:
    return {"bytes": np.random.default_rng(0).integers(0, 256, (1, 2048), np.int32)}


def _phonemes(count: int = 80) -> Feed:
    """The scales turn the noise off, so that engines can agree."""
    return {
        "input": np.random.default_rng(0).integers(1, 100, (1, count)),
        "input_lengths": np.array([count]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def export(workload: Workload, path: Path) -> None:
    """Write the model as an ONNX file. Text models keep their sizes symbolic."""
    import torch

    feed = {name: torch.from_numpy(array) for name, array in workload.inputs().items()}
    torch.onnx.export(
        workload.network(),
        tuple(feed.values()),
        path,
        input_names=list(feed),
        output_names=["output"],
        dynamic_axes=dict.fromkeys(feed, _TOKEN_AXES) if "input_ids" in feed else None,
        opset_version=17,
        dynamo=False,
    )


_MASKED = partial(tokens, "input_ids", "attention_mask")
_CLASSIFIER = "AutoModelForImageClassification"

WORKLOADS: dict[str, Workload | Shipped | Quantized] = {
    workload.name: workload
    for workload in [
        Workload(
            "minilm",
            "sentence-transformers/all-MiniLM-L6-v2",
            partial(_MASKED, "token_type_ids"),
            published=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            shapes=("1x16", "1x128", "8x64", "1x512"),
        ),
        Workload("distilbert", "distilbert/distilbert-base-uncased", _MASKED),
        Workload("gpt2", "openai-community/gpt2", _MASKED, options={"use_cache": False}),
        Workload("vit", "google/vit-base-patch16-224", image, architecture=_CLASSIFIER),
        Workload("resnet50", "microsoft/resnet-50", image, architecture=_CLASSIFIER),
        Workload(
            "mobilenetv2",
            None,
            image,
            architecture="MobileNetV2ForImageClassification",
            options={"num_labels": 1000, "tf_padding": False},
        ),
        Shipped("silero", "silero-vad", "silero_vad/data/silero_vad.onnx", _chunk_of_speech),
        Shipped("magika", "magika", "magika/models/standard_v3_3/model.onnx", _bytes_of_a_file),
        Shipped(
            "rapidocr",
            "rapidocr",
            "rapidocr/models/PP-OCRv6_rec_small.onnx",
            lambda: {"x": _normal(2, 3, 48, 320)},
        ),
        Shipped(
            "piper",
            "rhasspy/piper-voices",
            "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
            _phonemes,
        ),
    ]
}
WORKLOADS |= {
    workload.name: workload
    for workload in [
        Quantized(WORKLOADS["minilm"], None, "onnx/model_quantized.onnx", ("1x16", "1x128")),
        Quantized(WORKLOADS["distilbert"], _dynamically),
        Quantized(WORKLOADS["resnet50"], _statically),
    ]
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        print(name, WORKLOADS[name].path(), flush=True)
