"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import te, tir
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged, along_axis
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import outside_axes
from treadle.relax.op.inference import (
    extents,
    require_axes,
    require_float,
    require_rank,
    tensor,
)
from treadle.relax.op.nn.standardization import Standardized, affine_gradients, over_axes
from treadle.relax.op.term import Partials, Term
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.nn.normalization import require_groups


@node()
class AlongAxis(Operator):
    axis: int = -1

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    rearranged = along_axis
    factors = outside_axes

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_float(data, "data")
        require_axes(data, self.axis)
        return data


@node("relax.nn.softmax")
class Softmax(AlongAxis):
    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.softmax(data, self.axis)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return y * (g - (g * y).sum([self.axis], True))


@node("relax.nn.log_softmax")
class LogSoftmax(AlongAxis):
    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.log_softmax(data, self.axis)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return g - g.sum([self.axis], True) * y.exp()


def _parameters_fit(
    data: TensorStructInfo, axes: Sequence[int], **parameters: TensorStructInfo
) -> bool:
    """Check tensors that span `axes` of the data. Say whether no extent is left in doubt."""
    require_float(data, "data")
    require_axes(data, axes)
    shape = extents(data)
    spanned = None if shape is None else [shape[axis] for axis in axes]
    doubts = []
    for name, parameter in parameters.items():
        if parameter.dtype is not data.dtype:
            raise BadTypeError(f"`{name}` must have the dtype of {data}, but has {parameter}")
        require_rank(parameter, len(axes), name)
        if (own := extents(parameter)) is not None:
            spanned = list(own) if spanned is None else spanned
            doubts += shapes.require_shape(own, spanned, name)
    return not doubts


def _rank_only(x: TensorStructInfo) -> TensorStructInfo:
    return tensor(x.ndim, x.dtype, x)


