import numpy as np
import onnx.parser
import onnxruntime
import pytest

import treadle


def _parse(graph, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> main {graph}')


def _assert_matches(model, *feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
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
def assert_matches():
    """Compile a model once, and compare it with ONNX Runtime on each feed."""
    return _assert_matches
