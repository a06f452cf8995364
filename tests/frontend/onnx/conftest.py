import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import treadle
from treadle.frontend.onnx.registry import MICROSOFT


def _parse(graph, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> main {graph}')


def _single_node(op_type, inputs, mode="fed", /, opset=18, outputs=1, **attributes):
    """An input that is not an array is always a constant, and None is omitted."""
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"this onnx package has no opset {opset}")
    arrays = {f"x{i}": _array(x) for i, x in enumerate(inputs) if x is not None}
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(inputs)]
    fed = [n for n, x in zip(names, inputs, strict=True) if isinstance(x, np.ndarray)]
    feed = {} if mode == "constant" else {name: arrays[name] for name in fed}
    shapes = {name: array.shape for name, array in feed.items()}
    if mode == "symbolic" and fed:
        shapes[fed[0]] = [1 if n == 1 else f"n{i}" for i, n in enumerate(shapes[fed[0]])]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        "case",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), shapes[n])
            for n, a in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(a, n) for n, a in arrays.items() if n not in feed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets), feed


def _array(value):
    return np.asarray(value, np.float32 if isinstance(value, float | tuple) else None)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _assert_matches(model, *feeds):
    session = _session(model)
    compiled = treadle.compile(model, cache=False)
    for feed in feeds:
        results = compiled.run(feed).values()
        for actual, expected in zip(results, session.run(None, feed), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def parse():
    """A model, from its graph in ONNX's text syntax."""
    return _parse


@pytest.fixture
def single_node():
    """A model of one node, and its feed. Arrays are "fed", "constant" or of "symbolic" sizes."""
    return _single_node


@pytest.fixture
def session():
    """ONNX Runtime, on a model as it is written."""
    return _session


@pytest.fixture
def assert_matches():
    """Compile a model once, and compare it with ONNX Runtime on each feed."""
    return _assert_matches
