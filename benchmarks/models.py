"""The benchmark workloads: each one's ONNX file and its inputs.

Models that have no published ONNX file are exported with PyTorch, once, into the user's cache
directory. `python benchmarks/models.py [NAME ...]` prepares the files and prints their paths.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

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


def image() -> Feed:
    """One normalised image of 224×224."""
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


@dataclass(frozen=True)
class Workload:
    """A model, and what it is run on.

    `origin` is a Hugging Face repository. Either it holds the ONNX file `published`, or the model
    is exported from the Transformers class `architecture`; with no origin its weights are random.
    """

    name: str
    origin: str | None
    inputs: Callable[..., Feed]
    published: str | None = None
    architecture: str = "AutoModel"
    options: dict[str, object] = field(default_factory=dict)

    def path(self) -> Path:
        """The ONNX file, which is downloaded or exported on first use."""
        if self.origin and self.published:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.origin, self.published))
        path = platformdirs.user_cache_path("treadle-benchmarks") / f"{self.name}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".partial")
            export(self, unfinished)
            unfinished.replace(path)
        return path


def export(workload: Workload, path: Path) -> None:
    """Write the model's first output as an ONNX file. Text models keep their sizes symbolic."""
    import torch
    import transformers

    feed = {name: torch.from_numpy(array) for name, array in workload.inputs().items()}
    architecture = getattr(transformers, workload.architecture)
    if workload.origin:
        network = architecture.from_pretrained(workload.origin, **workload.options)
    else:
        torch.manual_seed(0)
        network = architecture(architecture.config_class(**workload.options))
        # Untrained batch statistics let the signal die out, and a comparison would check nothing.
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

    torch.onnx.export(
        FirstOutput().eval(),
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

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload(
            "minilm",
            "Xenova/all-MiniLM-L6-v2",
            partial(_MASKED, "token_type_ids"),
            published="onnx/model.onnx",
        ),
        Workload("resnet50", "microsoft/resnet-50", image, architecture=_CLASSIFIER),
        Workload("distilbert", "distilbert/distilbert-base-uncased", _MASKED),
        Workload("gpt2", "openai-community/gpt2", _MASKED, options={"use_cache": False}),
        Workload("vit", "google/vit-base-patch16-224", image, architecture=_CLASSIFIER),
        Workload(
            "mobilenetv2",
            None,
            image,
            architecture="MobileNetV2ForImageClassification",
            options={"num_labels": 1000, "tf_padding": False},
        ),
    ]
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        print(name, WORKLOADS[name].path(), flush=True)
