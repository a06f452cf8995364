"""Session and run options, of both kinds, are obeyed or refused, if they change the answer."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import treadle

X = np.float32([[1, 2]])


@pytest.fixture
def model():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    main (float[batch, 2] x, bool go) => (float[batch, 2] y) {
        c = Constant<value = float[2] {100, 100}>()
        inner = If(go) <
            then_branch = a () => (float[2] t) <float[2] deep = {0, 1000}> { t = Neg(deep) },
            else_branch = b () => (float[2] e) { e = Neg(c) }
        >
        p = Mul(x, w)
        y = Sum(p, b, c, inner)
    }""")
    for name, values in {"w": [3, 4], "b": [10, 20]}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    return model


@pytest.fixture
def external(model, tmp_path):
    path, options = tmp_path / "model.onnx", {"location": "weights", "size_threshold": 0}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


@pytest.fixture(params=[ort, treadle])
def options(request):
    """With its optimisations on, ONNX Runtime may fold the weights that the options replace."""
    options = request.param.SessionOptions()
    options.graph_optimization_level = request.param.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def answer(source, options, kind=treadle.InferenceSession):
    return kind(source, options).run(None, {"x": X, "go": np.array(True)})[0].tolist()


def agreed(source, options):
    """The answer, which with ONNX Runtime's options must be its answer too."""
    ours = answer(source, options)
    if isinstance(options, ort.SessionOptions):
        assert ours == answer(source, options, ort.InferenceSession)
    return ours


def value(*numbers):
    return ort.OrtValue.ortvalue_from_numpy(np.float32(numbers))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("w", [[110, -878]]), ("c", [[13, -971]]), ("deep", [[113, 127]]), ("none", [[113, -872]])],
)
def test_an_initializer_is_replaced(model, options, name, wanted):
    options.add_initializer(name, kept := value(0, 1))
    before = model.SerializeToString()
    assert answer(before, None) == [[113, -872]]  # which leaves the plain model in the cache
    assert answer(model, options) == agreed(before, options) == wanted
    assert model.SerializeToString() == before


def test_external_data_is_replaced_or_supplied(external, options):
    assert answer(external, options) == [[113, -872]]
    options.add_external_initializers(["w"], [kept := value(0, 0)])
    assert answer(external, options) == [[110, -880]]
    options.add_initializer("b", also_kept := value(1, 1))
    assert agreed(external, options) == [[101, -899]]
    external.with_name("weights").unlink()
    assert answer(external, options) == answer(external.read_bytes(), options) == [[101, -899]]


def test_a_file_of_external_data_may_be_in_memory(external, options):
    content = np.float32([5, 6, 7, 8]).view("uint8")
    options.add_external_initializers_from_files_in_memory(["weights"], [content], [content.size])
    assert answer(external, options) == answer(external.read_bytes(), options) == [[112, -880]]


def test_external_data_may_be_in_another_folder(external, options, tmp_path):
    (folder := tmp_path / "other").mkdir()
    np.float32([5, 6, 7, 8]).tofile(folder / "weights")
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(folder))
    for source in external, external.read_bytes():
        assert agreed(source, options) == [[112, -880]]


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_a_size_is_overridden(model, options, by):
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "batch"
    options.graph_optimization_level = type(options)().graph_optimization_level
    getattr(options, f"add_free_dimension_override_by_{by}")("batch", 3)
    session = treadle.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == [3, 2]
    with pytest.raises(treadle.Error, match="must be 3, but is 1"):
        session.run(None, {"x": X, "go": np.array(True)})


def test_reading_the_options_changes_neither_them_nor_any_file(model, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling = "optimised.onnx", True
    assert answer(model, options) == [[113, -872]]
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimised.onnx", True)
    assert (list(tmp_path.iterdir()), capfd.readouterr().err) == ([], "")


def test_they_are_obeyed_where_a_program_has_rebound_the_class(model, options, monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", treadle.InferenceSession)
    options.add_initializer("w", kept := value(0, 1))
    assert answer(model, options) == [[110, -878]]


def test_options_that_cannot_be_obeyed_are_refused(model, options, tmp_path):
    options.add_external_initializers(["absent"], [kept := value(1)])
    with pytest.raises(treadle.Error, match="absent"):
        treadle.InferenceSession(model, options)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(treadle.Error, match="denormal"):
        treadle.InferenceSession(model, options)
    with pytest.raises(treadle.Error, match="SessionOptions or None, not dict"):
        treadle.InferenceSession(model, {"w": X})

    session, feed = treadle.InferenceSession(model), {"x": X, "go": np.array(True)}
    run = ort.RunOptions()
    assert session.run(None, feed, run)[0].tolist() == [[113, -872]]
    saved, adapter = ort.AdapterFormat(), ort.LoraAdapter()
    saved.set_parameters({"w": kept})
    saved.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    run.add_active_adapter(adapter)
    with pytest.raises(treadle.Error, match="merge an adapter into the weights"):
        session.run(None, feed, run)
    run.terminate = True
    with pytest.raises(treadle.Error, match="terminate"):
        session.run(None, feed, run)
