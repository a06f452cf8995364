"""Quantised models, as ONNX Runtime's tools write them and as single nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

import treadle
from treadle import relax
from treadle.algorithms import ChannelsLast
from treadle.driver.pipeline import simplifying_passes
from treadle.errors import BadValueError
from treadle.frontend.onnx import from_onnx
from treadle.frontend.onnx.registry import MICROSOFT
from treadle.ir.transform import Sequential
from treadle.passes import FoldConstant

RANDOM = np.random.default_rng(0)
U8, S8 = QuantType.QUInt8, QuantType.QInt8
WIDENING = {"dequantize", "dequantize_blocks", "center"}


def floats(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def scales(*shape):
    return np.asarray(RANDOM.uniform(0.01, 0.05, shape), "float32")


def steps(*shape, dtype="uint8"):
    """Seven bits at most, on which no kernel of ONNX Runtime's saturates."""
    info = ml_dtypes.iinfo(dtype)
    return np.asarray(RANDOM.integers(max(info.min, -64), min(info.max, 63) + 1, shape)).astype(
        dtype
    )


def quantized(*shape, dtype="uint8"):
    return steps(*shape, dtype=dtype), scales(), steps(dtype=dtype)


def simplified(model):
    """The calls that an algorithm is chosen for."""
    passes = Sequential([*simplifying_passes(), ChannelsLast(), FoldConstant()])
    bindings = passes(from_onnx(model))["main"].body.bindings
    return {x.var: x.value for x in bindings if isinstance(x.value, relax.Call)}


def name_of(call):
    return call.op.name.rpartition(".")[2] if call else None


def operands_of_products(calls):
    def source(value):
        call = calls.get(value)
        return (
            source(call.args[0]) if name_of(call) in ("permute_dims", "reshape") else name_of(call)
        )

    return [[*map(source, x.args)] for x in calls.values() if name_of(x) in ("matmul", "conv2d")]


def with_weights(model, **shapes):
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(floats(*shape) / 4, name))
    return model


@pytest.fixture
def classifier(parse):
    text = """(float[3, 3, 8, 8] x) => (float[3, 5] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w0, b0)
        r = Relu(a)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        d = Conv<pads=[1, 1, 1, 1], group=8>(p, w1)
        s = Add(d, p)
        v = AveragePool<kernel_shape=[2, 2]>(s)
        c = Conv(v, w2)
        g = GlobalAveragePool(c)
        f = Flatten(g)
        l = Gemm<transB=1>(f, w3, b3)
        y = Softmax(l)
    }"""
    shapes = {"w0": (8, 3, 3, 3), "w1": (8, 1, 3, 3), "w2": (6, 8, 1, 1), "w3": (5, 6)}
    return with_weights(parse(text, 21), b0=[8], b3=[5], **shapes)


@pytest.fixture
def encoder(parse):
    text = """(int64[3] x) => (float[3, 24] y) {
        e = Gather(table, x)
        h = MatMul(e, w0)
        r = Relu(h)
        y = MatMul(r, w1)
    }"""
    return with_weights(parse(text, 21), table=(80, 64), w0=(64, 40), w1=(40, 24))


