"""An ONNX model on a GPU, through the command and through a session."""

import json
from importlib.util import find_spec

import numpy as np
import onnx.parser
import pytest

import treadle
import tvm
from treadle.cli import main

MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    main (float[rows, 3] x) => (float[rows, 3] y) { y = Softmax(x) }""")
X = np.log(np.float32([[1, 1, 2]]))


def test_the_command_compiles_runs_checks_and_times(gpu, tmp_path, monkeypatch, capsys):
    def report(line):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*line.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", X)
    report(f"compile model.onnx --target {gpu.type} -o model.treadle")
    assert tvm.runtime.load_module("model.treadle").imports[0].kind == gpu.type
    report("run model.treadle --input x=x.npy -o y.npz")
    np.testing.assert_allclose(np.load("y.npz")["y"], [[0.25, 0.25, 0.5]], 1e-6)
    assert report(f"bench model.onnx --target {gpu.type} --seconds 0.01")["latency"]["runs"]
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["profile", "model.onnx", "--target", gpu.type])
    assert "on the CPU only" in capsys.readouterr().err
    if find_spec("onnxruntime"):  # which a machine for `make cuda` need not have
        assert report(f"run model.onnx --target {gpu.type} --check")["check"]["passed"]


@pytest.mark.cuda
def test_a_session_takes_the_first_provider_that_is_there():
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    for index in 0, 1, 99:
        session = treadle.InferenceSession(MODEL, None, providers, [{"device_id": index}])
        assert session.get_providers() == providers[not tvm.cuda(index).exist :]
        [y] = session.run(None, {"x": X})
        np.testing.assert_allclose(y, [[0.25, 0.25, 0.5]], 1e-6)
    with pytest.warns(UserWarning, match="the CPU is used"):
        treadle.InferenceSession(MODEL, providers=[(providers[0], {"device_id": 99})])


@pytest.mark.cuda
def test_a_session_binds_the_gpus_memory():
    if not tvm.cuda().exist:
        pytest.skip("there is no GPU")
    assert treadle.get_available_providers()[0] == "CUDAExecutionProvider"
    session = treadle.InferenceSession(MODEL, providers=treadle.get_available_providers())
    x = treadle.OrtValue.ortvalue_from_numpy(X, "cuda")
    y = treadle.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cuda")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    binding.bind_output("y", "cpu")
    session.run_with_iobinding(binding)
    values = [y, *binding.get_outputs(), *session.run_with_ort_values(None, {"x": x})]
    assert [value.device_name() for value in values] == ["cuda", "cpu", "cuda"]
    for result in [*(value.numpy() for value in values), *session.run(None, {"x": x})]:
        np.testing.assert_allclose(result, [[0.25, 0.25, 0.5]], 1e-6)
