"""Quantisation, and the operators on quantised tensors. Their sums are exact, in int32."""

from __future__ import annotations

from treadle import tir
from treadle.dtype import FLOAT32
from treadle.errors import BadTypeError
from treadle.frontend.building import quantization
from treadle.frontend.building.arithmetic import divide, multiply
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.convolutions import conv
from treadle.frontend.building.products import matmul
from treadle.frontend.building.quantization import UINT8, aligned, center, finite, rounded
from treadle.frontend.building.values import Value
from treadle.frontend.building.windows import AutoPad, Ints
from treadle.frontend.onnx.reading import read_dtype
from treadle.frontend.onnx.registry import converts
from treadle.te.topi.nn.quantization import saturated
from treadle.tir import PrimExpr, Select


@converts("QuantizeLinear")
def quantize(
    b: Builder,
    data: Value,
    scale: Value,
    zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """`saturate` concerns only the 8-bit floats, which are refused."""
    dtype = read_dtype(output_dtype) if output_dtype else zero_point.dtype if zero_point else UINT8
    zero = zero_point or b.scalar(0, dtype)
    if zero.dtype != dtype or not dtype.is_int:
        raise BadTypeError(f"cannot quantise to {dtype} with a zero point of {zero.dtype}")
    real = read_dtype(precision) if precision else FLOAT32
    if real is FLOAT32 and not block_size:
        data, scale = (x if x.dtype.is_float else b.cast(x, real) for x in (data, scale))
        return quantization.quantize(b, data, scale, zero, axis)
    scale = b.cast(finite(scale), real)
    scale, zero = (aligned(b, x, data, axis, block_size) for x in (scale, zero))
    return rounded(b, divide(b, b.cast(data, real), scale), zero, dtype)


@converts("DequantizeLinear")
def dequantize(
    b: Builder,
    data: Value,
    scale: Value,
    zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = read_dtype(output_dtype) if output_dtype else None
    return quantization.dequantize(b, data, scale, zero_point, axis, dtype, block_size)


def _onto_uint8(low: PrimExpr, high: PrimExpr) -> list[PrimExpr]:
    scale = Select(high == low, tir.const(1, FLOAT32), (high - low) / 255)
    return [scale, saturated(-low / scale, tir.const(0, UINT8), UINT8)]


@converts("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, data: Value) -> list[Value]:
    scale, zero = quantization.choose_parameters(b, data, range(data.rank), _onto_uint8)
    return [quantization.quantize(b, data, scale, zero), scale, zero]


def _per_row(b: Builder, parameter: Value, matrix: Value) -> Value:
    """A vector has an element for each row. Anything else broadcasts as it is."""
    return aligned(b, parameter, matrix, -2) if parameter.rank == 1 else parameter


def per_column(b: Builder, parameter: Value, matrix: Value) -> Value:
    return aligned(b, parameter, matrix, -1) if parameter.rank == 1 else parameter


@converts("MatMulInteger")
def integer_matmul(
    b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    rows = center(b, x, x_zero and _per_row(b, x_zero, x))
    return matmul(b, rows, center(b, y, y_zero and per_column(b, y_zero, y)))


def _requantized(b: Builder, sums: Value, x: Value, y: Value, scale: Value, zero: Value) -> Value:
    """Sums in units of `x` times `y`, in units of `scale`."""
    x, y, scale = (b.broadcastable(b.precise(factor), sums.shape) for factor in (x, y, scale))
    factor = divide(b, multiply(b, x, y), scale)
    return rounded(b, multiply(b, b.cast(sums, factor.dtype), factor), zero, zero.dtype)


@converts("QLinearMatMul")
def quantized_matmul(b: Builder, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    sums = integer_matmul(b, x, y, x_zero, y_zero)
    x_scale, scale, zero = (_per_row(b, p, sums) for p in (finite(x_scale), finite(scale), zero))
    return _requantized(b, sums, x_scale, per_column(b, finite(y_scale), sums), scale, zero)


@converts("ConvInteger")
def integer_conv(
    b: Builder,
    data: Value,
    weight: Value,
    data_zero: Value | None = None,
    weight_zero: Value | None = None,
    bias: Value | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Only `QLinearConv` has a bias."""
    image = center(b, data, data_zero and b.single(data_zero, "the input's zero point"))
    filters = center(b, weight, weight_zero and aligned(b, weight_zero, weight, 0))
    return conv(b, image, filters, bias, auto_pad, dilations, group, kernel_shape, pads, strides)


@converts("QLinearConv")
def quantized_conv(
    b: Builder,
    data: Value,
    data_scale: Value,
    data_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = auto_pad, dilations, group, kernel_shape, pads, strides
    sums = integer_conv(b, data, weight, data_zero, weight_zero, bias, *window)
    scales = b.single(finite(data_scale), "the input's scale"), finite(weight_scale), finite(scale)
    return _requantized(b, sums, *(aligned(b, each, sums, 1) for each in (*scales, zero)))
