"""The exact product of 8-bit data and 8-bit weights, by the processor's dot products.

Those multiply the bytes as they are. What the zero points take away is corrected in the epilogue:

    sum((x - x0) * (w - w0)) = sum(x * w) - x0 * sum(w - w0) - w0 * sum(x)
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from treadle.algorithms.quantized.layer import Layer, in_blocks
from treadle.algorithms.quantized.operands import Array, Part, Quantized, Weights
from treadle.algorithms.quantized.products import IntegerProduct, as_words, padded_conv
from treadle.dtype import FLOAT32, INT32, DataType
from treadle.kernels.microkernels import microkernels_of
from treadle.passes.peephole import Graph, dtype_of, extents, scalar
from treadle.passes.rules.identities import lengthened, reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, ShapeExpr
from treadle.target import Cpu
from treadle.te.topi.nn.window import SPATIAL
from treadle.tir.dots import Dot

_BYTES = DataType("uint8"), DataType("int8")
_EXACT_FLOATS = 2**24
"""A float32 holds every integer up to this."""
_MOST_REPEATED = 0.2
"""Of the depth. With more to repeat, 16-bit data are faster."""


def _bytes_for(cpu: Cpu) -> DataType:
    """Those that the processor wants as data."""
    return _BYTES[microkernels_of(cpu, of_words=True).bytes_dot is Dot.S8_S8]


def _flipped(steps: Expr, dtype: DataType) -> Expr:
    """Bytes of the other kind, which are 128 more or less."""
    sign = np.uint8(0x80).view(dtype.numpy)
    if isinstance(steps, Constant):
        return const(steps.data.array.view(dtype.numpy) ^ sign)
    return op.bitwise_xor(op.astype(steps, dtype), const(sign))


def with_wanted_sign(cpu: Cpu, graph: Graph, call: Call) -> Expr | None:
    """Every `dequantize` of a tensor takes the same bytes, so its producer writes only those."""
    (steps, scale, zero), wanted = call.args, _bytes_for(cpu)
    is_other = dtype_of(steps) in set(_BYTES) - {wanted} and dtype_of(zero) is dtype_of(steps)
    if not (is_other and isinstance(graph.definition(steps), Call)):
        return None
    return call.replace(args=[_flipped(steps, wanted), scale, _flipped(zero, wanted)])


def integer_layer(layer: Layer, data: Quantized) -> Expr | None:
    if not _is_exact(layer, data):
        return None
    weights, dtype = layer.weights, dtype_of(layer.call)
    zero = data.zero.expr if data.zero.varies else reshaped(data.zero.source, [])
    sums = (_depthwise_sums if layer.is_depthwise else _centered_sums)(layer, data, zero)
    if data.scale is None or weights.scale is None:
        return op.astype(sums, INT32) if layer.is_depthwise else sums
    scale = data.scale.expr if data.scale.varies else reshaped(data.scale.source, [])
    unit = op.multiply(op.astype(scale, FLOAT32), const(weights.scale.ravel(), FLOAT32))
    real = op.multiply(sums if layer.is_depthwise else op.astype(sums, FLOAT32), unit)
    return real if dtype is FLOAT32 else op.astype(real, dtype)


def _is_exact(layer: Layer, data: Quantized) -> bool:
    """Whether the result is a sum of products of bytes, which fits its type, times a scale."""
    weights, given = layer.weights, dtype_of(data.steps.source)
    summed = set(range(len(data.steps.shape))[0 if layer.conv else -1 :])
    if weights.block or data.blocks or data.varies & summed or given not in _BYTES:
        return False
    if not (_is_byte(data.zero, given) and weights.has_zero_in_range):
        return False
    largest = weights.steps[0].size * 255**2
    if layer.is_depthwise and largest > _EXACT_FLOATS:
        return False
    if data.scale is None:  # an int32 result may wrap around
        return weights.scale is None and dtype_of(layer.call) is INT32
    return weights.scale is not None and largest <= INT32.limits[1]


def _is_byte(zero: Part, dtype: DataType) -> bool:
    """Whether a zero point is an integer that this type holds."""
    if (array := zero.array) is None or not dtype_of(zero.source).is_int:
        return dtype_of(zero.source) is dtype
    return bool(((dtype.limits[0] <= array) & (array <= dtype.limits[1])).all())


def _image(layer: Layer, data: Quantized) -> Expr:
    """The data's bytes, which a convolution pads with their zero point."""
    steps = data.steps.expr
    if not (layer.conv and any(layer.conv.padding)):
        return steps
    if (zero := scalar(data.zero.source)) is not None:
        return layer.padded(steps, [0], int(zero))
    mask = reshaped(data.zero.source, [])
    return op.bitwise_xor(layer.padded(op.bitwise_xor(steps, mask), [0]), mask)


