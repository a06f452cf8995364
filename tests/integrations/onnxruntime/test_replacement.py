"""`treadle.replace_onnxruntime`."""

import pickle

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile

import treadle

X, Y = np.float32([[[-1, 2]]]), [[[0, 2]]]
STRINGS = "main (string[1] x) => (string[1] y) { y = Identity(x) }"


class Doubling(InferenceSession):
    """As libraries write them."""

    def __init__(self, path, **keywords):
        super().__init__(path, **keywords)
        self.path = path

    def run(self, names, feed):
        return [2 * y for y in InferenceSession.run(self, names, feed)]

    def __getstate__(self):
        return self.path

    def __setstate__(self, path):
        self.__init__(path)


@pytest.fixture
def replaced():
    with treadle.replace_onnxruntime():
        yield


def test_a_class_that_was_imported_before_is_replaced_until_it_is_undone(relu):
    before = InferenceSession(relu)
    with treadle.replace_onnxruntime() as outer:
        inner = treadle.replace_onnxruntime()
        outer.undo()
        during, exempt = InferenceSession(relu), InferenceSession(relu, treadle=False)
        inner.undo()
    sessions = before, during, exempt, InferenceSession(relu)
    assert [session.treadle is not None for session in sessions] == [False, True, False, False]
    assert [session.run(["y"], {"x": X})[0].tolist() for session in sessions] == [Y] * 4
    assert isinstance(during.treadle, treadle.InferenceSession)


def test_a_subclass_runs_on_treadle(replaced, relu):
    session = pickle.loads(pickle.dumps(Doubling(relu, unheard_of=1)))
    assert type(session) is Doubling
    assert session.run(["y"], {"x": X})[0].tolist() == [[[0, 4]]]
    assert "native" not in vars(session.treadle)
    assert session.get_tuning_results() == []  # which only ONNX Runtime has


def test_a_refused_model_stays_and_the_log_says_why(replaced, parse, caplog):
    session = InferenceSession(parse(STRINGS))
    assert session.treadle is None
    assert session.run(None, {"x": ["text"]})[0].tolist() == ["text"]
    [message] = caplog.messages
    assert "stays with ONNX Runtime" in message
    assert "STRING" in message
    with treadle.replace_onnxruntime(strict=True), pytest.raises(treadle.Error, match="STRING"):
        InferenceSession(parse(STRINGS))


def test_what_only_onnx_runtime_can_do_stays_with_it(replaced, relu, tmp_path, monkeypatch, caplog):
    (options := onnxruntime.SessionOptions()).optimized_model_filepath = str(tmp_path / "new.onnx")
    options.log_severity_level = 3
    assert InferenceSession(relu, options).treadle is None
    assert (tmp_path / "new.onnx").exists()

    session = InferenceSession(relu, providers=onnxruntime.get_available_providers())
    assert session.treadle is not None
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["DmlExecutionProvider"])
    with pytest.warns(UserWarning, match="Dml"):
        session.set_providers(["DmlExecutionProvider"])
    assert session.treadle is None
    assert session.run(["y"], {"x": X})[0].tolist() == Y
    assert caplog.messages[-1].endswith("Treadle has no DmlExecutionProvider")


def test_a_refused_run_goes_to_onnx_runtime(replaced, parse, caplog):
    model = parse("main (float[3] x) => (int64[] y) { places = NonZero(x) y = Squeeze(places) }")
    session = InferenceSession(model)
    assert session.run(None, {"x": [1, 0, 1]})[0].tolist() == [0, 2]
    assert not caplog.messages
    assert [session.run(None, {"x": [0, 0, 1]})[0].tolist() for _ in range(2)] == [2, 2]
    [message] = caplog.messages
    assert "on some inputs" in message


def test_a_run_does_not_go_to_onnx_runtime_with_other_weights(replaced, parse):
    model = parse("main (float[1] x) => (float[1] y) <float[1] w = {1}> { y = Add(x, w) }")
    session = InferenceSession(model, options := onnxruntime.SessionOptions())
    options.add_initializer("w", kept := onnxruntime.OrtValue.ortvalue_from_numpy(X[0, 0, :1]))
    assert session.run(None, {"x": [1]})[0].tolist() == [2]
    with pytest.raises(treadle.Error, match="other weights"):
        session.run(None, {"x": [1, 2]})


def test_errors_are_onnx_runtimes_own(replaced, relu, caplog):
    with pytest.raises(NoSuchFile):
        InferenceSession(relu.with_name("absent.onnx"))
    with pytest.raises(InvalidArgument, match="double"):
        InferenceSession(relu).run(None, {"x": X.astype(np.float64)})
    assert not caplog.messages


def test_onnx_runtime_need_not_be_installed(python, relu):
    script = """
import sys, treadle
sys.modules["onnxruntime"] = None  # as if it were not installed
with treadle.replace_onnxruntime():
    import onnxruntime as ort
    session = ort.InferenceSession(sys.argv[1], ort.SessionOptions())
    print(type(session) is treadle.InferenceSession, session.run(["y"], {"x": [[[-1, 2]]]})[0])
print("onnxruntime" in sys.modules)
"""
    assert python(script, relu) == "True [[[0. 2.]]]\nFalse"
