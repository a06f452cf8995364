"""Operators that slide a window over an image: convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.onnx.builder import Builder, Value, is_static
from treadle.frontend.onnx.operators.elementwise import add
from treadle.frontend.onnx.operators.reductions import per_channel
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.te.topi.shapes import shown
from treadle.tir import IntImm

_Ints = Sequence[int] | None

# Relax's operators, by the rank of the image.
_CONV = {3: op.nn.conv1d, 4: op.nn.conv2d, 5: op.nn.conv3d}
_MAX_POOL = {3: op.nn.max_pool1d, 4: op.nn.max_pool2d, 5: op.nn.max_pool3d}
_AVERAGE_POOL = {3: op.nn.avg_pool1d, 4: op.nn.avg_pool2d, 5: op.nn.avg_pool3d}


def _per_axis(values: _Ints, name: str, least: int, count: int) -> list[int]:
    """An attribute that has `count` values, none below `least`, which is also their default."""
    if values is not None and (len(values) != count or min(values) < least):
        raise BadValueError(f"`{name}` must be {count} integers of {least} or more, not {values}")
    return [least] * count if values is None else list(values)


def _window(
    b: Builder,
    data: Value,
    kernel_shape: Sequence[int],
    strides: _Ints,
    dilations: _Ints,
    pads: _Ints,
    auto_pad: str,
    ceil_mode: int = 0,
) -> dict[str, Any]:
    """Check how a window moves, and give that as the attributes of a Relax operator."""
    if data.rank not in _CONV:
        raise UnsupportedError(f"an image has 1 to 3 spatial axes, unlike {shown(data.shape)}")
    axes = data.rank - 2
    steps = _per_axis(strides, "strides", 1, axes)
    gaps = _per_axis(dilations, "dilations", 1, axes)
    padding = _per_axis(pads, "pads", 0, 2 * axes)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise BadValueError(f"{auto_pad!r} is no value of `auto_pad`")
    if auto_pad != "NOTSET" and any(padding):
        raise BadValueError("give either `pads` or `auto_pad`, not both")
    for axis, size in enumerate(_per_axis(kernel_shape, "kernel_shape", 1, axes)):
        extent, step, reach = data.shape[2 + axis], steps[axis], (size - 1) * gaps[axis] + 1
        if auto_pad.startswith("SAME"):
            lacking = b.simplify(reach - 1 - (extent - 1) % step)
            if not isinstance(lacking, IntImm):
                raise UnsupportedError(
                    f"`auto_pad` with a stride needs a fixed size, not {shown(extent)}"
                )
            total = max(lacking.value, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            padding[axis::axes] = before, total - before
        overhang = step - 1 if ceil_mode else 0
        room = extent + sum(padding[axis::axes]) + overhang - reach
        b.nonnegative(room, "the padded extent less the window's")
    return {"strides": steps, "padding": padding, "dilation": gaps}


@converts("Conv")
def conv(
    b: Builder,
    data: Value,
    weight: Value,
    bias: Value | None = None,
    auto_pad: str = "NOTSET",
    dilations: _Ints = None,
    group: int = 1,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Value:
    if not is_static(weight.shape):
        raise UnsupportedError(f"the weight must have a fixed shape, not {shown(weight.shape)}")
    kernel = [extent.value for extent in weight.shape[2:] if isinstance(extent, IntImm)]
    if kernel_shape not in (None, kernel):
        raise BadValueError(f"`kernel_shape` is {kernel_shape}, but the weight's is {kernel}")
    window = _window(b, data, kernel, strides, dilations, pads, auto_pad)
    data = b.conform(data, [data.shape[0], weight.shape[1] * group, *data.shape[2:]])
    result = b.call(_CONV[data.rank], data, weight, groups=group, **window)
    return result if bias is None else add(b, result, per_channel(b, bias, result))


@converts("MaxPool")
def max_pool(
    b: Builder,
    data: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Ints = None,
    pads: _Ints = None,
    storage_order: int = 0,
    strides: _Ints = None,
) -> Value:
    """`storage_order` concerns only the second output, the indices, which is refused."""
    window = _window(b, data, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return b.call(_MAX_POOL[data.rank], data, kernel_shape, ceil_mode=bool(ceil_mode), **window)


@converts("AveragePool")
def average_pool(
    b: Builder,
    data: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Value:
    window = _window(b, data, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    window |= {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return b.call(_AVERAGE_POOL[data.rank], data, kernel_shape, **window)


@converts("GlobalAveragePool")
def global_average_pool(b: Builder, data: Value) -> Value:
    return b.call(op.mean, data, list(range(data.axis(2), data.rank)), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(b: Builder, data: Value) -> Value:
    return b.call(op.max, data, list(range(data.axis(2), data.rank)), keepdims=True)
