"""The lowerings of neural-network layers."""

from treadle.te.topi.nn.activation import (
    gelu,
    gelu_tanh,
    leaky_relu,
    prelu,
    relu,
    selu,
    silu,
    softplus,
)
from treadle.te.topi.nn.convolution import conv2d
from treadle.te.topi.nn.dense import attention, dense, matmul
from treadle.te.topi.nn.normalization import batch_norm, layer_norm, log_softmax, rms_norm, softmax
from treadle.te.topi.nn.padding import pad
from treadle.te.topi.nn.pooling import adaptive_pool, global_pool, pool2d
from treadle.te.topi.nn.upsampling import upsampling

__all__ = [
    "adaptive_pool",
    "attention",
    "batch_norm",
    "conv2d",
    "dense",
    "gelu",
    "gelu_tanh",
    "global_pool",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "pad",
    "pool2d",
    "prelu",
    "relu",
    "rms_norm",
    "selu",
    "silu",
    "softmax",
    "softplus",
    "upsampling",
]
