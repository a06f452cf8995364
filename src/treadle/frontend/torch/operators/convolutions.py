"""Convolutions and pools. Each may be given one image in place of a batch."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import te, tir
from treadle.frontend.building import convolutions, pools
from treadle.frontend.building.arithmetic import divide
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.statistics import Over
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.building.windows import Window
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.shapes import extents, with_rank
from treadle.frontend.torch.registry import Ints, Size, converts
from treadle.relax import op
from treadle.te.topi.shapes import Index, is_constant, replaced, size
from treadle.tir import PrimExpr

_ADAPTIVE = op.nn.adaptive_avg_pool1d, op.nn.adaptive_avg_pool2d, op.nn.adaptive_avg_pool3d


def _each(values: Ints | int, axes: int) -> list[int]:
    """One number may stand for all the axes."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * axes if len(listed) == 1 else listed


def _like(b: Builder, result: Value, x: Value) -> Value:
    """Without the axis of the batch, if `x` came without."""
    return b.reshape(result, result.shape[result.rank - x.rank :])


@converts("convolution")
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
    extra: Ints,
    groups: int,
) -> Value:
    axes, operands = weight.rank - 2, (b, with_rank(b, x, weight.rank), weight, bias)
    gaps, steps, pads = _each(dilation, axes), _each(stride, axes), _each(padding, axes) * 2
    if is_transposed:
        result = convolutions.conv_transpose(
            *operands, "NOTSET", gaps, groups, None, _each(extra, axes), None, pads, steps
        )
    else:
        result = convolutions.conv(*operands, "NOTSET", gaps, groups, None, pads, steps)
    return _like(b, result, x)


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Sequence[Size] | str,
    dilation: Ints,
    groups: int,
) -> Value:
    if padding == "same":
        gaps, batch = _each(dilation, weight.rank - 2), with_rank(b, x, weight.rank)
        return _like(b, convolutions.conv(b, batch, weight, bias, "SAME_UPPER", gaps, groups), x)
    given = [0] if isinstance(padding, str) else padding
    widths = fixed(list(map(tir.index, given)), "the padding")
    return convolution(b, x, weight, bias, stride, widths, dilation, False, [0], groups)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    return convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


@converts("col2im")
def columns_to_image(
    b: Builder, x: Value, image: Sequence[Size], block: Ints, gaps: Ints, padding: Ints, step: Ints
) -> Value:
    whole, patch = (Value.tracked(extents(b, sizes)) for sizes in (image, _each(block, 2)))
    window = _each(gaps, 2), _each(padding, 2) * 2, _each(step, 2)
    result = convolutions.columns_to_image(b, with_rank(b, x, 3), whole, patch, *window)
    return b.reshape(result, result.shape[3 - x.rank :])


def _pools(axes: int) -> None:
    @converts(f"max_pool{axes}d_with_indices")
    def with_indices(
        b: Builder, x: Value, sizes: Ints, stride: Ints, padding: Ints, gaps: Ints, ceils: bool
    ) -> list[Value]:
        batch, sides = with_rank(b, x, axes + 2), _each(sizes, axes)
        pads, steps = _each(padding, axes) * 2, _each(stride or sizes, axes)
        peaks, *places = pools.max_pool(
            b, batch, sides, "NOTSET", ceils, _each(gaps, axes), pads, strides=steps
        )
        # PyTorch counts from the start of each plane, not of the tensor.
        places = [b.call(op.floor_mod, at, as_tensor(b, size(x.shape[-axes:]))) for at in places]
        return [_like(b, result, x) for result in (peaks, *places)]

    @converts(f"max_pool{axes}d")
    def max_pool(
        b: Builder, x: Value, sizes: Ints, stride: Ints, padding: Ints, gaps: Ints, ceils: bool
    ) -> Value:
        return with_indices(b, x, sizes, stride, padding, gaps, ceils)[0]

    @converts(f"avg_pool{axes}d")
    def average_pool(
        b: Builder,
        x: Value,
        sizes: Ints,
        stride: Ints,
        padding: Ints,
        ceils: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Value:
        batch, sides = with_rank(b, x, axes + 2), _each(sizes, axes)
        pads, steps = _each(padding, axes) * 2, _each(stride or sizes, axes)
        if divisor is not None:
            window = Window.over(b, batch, sides, steps, None, pads, "NOTSET", ceils)
            total = pools.sum_pool(b, b.precise(batch), window)
            return _like(b, divide(b, total, b.scalar(divisor, total.dtype)), x)
        options = "NOTSET", ceils, counts_padding, None, pads, steps
        return _like(b, pools.average_pool(b, batch, sides, *options), x)  # type: ignore[arg-type]

    @converts(f"adaptive_avg_pool{axes}d" + f" _adaptive_avg_pool{axes}d" * (axes > 1))
    def adaptive_average(b: Builder, x: Value, sizes: Sequence[Size]) -> Value:
        wanted = extents(b, sizes) * (axes // len(sizes))
        if all(is_constant(extent, 1) for extent in wanted):
            return Over(b, range(x.rank - axes, x.rank))(op.mean, x)
        counts = fixed(wanted, "the size of the result")
        return _like(b, b.call(_ADAPTIVE[axes - 1], with_rank(b, x, axes + 2), counts), x)

    @converts(f"adaptive_max_pool{axes}d")
    def adaptive_max(b: Builder, x: Value, sizes: Ints) -> list[Value]:
        for axis, count in enumerate(_each(sizes, axes), x.rank - axes):
            x = b.kernel(_adaptive_max, x, axis, count)
        return [x]


def _adaptive_max(x: te.Tensor, axis: int, count: int) -> te.Tensor:
    extent = x.shape[axis]

    def element(i: Index) -> PrimExpr:
        first, end = i[axis] * extent // count, tir.op.ceildiv((i[axis] + 1) * extent, count)
        tap = te.reduce_axis((0, tir.op.ceildiv(extent, count) + 1), "tap")
        at = tir.op.minimum(first + tap.var, end - 1)
        return te.max(x(*replaced(i, axis, at)), tap)  # type: ignore[no-any-return]

    return te.tabulate(replaced(x.shape, axis, tir.index(count)), element, "adaptive_max")


for _axes in (1, 2, 3):
    _pools(_axes)