@node("relax.nn.layer_norm")
class LayerNorm(Operator):
    """Standardise over `axes`; then multiply by `gamma` if `scale`, and add `beta` if `center`."""

    axes: Sequence[int]
    epsilon: float = 1e-5
    center: bool = True
    scale: bool = True

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.FOLLOW
    factors = outside_axes
    rearranged = over_axes

    def infer(
        self, data: TensorStructInfo, gamma: TensorStructInfo, beta: TensorStructInfo
    ) -> StructInfo:
        return (
            data if _parameters_fit(data, self.axes, gamma=gamma, beta=beta) else _rank_only(data)
        )

    def lower(self, data: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
        affine = gamma if self.scale else None, beta if self.center else None
        return topi.nn.layer_norm(data, *affine, self.axes, self.epsilon)

    def gradient(self, g: Term, y: Term, data: Term, gamma: Term, beta: Term) -> Partials:
        standard = Standardized(data, self.axes, self.epsilon)
        g, *affine = affine_gradients(self, g, standard.value, gamma, self.axes)
        return [standard.gradient(g), *affine]


@node("relax.nn.rms_norm")
class RmsNorm(Operator):
    """Divide by the root mean square over `axes`, and multiply by `weight`."""

    axes: Sequence[int] = (-1,)
    epsilon: float = 1e-5

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.FOLLOW
    factors = outside_axes
    rearranged = over_axes

    def infer(self, data: TensorStructInfo, weight: TensorStructInfo) -> StructInfo:
        return data if _parameters_fit(data, self.axes, weight=weight) else _rank_only(data)

    def lower(self, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        return topi.nn.rms_norm(data, weight, self.axes, self.epsilon)

    def gradient(self, g: Term, y: Term, data: Term, weight: Term) -> Partials:
        standard = Standardized(data, self.axes, self.epsilon, centred=False)
        g, for_weight, _ = affine_gradients(self, g, standard.value, weight, self.axes)
        return [standard.gradient(g), for_weight]


@node("relax.nn.batch_norm")
class BatchNorm(Operator):
    """Gives the normalised data, the moving mean and the moving variance.

    In training the batch's own statistics are used, and move the others by `momentum`.
    """

    axis: int
    epsilon: float = 1e-5
    center: bool = True
    scale: bool = True
    momentum: float = 0.1
    training: bool = True

    def infer(
        self,
        data: TensorStructInfo,
        gamma: TensorStructInfo,
        beta: TensorStructInfo,
        moving_mean: TensorStructInfo,
        moving_var: TensorStructInfo,
    ) -> StructInfo:
        fit = _parameters_fit(
            data,
            [self.axis],
            gamma=gamma,
            beta=beta,
            moving_mean=moving_mean,
            moving_var=moving_var,
        )
        return TupleStructInfo(
            [x if fit else _rank_only(x) for x in (data, moving_mean, moving_var)]
        )

    def lower(
        self, data: te.Tensor, gamma: te.Tensor, beta: te.Tensor, mean: te.Tensor, var: te.Tensor
    ) -> list[te.Tensor]:
        return topi.nn.batch_norm(data, gamma, beta, mean, var, **dict(self.items()))

    def gradient(
        self, g: Term, y: Term, data: Term, gamma: Term, beta: Term, *moving: Term
    ) -> Partials:
        channel = [shapes.normalize_axis(self.axis, data.ndim)]
        g, for_mean, for_variance = (field.precise() for field in g.fields)
        if not self.training:
            mean, variance = (x.precise().along(channel, data.ndim) for x in moving)
            factor = (variance + self.epsilon).rsqrt()
            value = (data.precise() - mean) * factor
            g, *affine = affine_gradients(self, g, value, gamma, channel)
            for_mean -= (g * factor).summed_to(channel)
            for_variance -= (g * value * factor * factor).summed_to(channel) / 2
            return [g * factor, *affine, for_mean, for_variance]
        batch = shapes.without(range(data.ndim), channel)
        standard = Standardized(data, batch, self.epsilon)
        g, *affine = affine_gradients(self, g, standard.value, gamma, channel)
        mean, variance = (x.along(channel, data.ndim) for x in (for_mean, for_variance))
        moved = (mean + 2 * variance * standard.deviation) * self.momentum / data.count(batch)
        kept = 1 - self.momentum
        return [standard.gradient(g) + moved, *affine, for_mean * kept, for_variance * kept]

    def rearranged(self, stored: Arrangement, *operands: Expr) -> Rearranged | None:
        moved = self.replace(axis=stored.position(self.axis))
        return None if stored.blocks else Rearranged(moved, [stored], [stored, None, None])


@node("relax.nn.group_norm")
class GroupNorm(Operator):
    """Standardise over `axes` and each of `num_groups` runs of channels.

    `gamma` and `beta` have an entry for each channel.
    """

    num_groups: int
    channel_axis: int
    axes: Sequence[int]
    epsilon: float = 1e-5
    center: bool = True
    scale: bool = True

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.FOLLOW
    rearranged = over_axes

    def infer(
        self, data: TensorStructInfo, gamma: TensorStructInfo, beta: TensorStructInfo
    ) -> StructInfo:
        require_axes(data, [self.channel_axis, *self.axes])
        fit = _parameters_fit(data, [self.channel_axis], gamma=gamma, beta=beta)
        if (shape := extents(data)) is not None:
            require_groups(shape[self.channel_axis], self.num_groups)
        return data if fit else _rank_only(data)

    def lower(self, data: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
        affine = gamma if self.scale else None, beta if self.center else None
        axes = self.channel_axis, self.axes
        return topi.nn.group_norm(data, *affine, self.num_groups, *axes, self.epsilon)

    def gradient(self, g: Term, y: Term, data: Term, gamma: Term, beta: Term) -> Partials:
        channel, *spatial = shapes.normalize_axes([self.channel_axis, *self.axes], data.ndim)
        size = shapes.simplified(data.shape[channel] // self.num_groups)
        grouped: list[tir.ExprLike] = [
            *data.shape[:channel],
            self.num_groups,
            size,
            *data.shape[channel + 1 :],
        ]
        axes = [channel + 1, *(axis + (axis > channel) for axis in spatial)]
        standard = Standardized(data.reshape(grouped), axes, self.epsilon)
        g, *affine = affine_gradients(self, g, standard.value.reshape(data.shape), gamma, [channel])
        return [standard.gradient(g.reshape(grouped)).reshape(data.shape), *affine]


@node("relax.nn.instance_norm")
class InstanceNorm(Operator):
    """Standardise over `axes`. `gamma` and `beta` have an entry for each channel."""

    channel_axis: int
    axes: Sequence[int]
    epsilon: float = 1e-5
    center: bool = True
    scale: bool = True

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.FOLLOW
    rearranged = over_axes

    def infer(
        self, data: TensorStructInfo, gamma: TensorStructInfo, beta: TensorStructInfo
    ) -> StructInfo:
        require_axes(data, [self.channel_axis, *self.axes])
        fit = _parameters_fit(data, [self.channel_axis], gamma=gamma, beta=beta)
        return data if fit else _rank_only(data)

    def lower(self, data: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
        affine = gamma if self.scale else None, beta if self.center else None
        return topi.nn.instance_norm(data, *affine, self.channel_axis, self.axes, self.epsilon)

    def gradient(self, g: Term, y: Term, data: Term, gamma: Term, beta: Term) -> Partials:
        standard = Standardized(data, self.axes, self.epsilon)
        g, *affine = affine_gradients(self, g, standard.value, gamma, [self.channel_axis])
        return [standard.gradient(g), *affine]


softmax = define(Softmax)
log_softmax = define(LogSoftmax)
layer_norm = define(LayerNorm)
rms_norm = define(RmsNorm)
batch_norm = define(BatchNorm)
group_norm = define(GroupNorm)
instance_norm = define(InstanceNorm)
