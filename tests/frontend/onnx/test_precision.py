"""Operators of several steps, on short floats whose intermediates do not fit their type."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import treadle
from treadle.frontend.onnx.registry import MICROSOFT

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape)


def large(*shape):
    """Each fits float16, but most sums of two with one sign do not."""
    return RANDOM.choice([-1, 1], shape) * RANDOM.uniform(30000, 45000, shape)


def case(op_type, *inputs, dtype=np.float16, **options):
    return pytest.param(op_type, inputs, dtype, options, id=op_type)


def own(op_type, *inputs, **options):
    return case(op_type, *inputs, domain=MICROSOFT, **options)


ROWS, ONES = large(2, 3, 8), np.ones(8)
LABELS = np.int64([0, 1, 2, 0, 1, 2])
CASES = [
    own("SkipLayerNormalization", ROWS, ROWS, floats(8), floats(8), large(8)),
    own("SkipSimplifiedLayerNormalization", ROWS, ROWS, floats(8)),
    own(
        "EmbedLayerNormalization",
        *np.int32([[[0, 1, 2]], [[0, 1, 0]]]),
        *[ROWS[0]] * 3,
        ONES,
        ONES,
        outputs=2,
    ),
    own("BiasGelu", -abs(ROWS), -abs(large(8))),
    own("FastGelu", -abs(ROWS), -abs(large(8))),
    own("QuickGelu", np.linspace(-4.7, -3, 32)),
    own("Attention", ROWS, floats(8, 24) * np.repeat([1, 1, 0.1], 8), floats(24), num_heads=2),
    own("MultiHeadAttention", ROWS, ROWS, floats(2, 3, 8), np.r_[large(16), ONES], num_heads=2),
    own(
        "MultiHeadAttention",
        *floats(3, 1, 3, 8),
        None,
        np.int32([0]),
        num_heads=2,
        mask_filter_value=-1e30,
    ),
    own(
        "GroupQueryAttention",
        *[ROWS] * 3,
        None,
        None,
        np.int32([2, 2]),
        np.int32(3),
        num_heads=1,
        kv_num_heads=1,
        outputs=3,
    ),
    own(
        "MatMulNBits",
        np.full((1, 16), 4096.0),
        np.full((1, 1, 8), 0x99, np.uint8),
        np.ones(1),
        None,
        None,
        np.array([-6e4]),
        K=16,
        N=1,
        block_size=16,
    ),
    case("Sum", ROWS, ROWS, -ROWS),
    case("Mean", ROWS, ROWS, ROWS),
    case("Gemm", ROWS[0], large(8, 4), alpha=1e-6),
    case("Gemm", abs(large(3, 2)), np.ones((2, 1)), np.array([-3e4]), beta=2.0),
    case("Gemm", floats(3, 8) * 1e-4, floats(8, 4) * 1e-4, alpha=1e8),
    case("HardSigmoid", ROWS, alpha=1e-8, beta=0.0),
    case("Attention", *large(3, 1, 2, 3, 4), opset=23),
    case("Attention", *floats(3, 1, 2, 3, 4) + 4, opset=23, dtype=ml_dtypes.bfloat16),
    case("Attention", *large(3, 1, 2, 3, 4), softcap=1e9, opset=23),
    case("RotaryEmbedding", abs(large(1, 1, 3, 2)), *np.full((2, 1, 3, 1), 2.0), opset=23),
    case("NegativeLogLikelihoodLoss", abs(large(6, 3)), LABELS, np.full(3, 3.0)),
    case("SoftmaxCrossEntropyLoss", large(6, 3) / 2, LABELS),
    case("STFT", abs(large(1, 2, 1)), 2, np.array([2.0, -2.0])),
    case(
        "DeformConv",
        abs(large(1, 2, 2, 2)),
        np.ones((1, 2, 1, 1)),
        np.zeros((1, 2, 2, 2)),
        np.array([-6e4]),
        opset=19,
    ),
    case("LayerNormalization", ROWS, floats(3, 8), floats(3, 8)),
    case("MeanVarianceNormalization", ROWS[None]),
    case("LpPool", ROWS, kernel_shape=[2], p=12),
    case("LpPool", ROWS * 1e25, kernel_shape=[2], dtype=ml_dtypes.bfloat16),
    *(case("ReduceL2", ROWS * scale, dtype=ml_dtypes.bfloat16) for scale in [1e25, 1e-35]),
]


def converted(inputs, dtype):
    return [
        x.astype(dtype) if isinstance(x, np.ndarray) and x.dtype.kind not in "iu" else x
        for x in inputs
    ]


@pytest.mark.parametrize(("op_type", "inputs", "dtype", "options"), CASES)
def test_only_the_result_is_rounded(op_type, inputs, dtype, options, single_node, session):
    """The judge is ONNX's reference in float64, or ONNX Runtime in float32 for what is its own."""
    if op_type in ("SoftmaxCrossEntropyLoss", "MeanVarianceNormalization"):
        pytest.importorskip("onnx", "1.24")  # the references of 1.19 overflow, or fail in float64
    short, is_own = converted(inputs, dtype), "domain" in options
    model, feed = single_node(op_type, short, **options)
    actual = treadle.compile(model, cache=False).run(feed)["y0"]
    model, feed = single_node(op_type, converted(short, "f" if is_own else "d"), **options)
    expected = (session if is_own else ReferenceEvaluator)(model).run(None, feed)[0]
    with np.errstate(over="ignore"):
        expected = expected.astype(dtype).astype("d")
    assert actual.dtype == dtype
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(
        actual.astype("d"), expected, rtol=float(ml_dtypes.finfo(dtype).eps), equal_nan=False
    )
