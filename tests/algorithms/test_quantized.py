"""Quantised products on each x86 microkernel that this machine can run, against NumPy."""

import re

import numpy as np
import pytest
import torch
from compiled_cases import fenced, module, runs_here

import treadle
from treadle.driver.stages import Stages
from treadle.passes.quantize_weights import with_quantization
from treadle.relax import const, op
from treadle.relax.op.qdq import center, dequantize_blocks

PROCESSORS = ["x86-64", "x86-64-v2", "x86-64-v3", "alderlake", "x86-64-v4", "cascadelake"]
TARGETS = [f"llvm -mcpu={name}" for name in PROCESSORS]
USABLE = [target for target in TARGETS if runs_here(target)] or ["cpu"]
everywhere = pytest.mark.parametrize("target", USABLE)


@pytest.fixture
def target(request):
    return USABLE[sum(request.node.name.encode()) % len(USABLE)]


def draw(shape, dtype, limit=None, seed=0):
    low, high = limit or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def compiled(target, body, *shapes, dtype="float32", **options):
    model = treadle.compile(module(body, shapes, [], dtype), target=target, cache=False, **options)
    return lambda *inputs: model(*map(fenced, inputs))


def kernels(target, body, *shapes, dtype="float32"):
    return Stages(target).show(module(body, shapes, [], dtype), {}, "kernels")[""]


def convolved(x, w, **options):
    x, w = (torch.from_numpy(np.asarray(each, "float64")) for each in (x, w))
    return getattr(torch.nn.functional, f"conv{x.ndim - 2}d")(x, w, **options).numpy()


@everywhere
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_sums_are_exact_at_the_extremes(target, dtype):
    weights = np.resize(np.int8([-128, 127, -64, 64]), (1027, 52))
    run = compiled(
        target, lambda x: op.matmul(x, const(weights), "int32"), ("m", 1027), dtype=dtype
    )
    for rows in 1, 7, 19:
        x = np.resize(np.array([np.iinfo(dtype).max, np.iinfo(dtype).min], dtype), (1027, rows)).T
        x[0] = np.iinfo(dtype).max
        np.testing.assert_array_equal(run(x), x.astype("int64") @ weights)


@everywhere
@pytest.mark.parametrize("outliers", [0, 3])
def test_a_few_large_weights_among_small_ones_are_exact(target, outliers):
    weights = draw((131, 37), "int8", (-64, 64))
    for k in range(outliers):
        weights[62 * k : 62 * k + 2, 5 * k] = -128
    run = compiled(target, lambda x: op.matmul(x, const(weights), "int32"), (9, 131), dtype="uint8")
    x = np.maximum(draw((9, 131), "uint8"), 255 * np.eye(9, 1, dtype="uint8"))
    np.testing.assert_array_equal(run(x), x.astype("int64") @ weights)


