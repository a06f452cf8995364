"""Cases that importers tend to get wrong, each with the value that the specification gives."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import treadle

NAN, f32 = np.nan, np.float32
TWELVE = np.arange(12, dtype=f32).reshape(3, 4)
NORMAL = f32([-1.3416, -0.4472, 0.4472, 1.3416])
POOL = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}

# The operator, its opset, its inputs, its attributes and its outputs.
CASES = {
    "opset-softmax": (
        "Softmax",
        11,
        [np.zeros((2, 3, 4), f32)],
        {"axis": 1},
        [np.full((2, 3, 4), 1 / 12, f32)],
    ),
    "opset-clip": ("Clip", 12, [f32([-2, 0, 2]), f32(-1), f32(1)], {}, [f32([-1, 0, 1])]),
    "attribute-reduction": (
        "ScatterElements",
        18,
        [f32([1, 2]), [1, 1], f32([10, 20])],
        {"reduction": "add"},
        [f32([1, 32])],
    ),
    "dtype-topk": ("TopK", 18, [f32([1, 3, 2]), [2]], {}, [f32([3, 2]), np.int64([1, 2])]),
    "negative-index": (
        "GatherElements",
        18,
        [TWELVE, np.full((3, 4), -1)],
        {"axis": 1},
        [np.repeat(f32([[3], [7], [11]]), 4, 1)],
    ),
    "empty-product": (
        "MatMul",
        18,
        [np.ones((2, 0), f32), np.ones((0, 3), f32)],
        {},
        [np.zeros((2, 3), f32)],
    ),
    "empty-maximum": ("ReduceMax", 18, [np.ones((0, 1), f32), [0]], {}, [f32([[-np.inf]])]),
    "edge-window": (
        "AveragePool",
        19,
        [np.ones((1, 1, 17, 17), f32)],
        POOL,
        [np.ones((1, 1, 9, 9), f32)],
    ),
    "overhang-is-no-padding": (
        "AveragePool",
        19,
        [f32([[[1, 3, 5]]])],
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1},
        [f32([[[2, 5]]])],
    ),
    "mod": ("Mod", 18, [[-5, 5], [3, -3]], {}, [[1, -1]]),
    "fmod": ("Mod", 18, [f32(-5.5), f32(3)], {"fmod": 1}, [f32(-2.5)]),
    "integer-fmod": ("Mod", 18, [[-5, 5], [3, -3]], {"fmod": 1}, [[-2, 2]]),
    "integer-division": ("Div", 18, [[-7, 7], [2, -2]], {}, [[-3, -3]]),
    "integer-overflow": ("Mul", 18, [np.int32([2**30]), np.int32([6])], {}, [np.int32([-(2**31)])]),
    "integer-sign": ("Sign", 18, [[-4, 0, 9]], {}, [[-1, 0, 1]]),
    "nan-maximum": ("Max", 18, [f32([NAN, 1]), f32([1, NAN])], {}, [f32([NAN, NAN])]),
    "nan-to-bool": ("Cast", 18, [f32([NAN, 0])], {"to": 9}, [[True, False]]),
    "stable-layer-norm": (
        "LayerNormalization",
        18,
        [np.arange(80000, 80004, dtype=f32), np.ones(4, f32)],
        {},
        [NORMAL],
    ),
    "stable-sinh": ("Sinh", 18, [f32(89)], {}, [f32(2.2448e38)]),
    "stable-softplus": ("Softplus", 18, [f32([100, -30])], {}, [f32([100, 9.3576e-14])]),
    "stable-log-sum-exp": ("ReduceLogSumExp", 18, [f32([1000, 1000])], {}, [f32([1000.6931])]),
    "shape-as-value": ("Reshape", 18, [TWELVE[:, :2], [3, 2]], {}, [TWELVE[:, :2]]),
}


@pytest.mark.parametrize("is_fed", [True, False], ids=["fed", "constant"])
@pytest.mark.parametrize("name", CASES)
def test_the_specified_value(name, is_fed):
    op_type, opset, inputs, attributes, expected = CASES[name]
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    outputs = [f"y{i}" for i in range(len(expected))]
    node = helper.make_node(op_type, list(arrays), outputs, **attributes)
    if is_fed:
        results = treadle.onnx_backend.run_node(node, arrays, opset_version=opset, cache=False)
    else:
        declared = list(map(helper.make_empty_tensor_value_info, outputs))
        weights = [numpy_helper.from_array(x, name) for name, x in arrays.items()]
        graph = helper.make_graph([node], "case", [], declared, weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        results = treadle.onnx_backend.run_model(model, [], cache=False)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, np.asarray(wanted), rtol=1e-4, strict=True)


def test_a_view_outlives_its_source(parse):
    model = parse("""(float[3, 4] x) => (float[] view, float[] other) <int64[1] flat = {-1}> {
        a = Neg(x)
        view = Reshape(a, flat)
        b = Softmax(a)
        c = Softmax(b)
        other = Softmax(c)
    }""")
    compiled = treadle.compile(model, cache=False)
    view, _ = compiled(TWELVE)
    compiled(TWELVE + 1)
    np.testing.assert_array_equal(view, -TWELVE.ravel())


def test_convolutions_of_one_shape_keep_their_weights(parse):
    model = parse("""(float[1, 1, 1, 2] x) => (float[] a, float[] b)
        <float[1, 1, 1, 1] two = {2}, float[1, 1, 1, 1] three = {3}> {
        a = Conv(x, two)
        b = Conv(x, three)
    }""")
    results = treadle.compile(model, cache=False)(f32([[[[1, 2]]]]))
    assert np.ravel(results).tolist() == [2, 4, 3, 6]


@pytest.mark.parametrize(
    "call", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)"]
)
def test_an_index_from_data_is_checked(parse, call):
    model = parse(f"(float[4] x, int64[1] i, float[1] u) => (float[] y) {{ [pick] y = {call} }}")
    compiled = treadle.compile(model, cache=False)
    for index in (4, -5, 2**40):
        with pytest.raises(treadle.Error, match=f"(?s)pick.*{index}|{index}.*pick"):
            compiled(TWELVE[0], np.array([index]), f32([0]))
