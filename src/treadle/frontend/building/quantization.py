"""Linear quantisation, in the forms that keep integers as integers until a kernel is chosen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from treadle import te, tir
from treadle.dtype import FLOAT32, INT64, DataType
from treadle.errors import BadValueError
from treadle.frontend.building.arithmetic import divide
from treadle.frontend.building.arrangement import positions
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.relax import op
from treadle.relax.op import qdq
from treadle.te.topi.nn.quantization import saturated
from treadle.te.topi.shapes import ONE, Index, is_constant, replaced, shown, size
from treadle.tir import PrimExpr

UINT8 = DataType("uint8")


def finite(scale: Value) -> Value:
    """A scale, which is refused if it is a constant with a NaN or an infinity."""
    if (array := scale.array) is not None and not (is_finite := np.isfinite(array)).all():
        raise BadValueError(f"a scale must be finite, but one is {array[~is_finite].flat[0]}")
    return scale


def is_single(parameter: Value) -> bool:
    return is_constant(size(parameter.shape), 1)


def per_axis(b: Builder, parameter: Value, data: Value, axis: int) -> Value:
    """A scale or a zero point as a scalar, or as a vector that runs along an axis of the data."""
    if is_single(parameter):
        return b.reshape(parameter, [])
    extent = data.shape[data.axis(axis)]
    try:
        return b.conform(parameter, [extent])
    except BadValueError:
        raise BadValueError(
            f"a scale or a zero point for axis {axis} of {shown(data.shape)} must have one element "
            f"or the shape {shown([extent])}, not {shown(parameter.shape)}"
        ) from None


def per_block(b: Builder, parameter: Value, data: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point with the data's shape, and one position for each block."""
    if block_size < 1:
        raise BadValueError(f"`block_size` must be positive, not {block_size}")
    count = b.simplify(tir.op.ceildiv(data.shape[data.axis(axis)], block_size))
    shape = replaced(data.shape, data.axis(axis), count)
    if is_single(parameter):
        return b.expand(b.reshape(parameter, []), shape)
    try:
        return b.conform(parameter, shape)
    except BadValueError:
        raise BadValueError(
            f"a scale or a zero point for blocks of {block_size} on axis {axis} of "
            f"{shown(data.shape)} must have the shape {shown(shape)}, not {shown(parameter.shape)}"
        ) from None


def aligned(b: Builder, parameter: Value, data: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for the whole tensor, an axis or blocks of one, to broadcast."""
    if is_single(parameter):
        return b.reshape(parameter, [])
    axis = data.axis(axis)
    extent = data.shape[axis]
    if not block_size:
        vector = per_axis(b, parameter, data, axis)
        return b.reshape(vector, [extent, *[ONE] * (data.rank - 1 - axis)])
    return spread(b, per_block(b, parameter, data, axis, block_size), axis, extent, block_size)


def spread(b: Builder, table: Value, axis: int, extent: PrimExpr, block_size: int) -> Value:
    """With each block's entry repeated along an axis, unless it broadcasts as it is."""
    if block_size == 1 or is_constant(table.shape[axis], 1):
        return table
    blocks = divide(b, positions(b, extent), b.scalar(block_size, INT64))
    return b.call(op.take, table, blocks, axis)


def quantize(b: Builder, data: Value, scale: Value, zero: Value, axis: int = -1) -> Value:
    """The result has the dtype of the zero point."""
    scale, zero = (per_axis(b, x, data, axis) for x in (finite(scale), zero))
    return b.call(op.quantize, data, scale, zero, axis, zero.dtype)


def rounded(b: Builder, real: Value, zero: Value, dtype: DataType) -> Value:
    """The nearest integers, ties to even, moved by a zero point that broadcasts, and saturated."""
    zero = b.broadcastable(zero, real.shape)
    axes = [a for a, n in enumerate(zero.shape, real.rank - zero.rank) if not is_constant(n, 1)]
    if len(axes) > 1:
        return b.map("quantize", partial(saturated, dtype=dtype), real, zero, dtype=dtype)
    vector = b.reshape(zero, [size(zero.shape)] if axes else [])
    return b.call(op.quantize, real, b.scalar(1, FLOAT32), vector, max(axes, default=-1), dtype)


def _in_bytes(steps: Value) -> Value:
    """Constant integers of under 8 bits, which have a byte each anyway, in NumPy's own types."""
    if steps.dtype.bits >= 8 or (array := steps.array) is None:
        return steps
    return steps.holding(array.astype("int8" if steps.dtype.is_signed else "uint8"))


def dequantize(
    b: Builder,
    data: Value,
    scale: Value,
    zero: Value | None,
    axis: int = -1,
    dtype: DataType | None = None,
    block_size: int = 0,
    allows_rounding: bool = False,
) -> Value:
    """The result has the dtype of the scale, unless one is given."""
    data, dtype = _in_bytes(data), dtype or scale.dtype
    scale, zero = finite(scale), _in_bytes(zero or b.scalar(0, data.dtype))
    if not block_size or (is_single(scale) and is_single(zero) and not allows_rounding):
        scale, zero = (per_axis(b, x, data, axis) for x in (scale, zero))
        return b.call(op.dequantize, data, scale, zero, axis, dtype)
    blocks = data, axis, block_size
    zero = b.reshape(zero, []) if is_single(zero) else per_block(b, zero, *blocks)
    options = data.axis(axis), dtype, block_size, allows_rounding
    return b.call(qdq.dequantize_blocks, data, per_block(b, scale, *blocks), zero, *options)


def center(b: Builder, data: Value, zero: Value | None = None) -> Value:
    """`data - zero` as int32, for an exact product or convolution."""
    zero = b.broadcastable(zero, data.shape) if zero else b.scalar(0, data.dtype)
    return b.call(qdq.center, data, zero)


Chooser = Callable[[PrimExpr, PrimExpr], Sequence[PrimExpr]]


def choose_parameters(b: Builder, data: Value, axes: Sequence[int], choose: Chooser) -> list[Value]:
    """The scales and zero points that follow from the least and greatest elements over some axes.

    `choose` sees that range in float32, widened to hold 0. If an element is NaN, so is an end.
    """

    def quantization_parameters(reach: te.Tensor) -> Sequence[te.Tensor]:
        def chosen(i: Index) -> Sequence[PrimExpr]:
            return choose(-reach(*i, 0), reach(*i, 1))

        scale = te.tabulate(reach.shape[:-1], lambda i: chosen(i)[0], "scale")
        return scale, te.tabulate(reach.shape[:-1], lambda i: chosen(i)[1], "zero_point")

    return b.kernels(quantization_parameters, b.call(qdq.quantization_range, data, list(axes)))
