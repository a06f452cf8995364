"""The operators of neural-network layers."""

from treadle.relax.op.nn.activation import (
    gelu,
    gelu_tanh,
    leakyrelu,
    prelu,
    relu,
    relu6,
    selu,
    silu,
    softplus,
)
from treadle.relax.op.nn.convolution import conv1d, conv2d, conv3d, pad
from treadle.relax.op.nn.normalization import (
    attention,
    batch_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from treadle.relax.op.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "leakyrelu",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pad",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "selu",
    "silu",
    "softmax",
    "softplus",
]