def _depthwise_sums(layer: Layer, data: Quantized, zero: Expr) -> Expr:
    """As floats, which hold so short a sum exactly, and multiply faster than integers."""
    assert layer.conv is not None
    weights = _signed(layer.weights)
    steps = weights.steps - weights.zero.astype(np.int16) if weights.zero.any() else weights.steps
    conv = layer.conv.replace(kernel_layout=f"{SPATIAL[layer.conv.rank]}IO", out_dtype=FLOAT32)
    filters = const(np.moveaxis(steps, 0, -1))
    if (filler := scalar(data.zero.source)) is None:
        sums = conv.replace(padding=[0])(_image(layer, data), filters)
    else:
        sums = padded_conv(data.steps.expr, filters, conv, int(filler))
    totals = const(steps.reshape(len(steps), -1).sum(1), FLOAT32)
    return op.subtract(sums, op.multiply(op.astype(zero, FLOAT32), totals))


def _centered_sums(layer: Layer, data: Quantized, zero: Expr) -> Expr:
    image, wanted = layer.graph.bound(_image(layer, data)), _bytes_for(layer.cpu)
    zero = op.astype(zero, INT32)
    if dtype_of(image) is not wanted:
        image = layer.graph.bound(_flipped(image, wanted))
        zero = op.add(zero, const(-128 if wanted.is_signed else 128, INT32))
    weights = _signed(layer.weights)
    steps, columns = weights.steps, len(weights.steps)
    own = np.broadcast_to(weights.zero.ravel(), columns)
    totals = steps.reshape(columns, -1).sum(1, np.int64) - own * steps[0].size
    sums = op.subtract(_sums(layer, image, steps), op.multiply(zero, const(totals, INT32)))
    if not own.any():
        return sums
    rows = _sums(layer, image, np.ones((layer.groups, *steps.shape[1:]), np.int8))
    if layer.groups > 1:
        rows = op.repeat(rows, columns // layer.groups, -1)
    return op.subtract(sums, op.multiply(rows, const(own, INT32)))


def _signed(weights: Weights) -> Weights:
    """In signed bytes, and with no zero point if those can do without."""
    weights = weights.in_bytes(np.int8)
    if weights.zero.any():
        axes = tuple(range(1, weights.steps.ndim))
        low, high = (f(weights.steps, axes, keepdims=True) - weights.zero for f in (np.min, np.max))
        if low.min() >= -128 and high.max() <= 127:
            steps = weights.steps - weights.zero.astype(np.int8)
            return replace(weights, steps=steps, zero=np.zeros_like(weights.zero))
    return weights


def _sums(layer: Layer, image: Expr, steps: Array) -> Expr:
    *pixels, _ = extents(image)
    dot, packing = microkernels_of(layer.cpu, of_words=True).bytes_dot, 1
    assert dot is not None
    if dot is Dot.PAIRS and len(unsafe := _unsafe_pairs(steps)):
        if layer.groups == 1 and 2 * len(unsafe) <= _MOST_REPEATED * layer.depth:
            image, steps = _with_pairs_parted(image, steps, unsafe)
        else:
            dot, packing = Dot.S16_S8, 2
    words = in_blocks(steps, 4)
    if short := -steps.shape[-1] % 4:
        image = lengthened(image, len(pixels) + 1, short)
    if dot is Dot.S16_S8:  # which takes the high bytes, and after a shift the low ones
        image, words = op.astype(image, "int16"), np.ascontiguousarray(words[..., [2, 0, 3, 1]])
    data = as_words(image, ShapeExpr([*pixels, layer.groups, words.shape[-2] * packing]))
    elements = words.view(np.int32).swapaxes(-1, -2)
    return layer.product(IntegerProduct, data, elements, dot=dot.value, packing=packing)


def _unsafe_pairs(steps: Array) -> Array:
    """The pairs of the depth whose products with unsigned bytes might not fit 16 bits."""
    pairs = in_blocks(steps, 2)
    sums = np.abs(pairs[..., 0].astype(np.int16) + pairs[..., 1])
    return np.flatnonzero(sums.reshape(-1, sums.shape[-1]).max(0) > 128)


def _with_pairs_parted(image: Expr, steps: Array, pairs: Array) -> tuple[Expr, Array]:
    """The second term of each of these pairs moves to the end of the depth, beside a zero."""
    seconds = 2 * pairs + 1
    moved = np.zeros((*steps.shape[:-1], 2 * len(pairs)), np.int8)
    moved[..., 1::2] = steps[..., seconds]
    parted = np.concatenate([steps, moved], -1)
    parted[..., seconds] = 0
    return op.concat([image, op.take(image, const(seconds.repeat(2)), -1)], -1), parted
