"""Convolutions: plain, transposed and deformable."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from treadle import te, tir
from treadle.dtype import INT64
from treadle.errors import BadValueError
from treadle.frontend.onnx.builder import Builder
from treadle.frontend.onnx.integers import extents
from treadle.frontend.onnx.operators.elementwise import add
from treadle.frontend.onnx.operators.normalizations import per_channel
from treadle.frontend.onnx.operators.products import matmul
from treadle.frontend.onnx.operators.shapes import quotient
from treadle.frontend.onnx.operators.slicing import padded
from treadle.frontend.onnx.operators.windows import (
    AutoPad,
    Ints,
    Window,
    by_rank,
    flat_position,
    per_axis,
    within,
)
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.values import Value, fixed, static
from treadle.relax import op
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import ONE, ZERO, Index, Shape, size
from treadle.tir import PrimExpr, math

_CONV = op.nn.conv1d, op.nn.conv2d, op.nn.conv3d
_TRANSPOSED = op.nn.conv1d_transpose, op.nn.conv2d_transpose, op.nn.conv3d_transpose


def _kernel(data: Value, weight: Value, kernel_shape: Ints) -> list[int]:
    kernel = fixed(weight.extents(data.rank, "the weight")[2:], "the weight's spatial extents")
    if kernel_shape not in (None, kernel):
        raise BadValueError(f"`kernel_shape` is {kernel_shape}, but the weight's is {kernel}")
    return kernel


def _biased(b: Builder, result: Value, bias: Value | None) -> Value:
    return result if bias is None else add(b, result, per_channel(b, bias, result))


@converts("Conv")
def conv(
    b: Builder,
    data: Value,
    weight: Value,
    bias: Value | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    build, kernel = by_rank(_CONV, data), _kernel(data, weight, kernel_shape)
    quotient(b, weight.shape[0], group, "the number of filters")
    data = b.conform(data, [data.shape[0], b.simplify(weight.shape[1] * group), *data.shape[2:]])
    window = Window.over(b, data, kernel, strides, dilations, pads, auto_pad)
    if not window.is_fixed:
        window, data = window.padded(b, data, 0)
    return _biased(b, b.call(build, data, weight, groups=group, **window.attributes), bias)


@converts("ConvTranspose")
def conv_transpose(
    b: Builder,
    data: Value,
    weight: Value,
    bias: Value | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    build, kernel = by_rank(_TRANSPOSED, data), _kernel(data, weight, kernel_shape)
    data, axes = b.conform(data, [data.shape[0], weight.shape[0], *data.shape[2:]]), len(kernel)
    steps, gaps = per_axis(strides, "strides", 1, axes), per_axis(dilations, "dilations", 1, axes)
    extra = per_axis(output_padding, "output_padding", 0, axes)
    cut: list[PrimExpr] = [tir.index(n) for n in per_axis(pads, "pads", 0, 2 * axes)]
    wanted = output_shape and per_axis(output_shape[-axes:], "output_shape", 0, axes)
    for axis, extent in enumerate(data.shape[2:] if wanted or auto_pad.startswith("SAME") else ()):
        whole = (extent - 1) * steps[axis] + extra[axis] + (kernel[axis] - 1) * gaps[axis] + 1
        total = whole - (wanted[axis] if wanted else extent * steps[axis])
        # A result that falls short of the shape asked for is made up at its end.
        less = tir.op.maximum(total, 0) // 2
        front = less if auto_pad == "SAME_UPPER" else tir.op.maximum(total, 0) - less
        cut[axis::axes] = b.simplify(front), b.simplify(total - front)
    cut[axes:] = [b.simplify(back - more) for back, more in zip(cut[axes:], extra, strict=True)]
    options = {"strides": steps, "dilation": gaps, "groups": group}
    if (widths := static(cut)) is not None and min(widths) >= 0:
        return _biased(b, b.call(build, data, weight, padding=widths, **options), bias)
    before, after = ([ZERO, ZERO, *(-n for n in side)] for side in (cut[:axes], cut[axes:]))
    full = b.call(build, data, weight, **options)
    return _biased(b, padded(b, full, before, after, b.scalar(0, data.dtype)), bias)


@converts("DeformConv")
def deform_conv(
    b: Builder,
    data: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Samples the columns that the windows see, and multiplies them by the weight."""
    kernel = _kernel(data, weight, kernel_shape)
    window = Window.over(b, data, kernel, strides, dilations, pads)
    batch, channels, taps = data.shape[0], weight.shape[1] * group, list(map(tir.index, kernel))
    data = b.conform(data, [batch, b.simplify(channels), *data.shape[2:]])
    quotient(b, channels, offset_group, "the number of channels")
    sets, places = tir.index(offset_group), window.counts

    def unflattened(value: Value, *inner: PrimExpr) -> Value:
        flat = b.conform(value, [batch, size([sets, *taps, *inner]), *places])
        return b.reshape(flat, [batch, sets, *taps, *inner, *places])

    scales = unflattened(mask) if mask else b.scalar(1, data.dtype)
    shifts = unflattened(offset, tir.index(len(kernel)))
    columns = b.kernel(_deformed, data, shifts, scales, window)
    filters = quotient(b, weight.shape[0], group, "the number of filters")
    groups, depth = tir.index(group), size(weight.shape[1:])
    product = matmul(
        b,
        b.reshape(weight, [groups, filters, depth]),
        b.reshape(columns, [batch, groups, depth, size(places)]),
    )
    return _biased(b, b.reshape(product, [batch, weight.shape[0], *places]), bias)