@pytest.mark.parametrize("data", ["uint8", "int8"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("shape", [(1, 1), (70, 2), (33, 101)], ids=str)
def test_zero_points_for_each_row_and_column(target, data, dtype, shape):
    weights, zeros = draw(shape, dtype), draw(shape[1], dtype, seed=1)

    def body(x, zero):
        return op.matmul(center(x, zero), center(const(weights), const(zeros)))

    shapes = (2, "m", shape[0]), (2, "m", 1)
    run = compiled(target, body, *shapes, dtype=data)
    for rows in 0, 1, 11:
        x, zero = draw((2, rows, shape[0]), data, seed=2), draw((2, rows, 1), data, seed=3)
        expected = (x.astype("int64") - zero) @ (weights.astype("int64") - zeros)
        np.testing.assert_array_equal(run(x, zero), expected)


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((1, 3, 17, 18), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 40, 9, 9), (33, 40, 3, 3), {"padding": 2, "dilation": 2}),
        ((2, 24, 30), (18, 8, 5), {"groups": 3, "padding": 1}),
        ((2, 8, 4, 5, 6), (16, 8, 1, 1, 1), {}),
    ],
)
@pytest.mark.parametrize(("data", "dtype"), [("uint8", "uint8"), ("int8", "int8")])
def test_a_convolution_pads_with_a_fed_zero_point(target, image, filters, options, data, dtype):
    weights, zeros = (
        draw(filters, dtype),
        draw((filters[0], *[1] * len(filters[1:])), dtype, seed=1),
    )
    conv = getattr(op.nn, f"conv{len(image) - 2}d")
    attributes = {"strides" if name == "stride" else name: n for name, n in options.items()}

    def body(x, zero):
        return conv(center(x, zero), center(const(weights), const(zeros)), **attributes)

    shapes = ("n", *image[1:-1], "w"), ()
    assert "integer_product" in kernels(target, body, *shapes, dtype=data)
    x, zero = draw(image, data, seed=2), np.array(77, data)
    expected = convolved(x.astype("int64") - zero, weights.astype("int64") - zeros, **options)
    np.testing.assert_array_equal(compiled(target, body, *shapes, dtype=data)(x, zero), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_convolution_between_dequantize_and_quantize(target, dtype):
    weights, scales = draw((24, 16, 3, 3), "int8"), np.linspace(0.01, 0.02, 24, dtype="float32")
    step, zero = const(np.float32(0.5)), const(np.array(9, dtype))

    def body(x):
        filters = op.dequantize(const(weights), const(scales), const(np.int8(0)), 0)
        real = op.nn.conv2d(op.dequantize(x, step, zero), filters, padding=1)
        return op.quantize(real, const(np.float32(8)), zero, out_dtype=dtype)

    x = draw((1, 16, 10, 10), dtype)
    real = convolved((x - 9.0) / 2, weights * scales[:, None, None, None].astype(float), padding=1)
    expected = np.clip(real / 8 + 9, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert "integer_product" in kernels(target, body, x.shape, dtype=dtype)
    got = compiled(target, body, x.shape, dtype=dtype)(x)
    np.testing.assert_allclose(got, expected, rtol=0, atol=0.5001)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_depthwise_convolution_reads_bytes(target, dtype, is_fed):
    weights, zeros = draw((3, 3, 1, 21), dtype), draw(21, dtype, seed=1)
    options = {"groups": 21, "padding": 1}

    def body(x, zero):
        image = center(x, zero if is_fed else const(np.array(77, dtype)))
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        return op.nn.conv2d(image, center(const(weights), const(zeros)), **options, **layouts)

    x = draw((2, 9, 19, 21), dtype, seed=2)
    assert "center" not in kernels(target, body, x.shape, (), dtype=dtype)
    filters = (weights.astype("int64") - zeros).transpose(3, 2, 0, 1)
    expected = convolved(x.transpose(0, 3, 1, 2) - 77.0, filters, **options).transpose(0, 2, 3, 1)
    run = compiled(target, body, ("n", "h", "w", 21), (), dtype=dtype)
    np.testing.assert_array_equal(run(x, np.array(77, dtype)), expected)


def blocked(bits, block, depth, zero, allows_rounding):
    """A product with weights of 45 columns, and those weights as floats."""
    steps, count = draw((45, depth), "uint8", (0, 2**bits - 1)), -(-depth // block)
    steps[:2] = [[2**bits - 1], [0]]
    scales = 2.0 ** draw((45, count), "int8", (-3, 0)).astype("float32")
    zeros = draw((45, count), "uint8", (0, 2**bits - 1), 1) if zero is None else np.uint8(zero)
    parts = const(steps), const(scales), const(zeros)
    weights = dequantize_blocks(*parts, 1, "float32", block, allows_rounding)
    zeros, scales = (np.broadcast_to(x, scales.shape).repeat(block, 1) for x in (zeros, scales))
    real = (steps.astype("float64") - zeros[:, :depth]) * scales[:, :depth]
    return lambda x: op.matmul(x, op.permute_dims(weights)), real.T


@pytest.mark.parametrize(("bits", "zero"), [(4, 8), (4, None), (8, 128), (8, None)])
@pytest.mark.parametrize(("block", "depth"), [(32, 320), (16, 40), (7, 20)])
def test_floats_times_blocks_lose_nothing(target, bits, zero, block, depth):
    body, weights = blocked(bits, block, depth, zero, allows_rounding=False)
    run = compiled(target, body, ("m", depth))
    for rows in 1, 5, 40:
        x = np.random.default_rng(0).standard_normal((rows, depth), "float32")
        np.testing.assert_allclose(run(x), x @ weights, atol=1e-6 * np.abs(weights).sum(0).max())


@everywhere
@pytest.mark.parametrize(
    ("bits", "zero", "block", "depth"), [(4, 8, 32, 2080), (4, None, 256, 300), (8, None, 16, 48)]
)
def test_the_sums_of_blocks_are_exact(target, bits, zero, block, depth):
    """Activations that are whole, with 127 in each block, need no rounding."""
    body, weights = blocked(bits, block, depth, zero, allows_rounding=True)
    assert "block_product" in kernels(target, body, ("m", depth))
    run = compiled(target, body, ("m", depth))
    for rows in 1, 13:
        x = draw((rows, depth), "int8", (-63, 63)).astype("float32")
        x[:, ::16], x[:, 1::16] = 127, 0
        if bits == 4:
            x[0] = -127
        np.testing.assert_allclose(run(x), x @ weights, atol=1e-5 * np.abs(weights).sum(0).max())


@everywhere
def test_equal_neighbours_do_not_saturate(target):
    body, weights = blocked(8, 64, 128, 128, allows_rounding=True)
    x = np.float32([[1], [-1]]).repeat(128, 1)
    np.testing.assert_allclose(compiled(target, body, x.shape)(x), x @ weights, rtol=0.01)


def error(got, expected):
    return np.sqrt(np.mean((got - expected) ** 2) / np.mean(expected**2))


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.012), ("int4", 0.1)])
@pytest.mark.parametrize(("depth", "dtype"), [(256, "float32"), (96, "float16"), (77, "float32")])
def test_quantize_keeps_rows_apart(target, quantize, limit, depth, dtype):
    random = np.random.default_rng(0)
    weights = random.standard_normal((depth, 50)).astype(dtype)
    body = lambda x: op.matmul(x, const(weights))  # noqa: E731
    run = compiled(target, body, ("m", depth), dtype=dtype, quantize=quantize)
    x = random.standard_normal((21, depth)).astype(dtype)
    clean = run(x)
    assert 0.001 < error(clean, x.astype(float) @ weights) < limit
    x[3, 70], x[4, 0], x[5], x[6] = np.nan, np.inf, 0, x[6] * 1024
    got = run(x)
    assert not np.isfinite(got[3:5]).any()
    assert np.isnan(got[3]).all()
    assert not got[5].any()
    np.testing.assert_array_equal(got[6], clean[6] * 1024)
    np.testing.assert_array_equal(got[7:], clean[7:])
    np.testing.assert_allclose(run(x[8:9]), clean[8:9], atol=1e-5 if dtype == "float32" else 0.02)