def assert_close(model, session, feed, tolerance):
    results = treadle.compile(model, cache=False).run(feed).values()
    for actual, expected in zip(results, session(model).run(None, feed), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("form", "activations"), [(QuantFormat.QDQ, S8), (QuantFormat.QOperator, U8)]
)
def test_static_quantization(classifier, session, tmp_path, form, activations):
    feed, path = {"x": floats(3, 3, 8, 8)}, tmp_path / "model.onnx"

    class Reader(quantization.CalibrationDataReader):
        left = iter([feed])

        def get_next(self):
            return next(self.left, None)

    options = {"activation_type": activations, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(classifier, path, Reader(), form, **options)
    assert_close(model := onnx.load(path), session, feed, 0.01)
    calls = simplified(model)
    products = operands_of_products(calls)
    assert len(products) == 4
    assert all({*operands} <= WIDENING for operands in products)
    [pool] = (call for call in calls.values() if name_of(call) == "max_pool2d")
    assert pool.struct_info.dtype.bits == 8
    images = [x for x in calls.values() if name_of(x) == "permute_dims" and x.struct_info.ndim == 4]
    assert len(images) == 1


def test_dynamic_quantization(encoder, session, tmp_path):
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(encoder, path, per_channel=True, reduce_range=True)
    assert_close(model := onnx.load(path), session, {"x": np.array([3, 79, 0])}, 1e-5)
    assert operands_of_products(simplified(model)) == [["center", "center"]] * 2


@pytest.mark.parametrize(
    ("form", "is_symmetric"), [(QuantFormat.QDQ, True), (QuantFormat.QOperator, False)]
)
def test_four_bit_weights(encoder, session, form, is_symmetric):
    operators = ("MatMul",) if form == QuantFormat.QDQ else ("MatMul", "Gather")
    config = DefaultWeightOnlyQuantConfig(16, is_symmetric, None, form, operators)
    quantizer = MatMulNBitsQuantizer(encoder, algo_config=config)
    quantizer.process()
    assert_close(model := quantizer.model.model, session, {"x": np.array([3, -1, 0])}, 1e-5)
    weights = [weight for _, weight in operands_of_products(simplified(model))]
    assert weights == ["dequantize_blocks"] * 2


def own(op_type, *inputs, tolerance=1e-5, **attributes):
    attributes = {"domain": MICROSOFT, **attributes}
    return pytest.param(op_type, inputs, attributes, tolerance, id=op_type)


def requantizing(op_type, *inputs, **attributes):
    """The result may be a step from ONNX Runtime's, which has tables and fixed-point arithmetic."""
    return own(op_type, *inputs, 0.02, np.uint8(99), tolerance=1, **attributes)


BLOCKS = {"K": 40, "N": 3, "block_size": 16}
OCTETS = RANDOM.integers(0, 256, (3, 3, 16), "uint8")
ROWS, PACKED = floats(2, 40), OCTETS[..., :8].copy()
IDS = np.int32([[1, 0, 2], [2, 2, 1]])
EMBEDDINGS = [*(steps(3, 8) for _ in range(3)), steps(8), steps(8)]
WINDOW = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}
NODES = [
    own("MatMulNBits", ROWS, PACKED, scales(3, 3), floats(3, 3) + 8, None, floats(3), **BLOCKS),
    own(
        "MatMulNBits",
        ROWS,
        OCTETS[..., :4].copy(),
        scales(9),
        OCTETS[:, 0, :1].copy(),
        bits=2,
        **BLOCKS,
    ),
    *(
        own("MatMulBnb4", ROWS, PACKED.ravel()[:60], scales(8), quant_type=n, **BLOCKS)
        for n in (0, 1)
    ),
    own("GatherBlockQuantized", OCTETS[0], IDS - 1, scales(3, 2), steps(3, 1), block_size=16),
    own("GatherBlockQuantized", OCTETS[0], IDS + 1, scales(3, 1), bits=8, block_size=16),
    own(
        "GatherBlockQuantized",
        *(steps(20, 3, dtype="uint4"), IDS, scales(2, 3)),
        gather_axis=1,
        quantize_axis=0,
        block_size=16,
    ),
    own(
        "QAttention",
        *(steps(2, 3, 8), steps(8, 24, dtype="int8"), floats(24), scales(), scales(24)),
        *(np.int32([3, 2]), steps(), steps(24, dtype="int8")),
        num_heads=2,
    ),
    own(
        "QEmbedLayerNormalization",
        *(IDS, IDS // 2, *EMBEDDINGS, np.int32([[1, 1, 0], [1, 1, 1]])),
        *(make() for make in (scales, steps) for _ in EMBEDDINGS),
        outputs=2,
        epsilon=1e-5,
    ),
    own(
        "DynamicQuantizeLSTM",
        *(floats(3, 2, 5), steps(2, 5, 16, dtype="int8"), steps(2, 4, 16, dtype="int8")),
        *(floats(2, 32), None, None, None, None, scales(2, 16) / 4, np.zeros((2, 16), "int8")),
        *(scales(2) / 4, np.zeros(2, "int8")),
        direction="bidirectional",
        hidden_size=4,
        outputs=3,
        tolerance=0.02,
    ),
    own("NhwcMaxPool", steps(1, 4, 5, 3), **WINDOW),
    requantizing("QLinearAveragePool", *quantized(1, 4, 5, 3), channels_last=1, **WINDOW),
    requantizing("QLinearWhere", IDS > 0, *quantized(2, 3), *quantized(3)),
    requantizing(
        "QLinearConv", *quantized(1, 4, 5, 2), *quantized(3, 2, 2, 2), channels_last=1, **WINDOW
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "tolerance"), NODES)
def test_onnx_runtimes_own(single_node, session, op_type, inputs, attributes, tolerance):
    reference, _ = single_node(op_type, inputs, "constant", opset=21, **attributes)
    model, feed = single_node(op_type, inputs, opset=21, **attributes)
    results = treadle.compile(model, cache=False).run(feed).values()
    for actual, expected in zip(results, session(reference).run(None, {}), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


def run_node(single_node, op_type, inputs, mode="fed", **attributes):
    model, feed = single_node(op_type, inputs, mode, **{"opset": 25, **attributes})
    return list(treadle.compile(model, cache=False).run(feed).values())


@pytest.mark.parametrize("groups", [RANDOM.permutation(40) // 16, RANDOM.integers(0, 3, 40)])
def test_features_in_any_groups(single_node, groups):
    """ONNX Runtime ignores packed zero points when it is given `g_idx`."""
    scale, zero = scales(3, 3), steps(3, 2)
    inputs = [ROWS, PACKED, scale, zero, groups.astype("int32")]
    [y] = run_node(single_node, "MatMulNBits", inputs, "constant", domain=MICROSOFT, **BLOCKS)
    q, z = (np.stack([x & 15, x >> 4], -1).reshape(3, -1).astype(float) for x in (PACKED, zero))
    weights = (q[:, :40] - z[:, groups]) * scale[:, groups]
    np.testing.assert_allclose(y, ROWS @ weights.T, atol=1e-5)


def test_a_quantized_mean(single_node):
    x, scale, zero = quantized(2, 3, 5)
    options = {"domain": MICROSOFT, "axes": [-1, 0], "keepdims": 0}
    [mean] = run_node(single_node, "QLinearReduceMean", [x, scale, zero, 0.03, zero], **options)
    exact = (x - float(zero)).mean((0, 2)) * scale / 0.03 + zero
    assert np.abs(mean - exact).max() <= 0.5001


@pytest.mark.parametrize(("dtype", "mode"), [("int4", "symbolic"), ("uint2", "constant")])
def test_blocks_with_a_ragged_end(single_node, dtype, mode):
    x, scale, zero = floats(3, 7), scales(3, 3) * 20, steps(3, 3, dtype=dtype)
    wide, offset = (np.repeat(v.astype(float), 3, 1)[:, :7] for v in (scale, zero))
    [q] = run_node(single_node, "QuantizeLinear", [x, scale, zero], mode, block_size=3)
    info = ml_dtypes.iinfo(dtype)
    assert q.dtype == dtype
    assert np.array_equal(q.astype(int), np.clip(np.rint(x / wide) + offset, info.min, info.max))
    [real] = run_node(single_node, "DequantizeLinear", [q, scale, zero], mode, block_size=3)
    np.testing.assert_allclose(real, (q.astype(float) - offset) * wide, rtol=1e-6)


@pytest.mark.parametrize("level", [1, 4])
def test_only_the_lowest_accuracy_lets_activations_be_rounded(single_node, level):
    options = {"domain": MICROSOFT, "accuracy_level": level, **BLOCKS}
    model, _ = single_node("MatMulNBits", [ROWS, PACKED, scales(9)], **options)
    [weights] = (x for x in simplified(model).values() if name_of(x) == "dequantize_blocks")
    assert weights.attrs["allows_rounding"] == (level == 4)


def test_on_opencl(single_node, session, opencl):
    inputs = [ROWS, steps(40, 6, dtype="int8"), scales(6)]
    model, feed = single_node("DynamicQuantizeMatMul", inputs, domain=MICROSOFT)
    result = treadle.compile(model, target="opencl", cache=False)(*feed.values())
    np.testing.assert_allclose(result, session(model).run(None, feed)[0], atol=1e-5)


def test_dynamic_parameters_at_the_edges(single_node):
    model, _ = single_node("DynamicQuantizeLinear", [floats(2, 2)], "symbolic", outputs=3)
    compiled = treadle.compile(model, cache=False)
    for x in np.zeros((2, 3), "float32"), floats(0, 3):
        assert [y.tolist() for y in compiled(x)[1:]] == [1, 0]
    x = floats(70, 1001)
    assert compiled(x)[1] == (x.max() - x.min()) / np.float32(255)
    for place in (0, 0), (33, 500), (69, 1000):
        spoilt = x.copy()
        spoilt[place] = np.copysign(np.nan, place[0] - 1)
        assert np.isnan(compiled(spoilt)[1])


NAN, MATRIX = float("nan"), steps(4, 6)
BAD_SCALES = [
    ("DequantizeLinear", [MATRIX, (1, 2, 3)], {}, r"axis 1 of \(4, 6\).*not \(3\)"),
    ("DequantizeLinear", [MATRIX, scales(4, 2)], {"block_size": 2}, r"shape \(4, 3\), not"),
    ("DequantizeLinear", [MATRIX, (1, 2, NAN, 4)], {"axis": 0}, "finite, but one is nan"),
    ("QuantizeLinear", [ROWS, scales(2, 40)], {}, "must have one element"),
    ("QuantizeLinear", [ROWS, float("inf")], {}, "finite, but one is inf"),
    ("QLinearMatMul", [*quantized(2, 4), MATRIX, (1, 2), steps(), 1.0, steps()], {}, "one element"),
    ("QLinearMatMul", [*quantized(2, 4), *quantized(4, 6), NAN, steps()], {}, "finite"),
    ("QGemm", [*quantized(2, 4), MATRIX, NAN, steps()], {"domain": MICROSOFT}, "finite"),
    ("MatMulNBits", [ROWS, PACKED, scales(8)], {"domain": MICROSOFT, **BLOCKS}, "`scales`"),
    ("MatMulNBits", [ROWS, PACKED, (NAN,) * 9], {"domain": MICROSOFT, **BLOCKS}, "finite"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "message"), BAD_SCALES)
def test_a_bad_scale_names_its_node(single_node, op_type, inputs, attributes, message):
    model, _ = single_node(op_type, inputs, opset=21, **attributes)
    with pytest.raises(BadValueError, match=f"node '{op_type}_0' .*{message}"):
        from_onnx(model)


def test_a_tensor_of_nibbles_that_is_cut_short(parse):
    model = parse("() => (float[5] y) { y = Cast<to=1>(w) }", 21)
    model.graph.initializer.append(
        helper.make_tensor("w", onnx.TensorProto.INT4, [5], b"abc", True)
    )
    assert treadle.compile(model, cache=False)().tolist() == [1, 6, 2, 6, 3]
    model.graph.initializer[0].raw_data = b"ab"
    with pytest.raises(BadValueError, match="'w' is corrupt"):
        from_onnx(model)