def _deformed(image: te.Tensor, shifts: te.Tensor, scales: te.Tensor, window: Window) -> te.Tensor:
    """As (batch, channel, *taps, *places)."""
    axes = len(window.sizes)

    def element(i: Index) -> PrimExpr:
        taps, place = i[2 : 2 + axes], i[2 + axes :]
        head = [i[0], i[1] // (image.shape[1] // shifts.shape[1]), *taps]
        centre = window.source(place, taps, window.before)
        point = [precise(shifts(*head, n, *place)) + at for n, at in enumerate(centre)]
        scale = scales(*head, *place) if scales.ndim else scales()
        return (_interpolated(image, i[:2], point) * scale).astype(image.dtype)

    shape = [*image.shape[:2], *shifts.shape[2 : 2 + axes], *shifts.shape[3 + axes :]]
    return te.tabulate(shape, element, "deformed")


def _interpolated(image: te.Tensor, plane: Index, point: Sequence[PrimExpr]) -> PrimExpr:
    """Linearly, between the pixels around a point. Those outside the image are zero."""
    zero = total = tir.const(0, point[0].dtype)
    for corner in itertools.product((0, 1), repeat=len(point)):
        pixel = [math.floor(x) + step for x, step in zip(point, corner, strict=True)]
        value = precise(image(*plane, *(at.astype(INT64) for at in pixel)))
        for x, at in zip(point, pixel, strict=True):
            value = value * (1 - math.abs(x - at))
        total = total + tir.op.if_then_else(within(pixel, image.shape[2:]), value, zero)
    return total


@converts("Col2Im")
def columns_to_image(
    b: Builder,
    data: Value,
    image_shape: Value,
    block_shape: Value,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    image, block = extents(b, image_shape, "the image"), extents(b, block_shape, "the block")
    if len(block) != (axes := len(image)):
        raise BadValueError(f"the image has {axes} axes, but the block has {len(block)}")
    steps, gaps = per_axis(strides, "strides", 1, axes), per_axis(dilations, "dilations", 1, axes)
    widths, counts = per_axis(pads, "pads", 0, 2 * axes), []
    for axis, (extent, side) in enumerate(zip(image, block, strict=True)):
        b.require(side > 0, "a block cannot be empty")
        room = extent + sum(widths[axis::axes]) - (side - 1) * gaps[axis] - 1
        counts.append(b.extent(room // steps[axis] + 1, "the number of blocks"))
    batch, depth, _ = data.extents(3, "the input")
    channels = b.extent(depth // tir.op.maximum(size(block), ONE))
    b.require_equal(depth, size([channels, *block]), "the extent of the input's second axis")
    b.require_equal(data.shape[2], size(counts), "the number of columns")

    def col2im(x: te.Tensor, shape: Shape, block: Shape, counts: Shape) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            over = [te.reduce_axis((0, side), "tap") for side in block]
            starts = [i[2 + n] + widths[n] - tap.var * gaps[n] for n, tap in enumerate(over)]
            place = [start // step for start, step in zip(starts, steps, strict=True)]
            on_step = (start % step == 0 for start, step in zip(starts, steps, strict=True))
            row = flat_position([i[1], *(tap.var for tap in over)], [shape[1], *block])
            value = precise(x(i[0], row, flat_position(place, counts)))
            is_read, zero = tir.op.all(within(place, counts), *on_step), tir.const(0, value.dtype)
            return te.sum(tir.op.if_then_else(is_read, value, zero), over)  # type: ignore[no-any-return]

        return te.tabulate(shape, element, "col2im")

    return b.cast(b.kernel(col2im, data, [batch, channels, *image], block, counts), data.dtype)
