"""The normalisations. Their `native_` forms give the mean and the inverse deviation as well."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.errors import UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.statistics import (
    affine,
    in_groups,
    inverse_deviation,
    moments,
    normalized_by,
    per_channel,
    standardized,
)
from treadle.frontend.building.values import Value
from treadle.frontend.torch.registry import Size, converts
from treadle.relax import op
from treadle.te.topi.shapes import Shape, size


def _parameters(b: Builder, x: Value, shape: Shape, *given: Value | None) -> list[Value]:
    """A scale and a shift, each of which may be omitted."""
    pairs = zip(given, (1, 0), strict=False)
    return [b.stretch(b.cast(v or b.scalar(n, x.dtype), x.dtype), shape) for v, n in pairs]


def _statistics(b: Builder, x: Value, first: int, epsilon: float) -> list[Value]:
    if not any(b.outputs[1:]):
        return []
    mean, variance = moments(b, x, range(first, x.rank))
    return [mean, inverse_deviation(b, variance, epsilon)]


@converts("layer_norm")
def layer_norm(
    b: Builder,
    x: Value,
    row: Sequence[Size],
    scale: Value | None,
    shift: Value | None,
    epsilon: float,
) -> Value:
    x, first = b.precise(x) if scale and scale.dtype != x.dtype else x, x.rank - len(row)
    parameters = _parameters(b, x, x.shape[first:], scale, shift)
    return b.call(op.nn.layer_norm, x, *parameters, list(range(first, x.rank)), epsilon)


@converts("native_layer_norm")
def native_layer_norm(
    b: Builder,
    x: Value,
    row: Sequence[Size],
    scale: Value | None,
    shift: Value | None,
    epsilon: float,
) -> list[Value]:
    result = layer_norm(b, x, row, scale, shift, epsilon)
    return [result, *_statistics(b, x, x.rank - len(row), epsilon)]


@converts("rms_norm")
def rms_norm(
    b: Builder, x: Value, row: Sequence[Size], scale: Value | None, epsilon: float | None
) -> Value:
    x, first = b.precise(x), x.rank - len(row)
    epsilon = float(x.dtype.finfo.eps) if epsilon is None else epsilon
    parameters = _parameters(b, x, x.shape[first:], scale)
    return b.call(op.nn.rms_norm, x, *parameters, list(range(first, x.rank)), epsilon)


@converts("group_norm")
def group_norm(
    b: Builder, x: Value, groups: int, scale: Value | None, shift: Value | None, epsilon: float
) -> Value:
    normal = b.reshape(in_groups(b, x, groups, epsilon), x.shape)
    return affine(b, normal, *_parameters(b, normal, x.shape[1:2], scale, shift))


@converts("native_group_norm")
def native_group_norm(
    b: Builder,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    epsilon: float,
) -> list[Value]:
    result, grid = group_norm(b, x, groups, scale, shift, epsilon), [x.shape[0], tir.index(groups)]
    rows = b.reshape(x, [*grid, b.simplify(size(x.shape[1:]) // groups)])
    return [result, *(b.reshape(value, grid) for value in _statistics(b, rows, 2, epsilon))]


@converts("_native_batch_norm_legit native_batch_norm")
def native_batch_norm(
    b: Builder,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value | None,
    variance: Value | None,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    _refuse_updates(is_training, mean)
    x = b.precise(x)
    if mean is None or variance is None:
        mean, variance = (
            b.reshape(moment, x.shape[1:2]) for moment in moments(b, x, [0, *range(2, x.rank)])
        )
    given = *_parameters(b, x, x.shape[1:2], scale, shift), mean, variance
    gain, bias, centre, spread = (per_channel(b, b.cast(v, x.dtype), x) for v in given)
    result = normalized_by(b, x, gain, bias, centre, spread, epsilon)
    return [result, mean, inverse_deviation(b, variance, epsilon)] if is_training else [result]


def _refuse_updates(is_training: bool, running: Value | None) -> None:
    if is_training and running is not None:
        raise UnsupportedError("it would update its statistics: call the model's `eval()` first")


converts("batch_norm")(lambda b, *arguments: native_batch_norm(b, *arguments)[0])
converts("_native_batch_norm_legit_no_training")(
    lambda b, x, scale, shift, mean, variance, *rest: native_batch_norm(
        b, x, scale, shift, mean, variance, False, *rest
    )
)
converts("_native_batch_norm_legit.no_stats")(
    lambda b, x, scale, shift, *rest: native_batch_norm(b, x, scale, shift, None, None, *rest)
)


@converts("instance_norm")
def instance_norm(
    b: Builder,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value | None,
    variance: Value | None,
    measures: bool,
    momentum: float,
    epsilon: float,
) -> Value:
    if not measures:
        return native_batch_norm(b, x, scale, shift, mean, variance, False, momentum, epsilon)[0]
    _refuse_updates(measures, mean)
    normal = standardized(b, b.precise(x), 2, epsilon)
    return affine(b, normal, *_parameters(b, normal, x.shape[1:2], scale, shift))
