"""`treadle.InferenceSession` beside ONNX Runtime's, and `treadle.onnx_backend`."""

import numpy as np
import onnx
import onnxruntime
import pytest

import treadle
from treadle.runtime.device import Device

MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    main (float[batch, ?, 2] x) => (float[batch, ?, 2] y, int64[3] shape) {
        y = Relu(x)
        shape = Shape(x)
    }""")
X = np.float32([[[-1, 2]]])


@pytest.fixture(scope="module")
def session():
    return treadle.InferenceSession(MODEL.SerializeToString(), cache=False)


def test_a_session_answers_as_onnx_runtime_does(tmp_path):
    def answers(kind):
        session = kind(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
        values = [*session.get_inputs(), *session.get_outputs()]
        results = [session.run(names, {"x": X}) for names in (None, ["shape", "y"], ["y"])]
        return [(v.name, v.type, v.shape) for v in values], results

    onnx.save(MODEL, tmp_path / "model.onnx")
    np.testing.assert_equal(
        answers(treadle.InferenceSession), answers(onnxruntime.InferenceSession)
    )


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["z"], {"x": X}, "no output 'z'"),
        ("y", {"x": X}, "list of names"),
        (None, {}, "x"),
        (None, {"x": X.astype(np.float64)}, "float64"),
    ],
)
def test_a_bad_run_is_refused(session, names, feed, message):
    with pytest.raises(treadle.Error, match=message):
        session.run(names, feed)


def test_a_bad_session_is_refused():
    with pytest.raises(treadle.Error, match="CoreMLExecutionProvider"):
        treadle.InferenceSession(MODEL, providers=["CoreMLExecutionProvider"])
    with pytest.raises(treadle.Error, match="not an ONNX model"):
        treadle.InferenceSession(b"text")


def test_the_back_end():
    backend = treadle.onnx_backend
    assert issubclass(backend.Backend, onnx.backend.base.Backend)
    assert backend.is_compatible(MODEL)
    assert backend.supports_device("CUDA") == Device("cuda").exist
    prepared = backend.prepare(MODEL, cache=False)
    for inputs in X, [X], {"x": X}:
        outputs = prepared.run(inputs)
        assert (outputs[0].tolist(), outputs["shape"].tolist()) == ([[[0, 2]]], [1, 1, 2])


def test_the_output_after_a_sequence_keeps_its_name():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        main (float[1, 1, 2] x) => (seq(float[1, 1, 2]) pair, float[1, 1, 2] y) {
            pair = SequenceConstruct(x, x)
            y = Relu(x)
        }""")
    results = treadle.compile(model, cache=False).run({"x": X})
    assert list(results) == ["pair[0]", "pair[1]", "y"]
    assert results["y"].tolist() == [[[0, 2]]]
    with pytest.raises(treadle.Error, match="'pair' must be a tensor"):
        treadle.InferenceSession(model, cache=False)
