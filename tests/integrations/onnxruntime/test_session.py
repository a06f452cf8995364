"""What `treadle.InferenceSession` does in its own way, and `treadle.onnx_backend`."""

import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import treadle
from treadle.runtime import registry
from treadle.runtime.builtins import RANDOM_KEY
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


def test_a_session_from_the_cache_imports_no_compiler(python, relu):
    treadle.InferenceSession(relu)
    script = """
import sys, treadle as ort
def report(options):
    [y] = ort.InferenceSession(sys.argv[1], options).run(["y"], {"x": [[[-1, 2]]]})
    print(y, sorted({"onnx", "onnxruntime", "google.protobuf", "treadle.ir"} & set(sys.modules)))
report(None)
report(ort.SessionOptions())
import onnxruntime
(options := onnxruntime.SessionOptions()).intra_op_num_threads = 2
report(options)
"""
    assert python(script, relu).splitlines() == [
        *["[[[0. 2.]]] []"] * 2,
        "[[[0. 2.]]] ['onnxruntime']",
    ]


@pytest.mark.parametrize("ort", [treadle, onnxruntime])
def test_each_session_has_its_own_number_of_threads(ort, relu):
    options, sessions = ort.SessionOptions(), []
    for options.intra_op_num_threads in 3, 0, 1:
        sessions.append(treadle.InferenceSession(relu, options))
    assert [each._variants._usual._model._executable.threads for each in sessions] == [3, None, 1]


def test_a_session_can_be_pickled(session):
    assert pickle.loads(pickle.dumps(session)).run(["y"], {"x": X})[0].tolist() == [[[0, 2]]]


def test_a_variant_is_not_compiled_from_another_file(parse, relu, tmp_path):
    (path := tmp_path / "any.onnx").write_bytes(
        parse("g (float[] x) => (float[] y) { y = Neg(x) }")
    )
    session = treadle.InferenceSession(path)
    shutil.copy(relu, path)
    with pytest.raises(treadle.Error, match="files have changed"):
        session.run(None, {"x": X})


def test_a_pinned_size_stays_pinned_in_a_variant(parse):
    model = parse("g (float[n, m] x) => (float[] y) { y = Squeeze(x) }")
    session = treadle.InferenceSession(model, dims={"m": 2})
    assert session.get_inputs()[0].shape == ["n", 2]
    assert session.run(None, {"x": [[1, 2]]})[0].tolist() == [1, 2]
    with pytest.raises(treadle.Error, match="must be 2, but is 3"):
        session.run(None, {"x": [[1, 2, 3]]})


def test_a_seed_repeats_the_random_numbers(parse, monkeypatch):
    monkeypatch.setitem(registry._FUNCTIONS, RANDOM_KEY, registry.get_global_func(RANDOM_KEY))
    session = treadle.InferenceSession(
        parse("g () => (float[4] y) { y = RandomUniform<shape=[4]>() }")
    )

    def draws(seed):
        treadle.set_seed(seed)
        return [session.run(None, {})[0].tolist() for _ in range(2)]

    first, second = draws(1)
    assert draws(1) == [first, second] != draws(2)
    assert first != second


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["z"], {"x": X}, "no output 'z'"),
        ("y", {"x": X}, "list of names"),
        (None, {}, "'x' is missing"),
        (None, {"x": X, "z": X}, "no input 'z'"),
        (None, [X], "dict of inputs"),
        (None, {"x": [[1], [2, 3]]}, r"'x' is not a tensor\(float\)"),
        (None, {"x": "text"}, "expected an array"),
        (None, {"x": X.astype(np.float64)}, "float64"),
    ],
)
def test_a_bad_run_is_refused(session, names, feed, message):
    with pytest.raises(treadle.Error, match=message):
        session.run(names, feed)


def test_a_bad_session_is_refused():
    with pytest.raises(treadle.Error, match="`providers` is a list"):
        treadle.InferenceSession(MODEL, providers="CPUExecutionProvider")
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
