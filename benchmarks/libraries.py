"""Run the real job of libraries that use ONNX Runtime, on it and on Treadle, and compare.

    python benchmarks/libraries.py [JOB ...]

docs/onnxruntime.md says how to install them. Each job builds its own sessions. The replacement is
strict, so whatever Treadle refuses fails the job. Text, labels and integers must be equal. Floats
may differ by `TOLERANCE` of their largest magnitude.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, snapshot_download

import treadle
from treadle.tuning.comparison import difference

TOLERANCE = 1e-3
SENTENCES = [
    "A treadle turns the wheel of a sewing machine.",
    "The quick brown fox jumps over the lazy dog, and then it sleeps until the evening.",
    "Hello.",
]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

JOBS: dict[str, Callable[[], list[Any]]] = {}


def job(function: Callable[[], list[Any]]) -> Callable[[], list[Any]]:
    JOBS[function.__name__.replace("_", "-")] = function
    return function


@cache
def minilm() -> str:
    return snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]
    )


@job
def magika() -> list[Any]:
    from magika import Magika

    contents = [Path(__file__).read_bytes(), json.dumps({"lines": SENTENCES * 9}).encode()]
    contents += [Path(__file__).parents[1].joinpath("README.md").read_bytes()]
    results = list(map(Magika().identify_bytes, contents))
    return [[str(each.output.label) for each in results], [each.score for each in results]]


@job
def fastembed() -> list[Any]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if all(known["model"] != name for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, specific_model_path=minilm(), threads=2)
    return [list(model.embed(SENTENCES, batch_size=2))]


@job
def optimum() -> list[Any]:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer, pipeline

    tokenizer = AutoTokenizer.from_pretrained(minilm())
    model = ORTModelForFeatureExtraction.from_pretrained(minilm(), subfolder="onnx")
    batch, results = tokenizer(SENTENCES, padding=True, return_tensors="pt"), []
    for model.use_io_binding in False, True:
        results.append(model(**batch).last_hidden_state.numpy())
    return [*results, pipeline("feature-extraction", model, tokenizer=tokenizer)(SENTENCES[0])]


@job
def sentence_transformers() -> list[Any]:
    from sentence_transformers import SentenceTransformer

    options = {"file_name": "onnx/model.onnx"}
    return [SentenceTransformer(minilm(), backend="onnx", model_kwargs=options).encode(SENTENCES)]


@job
def piper_tts() -> list[Any]:
    """With no noise, since each engine draws its own random numbers."""
    from piper import PiperVoice, SynthesisConfig

    files = (hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json"))
    config = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    chunks = PiperVoice.load(*files).synthesize(" ".join(SENTENCES), config)
    return [chunk.audio_float_array for chunk in chunks]


@job
def rapidocr() -> list[Any]:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (1100, 200), "white")
    ImageDraw.Draw(page).multiline_text(
        (20, 20), "\n".join(SENTENCES), "black", spacing=30, font_size=26
    )
    result = RapidOCR(params={"Global.log_level": "error"})(np.asarray(page))
    return [result.txts, result.scores, result.boxes]


@cache
def speech() -> np.ndarray:
    """Piper's sentences with a second between them, at 16 kHz and not at its 22.05."""
    sound = np.concatenate([part for each in piper_tts() for part in (each, np.zeros(22_050))])
    times = np.arange(0, len(sound), 22_050 / 16_000)
    return np.interp(times, np.arange(len(sound)), sound).astype(np.float32)


@job
def silero_vad() -> list[Any]:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(speech())
    spans = [(span["start"], span["end"]) for span in get_speech_timestamps(sound, model)]
    return [spans, model.audio_forward(sound, 16_000).numpy()]


def gap(ours: Any, theirs: Any) -> float:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if not theirs.size:
        return math.inf  # a job that finds nothing has shown nothing
    if theirs.dtype.kind == "U":
        return 0.0 if np.array_equal(ours, theirs) else math.inf
    return difference(ours, theirs)


def counted(kind: type, method: str) -> Any:
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def compare(name: str) -> bool:
    """Every way to run one of Treadle's sessions goes through `_evaluate`."""
    wanted = JOBS[name]()
    start = time.perf_counter()
    with (
        treadle.replace_onnxruntime(strict=True),
        counted(treadle.InferenceSession, "_evaluate") as runs,
    ):
        found = JOBS[name]()
    seconds = time.perf_counter() - start
    sessions = {id(call.args[0]) for call in runs.call_args_list}
    worst = max(map(gap, found, wanted)) if len(found) == len(wanted) else math.inf
    is_right = bool(sessions) and worst <= TOLERANCE
    print(
        f"| {name} | {len(sessions)} | {runs.call_count} | {worst:.1e} | {seconds:.1f} "
        f"| {'same' if is_right else 'DIFFERENT'} |",
        flush=True,
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="JOB", help=", ".join(JOBS))
    names = parser.parse_args().names or JOBS
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]}")
    print(f"Beside ONNX Runtime {onnxruntime.__version__}:\n")
    print("| library | Treadle's sessions | runs | difference | seconds, with compiling | result |")
    print("| --- | --- | --- | --- | --- | --- |")
    results = list(map(compare, names))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
