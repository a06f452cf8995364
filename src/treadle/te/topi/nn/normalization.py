"""Softmax and the normalisations: a few reductions, then one pass that uses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import identity, mapped, precise
from treadle.te.topi.reduction import Reduced
from treadle.te.topi.shapes import Axes, Index
from treadle.tir import PrimExpr, index, math, op


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    row = Reduced(x.shape, axis)
    peak = row.by(reduction.max, lambda i: precise(x(*i)), "T_softmax_maxelem")
    weights = tabulate(
        x.shape, lambda i: math.exp(precise(x(*i)) - row.read(peak, i)), "T_softmax_exp"
    )
    total = row.by(reduction.sum, lambda i: weights(*i), "T_softmax_expsum")
    return tabulate(
        x.shape, lambda i: (weights(*i) / row.read(total, i)).astype(x.dtype), "T_softmax_norm"
    )


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    row = Reduced(x.shape, axis)
    peak = row.by(reduction.max, lambda i: precise(x(*i)), "log_softmax_max")

    def shifted(i: Index) -> PrimExpr:
        return precise(x(*i)) - row.read(peak, i)

    total = row.by(reduction.sum, lambda i: math.exp(shifted(i)), "log_softmax_sum")
    offset = mapped(total, math.log, "log_softmax_offset")
    return tabulate(
        x.shape, lambda i: (shifted(i) - row.read(offset, i)).astype(x.dtype), "log_softmax"
    )


def _normalized(
    x: Tensor,
    read: Callable[[Tensor, Index], PrimExpr],
    moments: tuple[Tensor | None, Tensor],
    epsilon: float,
    gamma: Tensor | None,
    beta: Tensor | None,
    axes: Sequence[int],
    name: str,
    checks: Sequence[shapes.Check] = (),
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, where the last two span `axes`.

    `read` gives the entry of a moment that applies to an element.
    """
    mean, variance = moments
    factor = mapped(variance, lambda v: math.rsqrt(precise(v) + epsilon), "inverse_deviation")
    spanned = [x.shape[axis] for axis in axes]
    for label, parameter in ("gamma", gamma), ("beta", beta):
        if parameter is not None:
            checks = [*checks, *shapes.require_shape(parameter.shape, spanned, label)]

    def element(i: Index) -> PrimExpr:
        at, value = [i[axis] for axis in axes], precise(x(*i))
        value = (value if mean is None else value - read(mean, i)) * read(factor, i)
        value = value if gamma is None else value * gamma(*at)
        return (value if beta is None else value + beta(*at)).astype(x.dtype)

    return tabulate(x.shape, element, name, checks)


def layer_norm(
    data: Tensor, gamma: Tensor | None, beta: Tensor | None, axis: Axes, epsilon: float = 1e-5
) -> Tensor:
    axes = shapes.normalize_axes(axis, data.ndim)
    over = Reduced(data.shape, axes)
    return _normalized(
        data, over.read, over.moments(data), epsilon, gamma, beta, axes, "layer_norm"
    )


def rms_norm(data: Tensor, weight: Tensor | None, axis: Axes, epsilon: float = 1e-5) -> Tensor:
    axes = shapes.normalize_axes(axis, data.ndim)
    over = Reduced(data.shape, axes)

    def squared(i: Index) -> PrimExpr:
        value = precise(data(*i))
        return value * value

    moments = None, over.mean(squared, "mean_square")
    return _normalized(data, over.read, moments, epsilon, weight, None, axes, "rms_norm")


def instance_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    channel_axis: int,
    axis: Sequence[int],
    epsilon: float = 1e-5,
) -> Tensor:
    channel, *axes = shapes.normalize_axes([channel_axis, *axis], data.ndim)
    over = Reduced(data.shape, axes)
    moments = over.moments(data)
    return _normalized(data, over.read, moments, epsilon, gamma, beta, [channel], "instance_norm")


def require_groups(channels: PrimExpr, num_groups: int) -> shapes.Checks:
    if num_groups < 1:
        raise BadValueError(f"`num_groups` must be positive, not {num_groups}")
    message = f"%d channels do not divide into {num_groups} groups"
    return shapes.require(channels % num_groups == 0, message, channels)


def group_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    num_groups: int,
    channel_axis: int,
    axes: Sequence[int],
    epsilon: float = 1e-5,
) -> Tensor:
    channel, *spatial = shapes.normalize_axes([channel_axis, *axes], data.ndim)
    checks = require_groups(data.shape[channel], num_groups)
    size = shapes.simplified(data.shape[channel] // num_groups)

    def grouped(i: Index) -> PrimExpr:
        return data(*i[:channel], i[channel] * size + i[channel + 1], *i[channel + 2 :])

    def read(moment: Tensor, i: Index) -> PrimExpr:
        group = i[channel] // op.maximum(size, 1)
        return over.read(moment, shapes.replaced(i, channel, group, shapes.ZERO))

    shape = shapes.replaced(data.shape, channel, index(num_groups), size)
    over = Reduced(shape, [channel + 1, *(axis + (axis > channel) for axis in spatial)])
    moments = over.moments(tabulate(shape, grouped, "groups", checks))
    return _normalized(data, read, moments, epsilon, gamma, beta, [channel], "group_norm")


def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    training: bool = False,
    momentum: float = 0.1,
) -> list[Tensor]:
    """The normalised data, and the two moving statistics, which training updates from the batch."""
    channel = shapes.normalize_axis(axis, data.ndim)
    over = Reduced(data.shape, shapes.without(range(data.ndim), [channel]))
    checks = shapes.require_shape(moving_mean.shape, over.shape, "moving_mean")
    checks += shapes.require_shape(moving_var.shape, over.shape, "moving_var")
    moving = moving_mean, moving_var
    moments = over.moments(data) if training else moving
    affine = gamma if scale else None, beta if center else None
    result = _normalized(
        data, over.read, moments, epsilon, *affine, [channel], "batch_norm", checks
    )

    def updated(old: Tensor, new: Tensor) -> Tensor:
        def element(i: Index) -> PrimExpr:
            return (old(*i) * (1 - momentum) + new(*i) * momentum).astype(old.dtype)

        return tabulate(old.shape, element, "moving", checks) if training else identity(old)

    return [result, *map(updated, moving, moments)]
