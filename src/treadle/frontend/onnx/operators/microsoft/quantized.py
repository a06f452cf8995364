"""Operators on quantised tensors. Most are a float operator between two conversions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from treadle.errors import BadValueError
from treadle.frontend.building import quantization
from treadle.frontend.building.arithmetic import add, multiply, where
from treadle.frontend.building.arrangement import concat, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.pools import average_pool, max_pool
from treadle.frontend.building.quantization import finite
from treadle.frontend.building.statistics import Over
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.building.windows import AutoPad, Ints
from treadle.frontend.onnx.operators.activations import leaky_relu
from treadle.frontend.onnx.operators.microsoft.encoders import embed_layer_norm, self_attention
from treadle.frontend.onnx.operators.quantized import (
    dequantize,
    dynamic_quantize,
    integer_matmul,
    per_column,
    quantize,
    quantized_conv,
)
from treadle.frontend.onnx.registry import MICROSOFT, converts, find_converter
from treadle.relax import op
from treadle.te.topi.nn.quantization import centered
from treadle.te.topi.shapes import ONE, normalize_axes

converts("QuantizeLinear", domain=MICROSOFT)(quantize)
converts("DequantizeLinear", domain=MICROSOFT)(dequantize)


def _standard(op_type: str, opset: int) -> Callable[..., Any]:
    if (converter := find_converter(op_type, opset)) is None:
        raise BadValueError(f"there is no {op_type} in opset {opset}")
    return converter.convert


def _through_floats(
    b: Builder, apply: Callable[..., Value], operands: Sequence[Value], result: Sequence[Value]
) -> Value:
    """Each operand comes with its scale and zero point. `result` has those of the result."""
    if not operands or len(operands) % 3 or not all([*operands[::3], *operands[1::3]]):
        raise BadValueError("each operand must be followed by its scale and its zero point")
    if len(result) not in (1, 2) or not result[0]:
        raise BadValueError("the result needs a scale, and may have a zero point")
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    real = apply(b, *(dequantize(b, *triple) for triple in triples))
    zero = result[1] if len(result) == 2 and result[1] else b.scalar(0, operands[0].dtype)
    return quantize(b, real, result[0], zero)


@converts("QLinearAdd", domain=MICROSOFT)
def quantized_add(b: Builder, *inputs: Value) -> Value:
    return _through_floats(b, add, inputs[:6], inputs[6:])


@converts("QLinearMul", domain=MICROSOFT)
def quantized_multiply(b: Builder, *inputs: Value) -> Value:
    return _through_floats(b, multiply, inputs[:6], inputs[6:])


@converts("QLinearSigmoid", domain=MICROSOFT)
def quantized_sigmoid(b: Builder, *inputs: Value) -> Value:
    return _through_floats(b, lambda b, x: b.call(op.sigmoid, x), inputs[:3], inputs[3:])


@converts("QLinearLeakyRelu", domain=MICROSOFT)
def quantized_leaky_relu(b: Builder, *inputs: Value, alpha: float = 0.01) -> Value:
    return _through_floats(b, lambda b, x: leaky_relu(b, x, alpha), inputs[:3], inputs[3:])


@converts("QLinearConcat", domain=MICROSOFT)
def quantized_concat(b: Builder, *inputs: Value, axis: int) -> Value:
    return _through_floats(b, lambda b, *xs: concat(b, *xs, axis=axis), inputs[2:], inputs[:2])


@converts("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_global_pool(b: Builder, *inputs: Value, channels_last: Literal[0, 1] = 0) -> Value:
    def pool(b: Builder, x: Value) -> Value:
        return Over(b, range(1, x.rank - 1) if channels_last else range(2, x.rank))(op.mean, x)

    return _through_floats(b, pool, inputs[:3], inputs[3:])


@converts("QLinearReduceMean", domain=MICROSOFT)
def quantized_mean(b: Builder, *inputs: Value, axes: Sequence[int], keepdims: int) -> Value:
    def mean(b: Builder, x: Value) -> Value:
        return Over(b, normalize_axes(axes or None, x.rank), bool(keepdims))(op.mean, x)

    return _through_floats(b, mean, inputs[:3], inputs[3:])


@converts("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(b: Builder, *inputs: Value, opset: int, axis: int = -1) -> Value:
    softmax = partial(_standard("Softmax", opset), axis=axis)
    return _through_floats(b, softmax, inputs[:3], inputs[3:])


@converts("QLinearWhere", domain=MICROSOFT)
def quantized_where(b: Builder, condition: Value, *inputs: Value) -> Value:
    return _through_floats(b, lambda b, x, y: where(b, condition, x, y), inputs[:6], inputs[6:])


def _on_image(b: Builder, apply: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    """Apply what takes and gives an image with its channels first."""
    if not channels_last:
        return apply(x)
    image = transpose(b, x, [0, -1, *range(1, x.rank - 1)])
    return transpose(b, apply(image), [0, *range(2, x.rank), 1])


@converts("QLinearAveragePool", domain=MICROSOFT)
def quantized_average_pool(
    b: Builder,
    *inputs: Value,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: Literal[0, 1] = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = kernel_shape, auto_pad, ceil_mode, count_include_pad, None, pads, strides

    def pool(b: Builder, x: Value) -> Value:
        return _on_image(b, lambda image: average_pool(b, image, *window), x, channels_last)

    return _through_floats(b, pool, inputs[:3], inputs[3:])


@converts("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = kernel_shape, auto_pad, ceil_mode, dilations, pads
    return _on_image(b, lambda image: max_pool(b, image, *window, strides=strides)[0], x, True)


@converts("QLinearConv", domain=MICROSOFT)
def quantized_conv_in_either_layout(
    b: Builder,
    x: Value,
    *inputs: Value,
    auto_pad: AutoPad = "NOTSET",
    channels_last: Literal[0, 1] = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    if len(inputs) not in (7, 8) or not all(inputs):
        raise BadValueError("it takes 8 inputs, and may have a bias")
    conv = partial(
        quantized_conv,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _on_image(b, lambda image: conv(b, image, *inputs), x, channels_last)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(
    b: Builder,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = integer_matmul(b, x, y, x_zero, y_zero)
    scales = b.single(finite(x_scale), "`a_scale`"), per_column(b, finite(y_scale), sums)
    unit = multiply(b, *map(b.precise, scales))
    product = multiply(b, b.cast(sums, unit.dtype), unit)
    return b.cast(add(b, product, b.precise(bias)) if bias else product, x_scale.dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    b: Builder,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    steps, scale, zero = dynamic_quantize(b, x)
    return scaled_matmul(b, steps, y, scale, y_scale, zero, y_zero, bias)


@converts("QGemm", domain=MICROSOFT)
def quantized_gemm(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    x, y = transpose(b, x) if transA else x, transpose(b, y) if transB else y
    sums = integer_matmul(b, x, y, x_zero, y_zero)
    scales = b.single(finite(x_scale), "`a_scale`"), per_column(b, finite(y_scale), sums)
    unit = multiply(b, b.scalar(alpha, x_scale.dtype), *scales)
    real = multiply(b, b.cast(add(b, sums, bias) if bias else sums, unit.dtype), unit)
    return quantize(b, real, scale, zero) if scale else real


@converts("QAttention", domain=MICROSOFT)
def quantized_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    projected = scaled_matmul(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    options = num_heads, mask_filter_value, scale, unidirectional
    return self_attention(b, projected, mask_index, past, *options)


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embedding(
    b: Builder, input_ids: Value, segment_ids: Value | None, *inputs: Value, epsilon: float = 1e-12
) -> list[Value]:
    """Three tables, gamma and beta come first, then a mask, then their scales and zero points."""
    if len(inputs) != 16:
        raise BadValueError(f"it has {len(inputs) + 2} inputs, but takes 18")
    triples = list(zip(inputs[:5], inputs[6:11], inputs[11:], strict=True))
    if not all(all(triple) for n, triple in enumerate(triples) if n != 2 or segment_ids):
        raise BadValueError("each table needs its scale and its zero point")
    words, places, segments, gamma, beta = (x[0] and dequantize(b, *x) for x in triples)
    floats = words, places, segments, gamma, beta
    return embed_layer_norm(b, input_ids, segment_ids, *floats, inputs[5], None, epsilon)[:2]


@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(
    b: Builder,
    x: Value,
    weights: Value,
    recurrent: Value,
    *inputs: Value,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Value]:
    """The input and the state stay floats, where ONNX Runtime rounds them to 8 bits."""
    if len(inputs) != 9 or not all(inputs[5:]):
        raise BadValueError("its last 4 of 12 inputs must be the weights' scales and zero points")

    def by_unit(steps: Value, scale: Value, zero: Value) -> list[Value]:
        """As (direction, unit, source), with parameters that broadcast along the sources."""
        ways, _, units = steps.extents(3, "a weight")
        shape = [ways, units] if finite(scale).rank > 1 else [ways]
        columns = (b.reshape(b.conform(v, shape), [*shape, ONE, ONE][:3]) for v in (scale, zero))
        return [transpose(b, steps, [0, 2, 1]), *(b.expand(v, [ways, units, ONE]) for v in columns)]

    steps, scale, zero = by_unit(weights, *inputs[5:7])
    [features] = fixed(steps.shape[2:], "the input's width")
    own = quantization.dequantize(b, steps, scale, zero, 2, block_size=features)
    # The kernel of the steps reads panels of floats, so these are widened once and for all.
    parts = by_unit(recurrent, *inputs[7:])
    floats = b.map("widen", lambda q, s, z: centered(q, z) * s, *parts, dtype=x.dtype)
    results: list[Value] = _standard("LSTM", 14)(
        b,
        x,
        own,
        floats,
        *inputs[:5],
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
    return results
