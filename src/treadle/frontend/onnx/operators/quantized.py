"""Quantisation, and the operators on quantised tensors. Their sums are exact, in int32."""

from __future__ import annotations

from functools import partial

from treadle import tir
from treadle.dtype import FLOAT32, INT64, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.frontend.building.arithmetic import divide, multiply
from treadle.frontend.building.arrangement import positions
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.convolutions import conv
from treadle.frontend.building.products import matmul
from treadle.frontend.building.statistics import Over
from treadle.frontend.building.values import Value
from treadle.frontend.building.windows import AutoPad, Ints
from treadle.frontend.onnx.reading import read_dtype
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.relax.op.qdq import center, dequantize_blocks
from treadle.te.topi.nn.quantization import saturated
from treadle.te.topi.shapes import ONE, replaced, size
from treadle.tir import PrimExpr, Select

_UINT8 = DataType("uint8")


def _aligned(b: Builder, parameter: Value, data: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for the whole tensor, an axis or blocks of one, to broadcast."""
    if block_size < 0:
        raise BadValueError(f"`block_size` cannot be negative, but is {block_size}")
    if size(parameter.shape) == 1:
        return b.reshape(parameter, [])
    axis = data.axis(axis)
    extent = data.shape[axis]
    if not block_size:
        return b.reshape(b.conform(parameter, [extent]), [extent, *[ONE] * (data.rank - 1 - axis)])
    count = b.simplify(tir.op.ceildiv(extent, block_size))
    blocks = divide(b, positions(b, extent), b.scalar(block_size, INT64))
    return b.call(op.take, b.conform(parameter, replaced(data.shape, axis, count)), blocks, axis)


def _per_axis(b: Builder, parameter: Value, data: Value, axis: int) -> Value:
    if size(parameter.shape) == 1:
        return b.reshape(parameter, [])
    return b.conform(parameter, [data.shape[data.axis(axis)]])


def _rounded(b: Builder, real: Value, zero_point: Value) -> Value:
    """The nearest integers, ties to even, moved by the zero point and held to its type."""
    formula = partial(saturated, dtype=zero_point.dtype)
    return b.map("quantize", formula, real, zero_point, dtype=zero_point.dtype)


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
    dtype = read_dtype(output_dtype) if output_dtype else zero_point.dtype if zero_point else _UINT8
    zero = zero_point or b.scalar(0, dtype)
    if zero.dtype != dtype or not dtype.is_int:
        raise BadTypeError(f"cannot quantise to {dtype} with a zero point of {zero.dtype}")
    real = read_dtype(precision) if precision else scale.dtype if scale.dtype.is_float else FLOAT32
    if real is FLOAT32 and not block_size:
        scale, zero = (_per_axis(b, x, data, axis) for x in (b.cast(scale, real), zero))
        return b.call(op.quantize, b.cast(data, real), scale, zero, axis, dtype)
    scale, zero = (_aligned(b, x, data, axis, block_size) for x in (b.cast(scale, real), zero))
    return _rounded(b, divide(b, b.cast(data, real), scale), zero)


def _centred(b: Builder, data: Value, zero_point: Value | None) -> Value:
    return b.elementwise(center, None, data, zero_point or b.scalar(0, data.dtype))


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
    dtype = read_dtype(output_dtype) if output_dtype else scale.dtype
    zero = zero_point or b.scalar(0, data.dtype)
    if block_size and size(scale.shape) != 1:
        return b.call(dequantize_blocks, data, scale, zero, data.axis(axis), dtype, block_size)
    scale, zero = (_per_axis(b, x, data, axis) for x in (scale, zero))
    return b.call(op.dequantize, data, scale, zero, axis, dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, data: Value) -> list[Value]:
    def step(low: PrimExpr, high: PrimExpr) -> PrimExpr:
        return Select(high == low, tir.const(1, low.dtype), (high - low) / 255)

    over, zero = Over(b, range(data.rank), keepdims=False), b.scalar(0, data.dtype)
    low = b.call(op.minimum, over(op.min, data), zero)
    scale = b.map("step", step, low, b.call(op.maximum, over(op.max, data), zero))
    zero_point = _rounded(b, b.call(op.negative, divide(b, low, scale)), b.scalar(0, _UINT8))
    return [quantize(b, data, scale, zero_point), scale, zero_point]


def _per_row(b: Builder, parameter: Value | None, matrix: Value) -> Value | None:
    """A vector has an element for each row. Anything else broadcasts as it is."""
    if parameter is None or parameter.rank != 1:
        return parameter
    return _aligned(b, parameter, matrix, -2)


@converts("MatMulInteger")
def integer_matmul(
    b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    return matmul(b, _centred(b, x, _per_row(b, x_zero, x)), _centred(b, y, y_zero))


def _requantized(b: Builder, sums: Value, x: Value, y: Value, scale: Value, zero: Value) -> Value:
    """Sums in units of `x` times `y`, in units of `scale`."""
    x, y, scale = (b.precise(factor) for factor in (x, y, scale))
    factor = divide(b, multiply(b, x, y), scale)
    return _rounded(b, multiply(b, b.cast(sums, factor.dtype), factor), zero)


@converts("QLinearMatMul")
def quantized_matmul(b: Builder, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    sums = integer_matmul(b, x, y, x_zero, y_zero)
    rows = [_per_row(b, each, sums) or each for each in (x_scale, scale, zero)]
    return _requantized(b, sums, rows[0], y_scale, *rows[1:])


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
    image = _centred(b, data, data_zero and b.single(data_zero, "the input's zero point"))
    filters = _centred(b, weight, weight_zero and _aligned(b, weight_zero, weight, 0))
    return conv(b, image, filters, bias, auto_pad, dilations, group, kernel_shape, pads, strides)


@converts("QLinearConv")
def quantized_conv(
    b: Builder,
    *inputs: Value,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    window = auto_pad, dilations, group, kernel_shape, pads, strides
    sums = integer_conv(b, x, w, x_zero, w_zero, bias[0] if bias else None, *window)
    per_filter = (_aligned(b, each, sums, 1) for each in (x_scale, w_scale, scale, zero))
    return _requantized(b, sums, *per_filter)
