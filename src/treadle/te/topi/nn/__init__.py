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
from treadle.te.topi.nn.convolution import (
    conv1d,
    conv2d,
    conv2d_nchw,
    conv2d_nhwc,
    conv3d_ncdhw,
    conv3d_ndhwc,
    group_conv2d_nchw,
    group_conv2d_nhwc,
)
from treadle.te.topi.nn.dense import attention, dense, matmul
from treadle.te.topi.nn.normalization import batch_norm, layer_norm, log_softmax, rms_norm, softmax
from treadle.te.topi.nn.padding import pad
from treadle.te.topi.nn.pooling import (
    adaptive_pool,
    adaptive_pool1d,
    adaptive_pool3d,
    global_pool,
    pool1d,
    pool2d,
    pool3d,
)
from treadle.te.topi.nn.transposed import (
    conv1d_transpose_ncw,
    conv2d_transpose_nchw,
    conv3d_transpose_ncdhw,
    group_conv1d_transpose_ncw,
    group_conv2d_transpose_nchw,
)
from treadle.te.topi.nn.upsampling import pixel_shuffle, upsampling

__all__ = [
    "adaptive_pool",
    "adaptive_pool1d",
    "adaptive_pool3d",
    "attention",
    "batch_norm",
    "conv1d",
    "conv1d_transpose_ncw",
    "conv2d",
    "conv2d_nchw",
    "conv2d_nhwc",
    "conv2d_transpose_nchw",
    "conv3d_ncdhw",
    "conv3d_ndhwc",
    "conv3d_transpose_ncdhw",
    "dense",
    "gelu",
    "gelu_tanh",
    "global_pool",
    "group_conv1d_transpose_ncw",
    "group_conv2d_nchw",
    "group_conv2d_nhwc",
    "group_conv2d_transpose_nchw",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "pad",
    "pixel_shuffle",
    "pool1d",
    "pool2d",
    "pool3d",
    "prelu",
    "relu",
    "rms_norm",
    "selu",
    "silu",
    "softmax",
    "softplus",
    "upsampling",
]
