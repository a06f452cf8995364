"""The common layers. Their parameters have the names and shapes of PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from treadle import tir
from treadle.errors import BadValueError
from treadle.frontend.nn import op
from treadle.frontend.nn.module import Module
from treadle.frontend.nn.tensor import Extent, Parameter, Tensor, extents_of
from treadle.te.topi import shapes
from treadle.te.topi.nn.window import Sizes, per_axis


class Identity(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


class ReLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return op.relu(x)


class SiLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return op.silu(x)


class GELU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return op.gelu(x)


class Linear(Module):
    """`x @ weight.T + bias`. With `out_dtype`, the product and the bias have that dtype."""

    def __init__(
        self,
        in_features: Extent,
        out_features: Extent,
        bias: bool = True,
        dtype: str | None = None,
        out_dtype: str | None = None,
    ) -> None:
        self.in_features, self.out_features, self.out_dtype = in_features, out_features, out_dtype
        self.weight = Parameter([out_features, in_features], dtype)
        self.bias = Parameter([out_features], out_dtype or dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        product = op.matmul(x, op.permute_dims(self.weight), self.out_dtype)
        return product if self.bias is None else product + self.bias

    def to(self, dtype: str | None = None) -> None:
        self.weight.to(dtype)
        if self.bias is not None and self.out_dtype is None:
            self.bias.to(dtype)


class Embedding(Module):
    """A table of `num` vectors, looked up by integers."""

    def __init__(self, num: Extent, dim: Extent, dtype: str | None = None) -> None:
        self.num, self.dim = num, dim
        self.weight = Parameter([num, dim], dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return op.take(self.weight, x, axis=0)
        rows = op.take(self.weight, op.reshape(x, [-1]), axis=0)
        return op.reshape(rows, [*x.shape, self.weight.shape[1]])


def _per_group(channels: Extent, groups: int) -> tir.PrimExpr:
    if groups < 1:
        raise BadValueError(f"`groups` must be positive, not {groups}")
    [count] = extents_of([channels])
    shapes.require(count % groups == 0, f"%d channels do not divide into {groups} groups", count)
    return count // groups


class _Convolution(Module):
    rank: ClassVar[int]
    layout: ClassVar[str]

    def __init__(
        self,
        in_channels: Extent,
        out_channels: Extent,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: str | None = None,
        data_layout: str | None = None,
    ) -> None:
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.data_layout = kernel_size, data_layout or self.layout
        self.stride, self.padding, self.dilation = stride, padding, dilation
        taps = per_axis(kernel_size, self.rank, "kernel_size")
        self.weight = Parameter([out_channels, _per_group(in_channels, groups), *taps], dtype)
        self.bias = Parameter([out_channels], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        convolve = (op.conv1d, op.conv2d, op.conv3d)[self.rank - 1]
        window = self.stride, self.padding, self.dilation
        return convolve(x, self.weight, self.bias, *window, self.groups, self.data_layout)


class Conv1D(_Convolution):
    rank, layout = 1, "NCW"


class Conv2D(_Convolution):
    rank, layout = 2, "NCHW"


class Conv3D(_Convolution):
    rank, layout = 3, "NCDHW"


class ConvTranspose1D(Module):
    def __init__(
        self,
        in_channels: Extent,
        out_channels: Extent,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        output_padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: str | None = None,
    ) -> None:
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.output_padding = padding, output_padding
        self.weight = Parameter([in_channels, _per_group(out_channels, groups), kernel_size], dtype)
        self.bias = Parameter([out_channels], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        window = self.stride, self.padding, self.output_padding, self.dilation
        return op.conv1d_transpose(x, self.weight, self.bias, *window, self.groups)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        dtype: str | None = None,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self.elementwise_affine = elementwise_affine
        shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.weight = Parameter(shape, dtype) if elementwise_affine else None
        self.bias = Parameter(shape, dtype) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        return op.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self,
        hidden_size: Extent,
        axes: int | Sequence[int],
        epsilon: float = 1e-5,
        bias: bool = True,
        dtype: str | None = None,
    ) -> None:
        self.axes, self.epsilon = axes, epsilon
        self.weight = Parameter([hidden_size], dtype)
        self.bias = Parameter([hidden_size], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        result = op.rms_norm(x, self.weight, self.axes, self.epsilon)
        if self.bias is None:
            return result
        [axis] = shapes.normalize_axes(self.axes, x.ndim)
        later = [1] * (x.ndim - 1 - axis)
        return result + (op.reshape(self.bias, [-1, *later]) if later else self.bias)


class GroupNorm(Module):
    def __init__(
        self,
        num_groups: int,
        num_channels: Extent,
        eps: float = 1e-5,
        affine: bool = True,
        dtype: str | None = None,
    ) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = Parameter([num_channels], dtype) if affine else None
        self.bias = Parameter([num_channels], dtype) if affine else None

    def forward(
        self, x: Tensor, channel_axis: int = 1, axes: Sequence[int] | None = None
    ) -> Tensor:
        affine = self.weight, self.bias
        return op.group_norm(x, self.num_groups, *affine, self.eps, channel_axis, axes)
