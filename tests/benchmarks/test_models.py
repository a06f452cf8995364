"""Whole models against ONNX Runtime: tiny ones with random weights, and the pretrained ones."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from models import WORKLOADS, export

import treadle

TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = TRANSFORMER | {"intermediate_size": 48}
TINY = {
    "minilm": ("BertModel", BERT),
    "distilbert": ("DistilBertModel", TRANSFORMER | {"hidden_dim": 48}),
    "gpt2": ("GPT2Model", TRANSFORMER | {"use_cache": False}),
    "vit": ("ViTForImageClassification", BERT | {"patch_size": 32}),
    "resnet50": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [2, 1], "num_labels": 10},
    ),
    "mobilenetv2": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.1}),
}


def assert_matches(path, feeds):
    model = treadle.compile(path, cache=False)
    session = onnxruntime.InferenceSession(path)
    for feed in feeds:
        [actual], [expected] = model.run(feed).values(), session.run(None, feed)
        bound = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, strict=True)
    return model


def feeds(workload, shapes):
    if "input_ids" not in workload.inputs():
        return [workload.inputs()]
    return [workload.inputs(batch=batch, length=length) for batch, length in shapes]


@pytest.mark.filterwarnings("ignore")  # the exporter's
@pytest.mark.parametrize("name", TINY)
def test_tiny_architecture(name, tmp_path):
    architecture, options = TINY[name]
    workload = replace(WORKLOADS[name], origin=None, architecture=architecture, options=options)
    export(workload, tmp_path / "tiny.onnx")
    assert_matches(tmp_path / "tiny.onnx", feeds(workload, [(1, 1), (3, 37)]))


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_pretrained_model_matches_and_runs_when_saved(name, tmp_path):
    inputs = feeds(WORKLOADS[name], [(1, 1), (1, 16), (3, 37), (1, 512)])
    model = assert_matches(WORKLOADS[name].path(), inputs)
    model.save(tmp_path / "model.treadle")
    np.savez(tmp_path / "feed.npz", **inputs[-1])
    script = """
import numpy as np, treadle
[output] = treadle.load("model.treadle").run(dict(np.load("feed.npz"))).values()
np.save("output.npy", output)
"""
    environment = os.environ | {"PATH": ""}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    [expected] = model.run(inputs[-1]).values()
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), expected)


@pytest.mark.download
def test_minilm_refuses_what_its_tables_lack():
    minilm = WORKLOADS["minilm"]
    model = treadle.compile(minilm.path(), cache=False)
    feed = minilm.inputs(length=8)
    before = model(*feed.values())
    with pytest.raises(treadle.Error, match=r"(?s)513.*512|512.*513"):
        model.run(minilm.inputs(length=513))
    with pytest.raises(treadle.Error, match="30522"):
        model.run(feed | {"input_ids": np.full((1, 8), 30522)})
    np.testing.assert_array_equal(model(*feed.values()), before)
