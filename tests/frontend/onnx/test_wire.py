"""Parsing a model apart from its weights agrees with protobuf, on whole files and damaged ones."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import numpy_helper

import treadle
from treadle.frontend.onnx.wire import parse_apart


@pytest.fixture
def content(parse):
    model = parse("(float[40] x) => (float[] y) <float b = {2}> { p = Mul(x, w)  y = Add(p, b) }")
    arrays = {"w": np.arange(40, dtype=np.float32), "empty": np.float32([])}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    return model.SerializeToString()


def joined(content):
    model, raw_data = parse_apart(memoryview(content))
    for position, data in raw_data.items():
        model.graph.initializer[position].raw_data = bytes(data)
    return model


def outcome(parse, content):
    try:
        return parse(content)
    except DecodeError:
        return None


def test_the_weights_are_left_out(content):
    model, raw_data = parse_apart(memoryview(content))
    assert {position: len(data) for position, data in raw_data.items()} == {1: 160, 2: 0}
    assert not any(tensor.HasField("raw_data") for tensor in model.graph.initializer)


def test_it_agrees_with_protobuf(content):
    cut = [content[:end] for end in range(len(content))]
    changed = [
        content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :]
        for at in range(len(content))
        for bits in (1, 4, 128)
    ]
    for variant in content, content * 2, *cut, *changed:
        assert outcome(joined, variant) == outcome(onnx.ModelProto.FromString, variant)


def test_a_model_outlives_its_file(content, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    model = treadle.compile(path, cache=False)
    path.write_bytes(b"")
    assert model(np.ones(40, np.float32)).tolist() == list(range(2, 42))
