"""What the layers of a network compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle import relax
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.nn.op.arithmetic import unary
from treadle.frontend.nn.op.arrangement import Shape
from treadle.frontend.nn.tensor import Tensor, emit, get_default_dtype, unwrap
from treadle.relax import const, op
from treadle.te.topi import shapes
from treadle.te.topi.image.resizing import spatial_axes
from treadle.te.topi.nn.upsampling import scaled
from treadle.te.topi.nn.window import SPATIAL, Sizes
from treadle.te.topi.options import require_option

relu, relu6, silu = map(unary, [op.nn.relu, op.nn.relu6, op.nn.silu])


def gelu(x: Tensor, approximate: str | bool | None = None, name: str = "gelu") -> Tensor:
    require_option("approximate", approximate, [None, "none", False, "tanh", True])
    return emit((op.nn.gelu_tanh if approximate in ("tanh", True) else op.nn.gelu)(unwrap(x)), name)


def softplus(
    x: Tensor, beta: float = 1.0, threshold: float = 20.0, name: str = "softplus"
) -> Tensor:
    return emit(op.nn.softplus(unwrap(x), beta, threshold), name)


def prelu(x: Tensor, alpha: Tensor, name: str = "prelu") -> Tensor:
    return emit(op.nn.prelu(unwrap(x), unwrap(alpha)), name)


def softmax(x: Tensor, axis: int = -1, name: str = "softmax") -> Tensor:
    return emit(op.nn.softmax(unwrap(x), axis), name)


def _biased(image: relax.Call, bias: Tensor | None, layout: str, name: str) -> Tensor:
    if bias is None:
        return emit(image, name)
    shape = [shapes.size(shapes.wide(bias.shape)) if axis == "C" else 1 for axis in layout]
    return emit(op.add(image, op.reshape(unwrap(bias), shape)), name)


def _convolution(rank: int, build: Callable[..., relax.Call]) -> Callable[..., Tensor]:
    def convolve(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        data_layout: str = f"NC{SPATIAL[rank]}",
        name: str = build.__name__,
    ) -> Tensor:
        """In any layout of the data, the weight is (output, input, *taps)."""
        image = build(unwrap(x), unwrap(weight), stride, padding, dilation, groups, data_layout)
        return _biased(image, bias, data_layout, name)

    convolve.__name__ = convolve.__qualname__ = build.__name__
    return convolve


conv1d, conv2d, conv3d = map(_convolution, [1, 2, 3], [op.nn.conv1d, op.nn.conv2d, op.nn.conv3d])


def conv1d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    name: str = "conv1d_transpose",
) -> Tensor:
    window = stride, padding, output_padding, dilation
    image = op.nn.conv1d_transpose(unwrap(x), unwrap(weight), *window, groups)
    return _biased(image, bias, "NCW", name)


def _affine(
    x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None
) -> tuple[relax.Expr, relax.Expr]:
    return (
        op.ones(shape, x.dtype) if weight is None else unwrap(weight),
        op.zeros(shape, x.dtype) if bias is None else unwrap(bias),
    )


def layer_norm(
    x: Tensor,
    normalized_shape: int | Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    name: str = "layer_norm",
) -> Tensor:
    """Standardise over the last axes, which have `normalized_shape`."""
    shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    data, affine = unwrap(x), _affine(x, shape, weight, bias)
    return emit(op.nn.layer_norm(data, *affine, range(-len(shape), 0), eps), name)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    axes: int | Sequence[int],
    epsilon: float = 1e-5,
    name: str = "rms_norm",
) -> Tensor:
    return emit(op.nn.rms_norm(unwrap(x), unwrap(weight), axes, epsilon), name)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    channel_axis: int = 1,
    axes: Sequence[int] | None = None,
    name: str = "group_norm",
) -> Tensor:
    """`axes` are by default all but the batch and the channels."""
    data, channel = unwrap(x), shapes.normalize_axis(channel_axis, x.ndim)
    over = shapes.without(range(x.ndim), [0, channel]) if axes is None else axes
    affine = _affine(x, [x.shape[channel]], weight, bias)
    return emit(op.nn.group_norm(data, *affine, num_groups, channel_axis, over, eps), name)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    name: str = "scaled_dot_product_attention",
) -> Tensor:
    """On (batch, position, head, feature).

    `attn_mask` is added to the scores; one of bools says which keys are seen. With `is_causal`,
    the first query sees the first key.
    """
    operands, bias = list(map(unwrap, [query, key, value])), None
    if attn_mask is not None:
        bias = unwrap(attn_mask)
        if attn_mask.dtype.is_bool:
            bias = op.where(bias, const(0, query.dtype), const(-math.inf, query.dtype))
    return emit(op.nn.attention(*operands, bias, scale, "TopLeft" if is_causal else None), name)


_METHODS = {"nearest": "nearest_neighbor", "bilinear": "linear", "bicubic": "cubic"}
_METHODS |= {method: method for method in _METHODS.values()}


def interpolate(
    x: Tensor,
    size: int | Shape | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool | None = None,
    data_layout: str = "NCHW",
    name: str = "interpolate",
) -> Tensor:
    """Resize an image. A `scale_factor` only sets the size: pixels are placed by the two sizes."""
    require_option("mode", mode, _METHODS)
    if antialias or recompute_scale_factor is False:
        raise UnsupportedError("interpolate always recomputes the scale, and has no `antialias`")
    if (size is None) == (scale_factor is None):
        raise BadValueError(f"give `size` or `scale_factor`, not {size} and {scale_factor}")
    data, method = unwrap(x), _METHODS[mode]
    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        if len(factors) != 2 or x.ndim < 4:
            raise BadValueError(f"an image and two factors are needed, not {x} and {factors}")
        extents = shapes.wide(x.shape[axis] for axis in spatial_axes(data_layout, 2))
        size = list(map(scaled, extents, factors))
    placing = "align_corners" if align_corners else "half_pixel"
    placing = "asymmetric" if method == "nearest_neighbor" else placing
    return emit(op.image.resize2d(data, size, None, data_layout, method, placing), name)


def get_timestep_embedding(
    x: Tensor,
    embedding_dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1,
    scale: float = 1,
    max_period: int = 10000,
    name: str = "get_timestep_embedding",
) -> Tensor:
    """For each of a vector of times, sines and then cosines at geometrically spaced frequencies."""
    half = embedding_dim // 2
    times = op.expand_dims(op.astype(unwrap(x), "float32"), 1)
    decay = op.multiply(const(-math.log(max_period), "float32"), op.arange(half, dtype="float32"))
    frequencies = op.exp(op.divide(decay, const(half - downscale_freq_shift, "float32")))
    angles = op.multiply(times, op.expand_dims(frequencies, 0))
    if scale != 1:
        angles = op.multiply(const(scale, "float32"), angles)
    waves = [op.sin(angles), op.cos(angles)]
    embedding = op.concat(waves[::-1] if flip_sin_to_cos else waves, -1)
    if embedding_dim % 2:
        embedding = op.nn.pad(embedding, [0, 0, 0, 1])
    return emit(op.astype(embedding, get_default_dtype()), name)
