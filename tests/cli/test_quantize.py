"""`--quantize`, on each command."""

import json

import numpy as np
import onnx.parser
import pytest

from treadle.inspection.quantization import relative_error


def saved(path, nodes, outputs="float[n, 64] y"):
    header = f'<ir_version: 9, opset_import: ["": 18]> m (float[n, 64] x) => ({outputs})'
    model, random = onnx.parser.parse_model(f"{header} {{ {nodes} }}"), np.random.default_rng(0)
    for name in "uw":
        weight = random.standard_normal((64, 64), "float32") / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dense") / "dense.onnx", "[dense] y = MatMul(x, w)")


def test_check_ranks_layers_by_their_effect_on_the_output(command, tmp_path):
    """Both round alike, but little of one's result is used. The other is in a loop."""
    nodes = """[faint] a = MatMul(x, u) tenth = Constant<value_float=0.1>() b = Mul(a, tenth)
        one = Constant<value_int=1>()
        c = Loop(one, , x) <body = step (int64 i, bool p, float[n, 64] d) => (bool q, float[n, 64] e) {
            q = Identity(p) [loud] e = MatMul(d, w) }>
        y = Add(b, c) same = Neg(x)"""  # noqa: E501
    model = saved(tmp_path / "two.onnx", nodes, "float[n, 64] same, float[n, 64] y")
    report = json.loads(command(f"check {model} --quantize int8 --size n=16 --json"))
    same, error = (output["difference"] for output in report["outputs"])
    assert same == 0 < error < 0.015
    assert report["attribution"] == {
        "output": "y",
        "quantized_layers": 2,
        "combined": pytest.approx(error, rel=0.05),
    }
    loud, faint = report["layers"]
    assert ("loud" in loud["name"], faint["name"]) == (True, "faint")
    assert faint["share"] == pytest.approx(0.01, rel=0.3)


def test_a_check_fails_past_its_tolerance(command, dense):
    options = f"{dense} --quantize int8 --tolerance 1e-3"
    assert "the layer that costs most is 'dense'" in command(f"check {options}", 1)
    assert "unquantised build gives other values for 'y'" in command(f"run {options} --check", 1)
    assert "passed=True" in command(f"run {dense} --quantize int8 --check")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 5.0, -np.inf], [3.0, 4.0, -np.inf], 0.2),
        ([np.nan], [1.0], np.inf),
        ([1.0], [0.0], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([], [], 0),
    ],
)
def test_the_measure_of_error(actual, expected, error):
    assert relative_error(actual, expected) == error


def test_a_saved_model_is_not_quantised_again(command, dense, tmp_path):
    command(f"compile {dense} --quantize int8 -o {tmp_path}/dense.treadle")
    for name in "run", "bench", "compile":
        assert "already compiled" in command(f"{name} {tmp_path}/dense.treadle --quantize int8", 1)


@pytest.mark.parametrize("name", ["run", "compile", "bench", "profile", "show", "check", "tune"])
def test_an_unknown_format_is_an_error(command, dense, name):
    assert "not 'int3'" in command(f"{name} {dense} --quantize int3", 1)


def test_show_and_profile_see_the_quantised_kernels(command, dense):
    assert "block_product" in command(f"show {dense} --quantize int8")
    assert "dequantize_blocks" in command(
        f"show {dense} --quantize int8 --target cuda --stage FuseOps"
    )
    line = f"profile {dense} --quantize int8 --size n=8 --seconds 0 --json"
    kernels = json.loads(command(line))["kernels"]
    assert not any(kernel["has_plain_loops"] for kernel in kernels)
    [product] = (kernel for kernel in kernels if "block_product" in kernel["name"])
    assert product["gflops"] * product["ms"] * 1e6 == pytest.approx(2 * 8 * 64 * 64, rel=0.01)
