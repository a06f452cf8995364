import onnx
import onnxruntime
import pytest

import treadle

HEADER = '<ir_version: 9, opset_import: ["": 18]>'


@pytest.fixture(scope="session")
def parse():
    """From a graph's text to the bytes of its model."""
    return lambda graph: onnx.parser.parse_model(HEADER + graph).SerializeToString()


@pytest.fixture(scope="session")
def relu(tmp_path_factory):
    """A model's path."""
    model = onnx.parser.parse_model(
        HEADER
        + """main (float[batch, ?, 2] x) => (float[batch, ?, 2] y, int64[3] shape) {
            y = Relu(x)
            shape = Shape(x)
        }"""
    )
    model.producer_name, model.doc_string = "a test", "no negative numbers"
    model.metadata_props.add(key="character", value="a\nß")
    onnx.save(model, path := tmp_path_factory.mktemp("relu") / "model.onnx")
    return path


@pytest.fixture(params=["onnxruntime", "treadle", "replaced"])
def ort(request):
    """Each way to run a program of ONNX Runtime's. The first shows that the test is right."""
    if request.param == "replaced":
        with treadle.replace_onnxruntime(strict=True):
            yield onnxruntime
    else:
        yield {"onnxruntime": onnxruntime, "treadle": treadle}[request.param]