def test_an_outlier_leaves_its_neighbours_their_digits(target):
    """Its own weights are zero, so a plain scale for its block would give an error of 0.2."""
    random = np.random.default_rng(0)
    weights, x = random.standard_normal((2, 64, 64), "float32")
    weights[5], x[:, 5] = 0, 100
    run = compiled(target, lambda x: op.matmul(x, const(weights)), x.shape, quantize="int8")
    assert error(run(x), x @ weights) < 0.12


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.012), ("int4", 0.1)])
def test_quantize_takes_convolutions(target, quantize, limit):
    random = np.random.default_rng(0)
    weights = random.standard_normal((40, 96, 3, 3), "float32")
    x = random.standard_normal((2, 96, 9, 11), "float32")
    body = lambda x: op.nn.conv2d(x, const(weights), strides=2, padding=1)  # noqa: E731
    got = compiled(target, body, ("n", 96, "h", "w"), quantize=quantize)(x)
    assert 0.001 < error(got, convolved(x, weights, stride=2, padding=1)) < limit


@pytest.mark.parametrize(
    ("processor", "quantize", "instruction"),
    [
        ("x86_64-linux-gnu -mcpu=x86-64-v3", "int8", r"vpmaddubsw.*ymm"),
        ("x86_64-linux-gnu -mcpu=x86-64-v3", "int4", r"vpaddw.*ymm"),
        ("x86_64-linux-gnu -mcpu=alderlake", "int8", r"vpdpbusd.*ymm"),
        ("x86_64-linux-gnu -mcpu=cascadelake", "int4", r"vpdpbusd.*zmm"),
        ("aarch64-linux-gnu -mcpu=neoverse-n1", "int8", r"sdot"),
    ],
)
def test_the_processor_s_own_instruction_is_used(processor, quantize, instruction):
    mod = module(op.matmul, [(96, 512)], [np.ones((512, 96), "float32")])
    texts = Stages(f"llvm -mtriple={processor}").show(with_quantization(mod, quantize), {}, "asm")
    assert len(re.findall(instruction, "".join(texts.values()))) >= 12


@pytest.mark.parametrize(("quantize", "bits", "limit"), [(None, 32, 1e-6), ("int4", 8.5, 0.01)])
@pytest.mark.parametrize("width", [128, 72])
def test_tied_embeddings_are_stored_once(target, quantize, bits, limit, width):
    table = np.random.default_rng(0).standard_normal((960, width), "float32")

    def body(ids):
        rows = op.take(const(table), ids, 0)
        return op.concat([rows, op.matmul(rows, const(table.T))], -1)

    mod = module(body, [("n",)], [], "int64")
    model = treadle.compile(mod, target=target, quantize=quantize, cache=False)
    stored = sum(weight.nbytes for weight in model._executable.constants)
    assert stored <= 960 * (width + -width % 32) * bits / 8 + 64 * 64 * 4
    ids = np.array([959, 0, -2, 17])
    got = model(ids)
    assert error(got[:, :width], table[ids]) < limit
    assert error(got[:, width:], table[ids] @ table.T) < limit
    kernels = Stages(target).show(with_quantization(mod, quantize), {}, "scheduled")[""]
    assert not re.search(r"(table|unpacked)\w* = T.alloc_buffer", kernels)
    with pytest.raises(treadle.Error, match="960"):
        model(np.array([960]))
