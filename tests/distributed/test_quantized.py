"""A quantised MLP splits as a float one does, with its scales and zero points."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from treadle.driver.sharding import account_of
from treadle.driver.sources import import_source

RANDOM = np.random.default_rng(0)
LAYERS = {
    "qdq": """q# = QuantizeLinear(x#, step) d# = DequantizeLinear(q#, step)
        v# = DequantizeLinear(w#, s#) y# = MatMul(d#, v#)""",
    "dynamic": "y# = com.microsoft.DynamicQuantizeMatMul(x#, w#, s#)",
    "blocks": "y# = com.microsoft.MatMulNBits<K=32, N=32, block_size=16>(x#, w#, s#)",
}


def perceptron(form):
    first, second = (LAYERS[form].replace("#", n) for n in "01")
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 21, "com.microsoft": 1]>
        main (float[3, 32] x0) => (float[3, 32] y1) <float step = {{0.03125}}>
        {{ {first} x1 = Relu(y0) {second} }}""")
    shapes = [(32, 2, 8), (32, 2)] if form == "blocks" else [(32, 32), (32,)]
    for n in "01":
        steps = RANDOM.integers(-60, 60, shapes[0]).astype("uint8" if form == "blocks" else "int8")
        scales = np.exp2(-RANDOM.integers(6, 9, shapes[1])).astype("float32")
        weights = numpy_helper.from_array(steps, f"w{n}"), numpy_helper.from_array(scales, f"s{n}")
        model.graph.initializer.extend(weights)
    return model


@pytest.mark.parametrize(("form", "all_reduces"), [("qdq", 1), ("dynamic", 2), ("blocks", 1)])
def test_auto(on_threads, form, all_reduces):
    model, x = perceptron(form), RANDOM.standard_normal((3, 32), "float32")
    mod = import_source(model, {})
    report = account_of(mod, {}, "cpu", 2, "auto")
    assert [each["kind"] for each in report["collectives"]] == ["all-reduce"] * all_reduces
    assert {"w0", "w1"} <= {w["name"] for w in report["weights"] if "S" in w["placement"]}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for result in on_threads(mod, [x], 2, "auto"):
        np.testing.assert_allclose(result, session.run(None, {"x0": x})[0], atol=1e-5)
