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
from treadle.te.topi.nn.dense import batch_matmul, dense, flatten, matmul
from treadle.te.topi.nn.losses import cross_entropy_with_logits, nll_loss
from treadle.te.topi.nn.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from treadle.te.topi.nn.padding import circular_pad, pad, reflect_pad, replicate_pad
from treadle.te.topi.nn.pooling import (
    adaptive_pool,
    adaptive_pool1d,
    adaptive_pool3d,
    global_pool,
    pool1d,
    pool2d,
    pool3d,
)
from treadle.te.topi.nn.quantization import dequantize, quantize
from treadle.te.topi.nn.scaled_attention import attention, attention_var_len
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
    "attention_var_len",
    "batch_matmul",
    "batch_norm",
    "circular_pad",
    "conv1d",
    "conv1d_transpose_ncw",
    "conv2d",
    "conv2d_nchw",
    "conv2d_nhwc",
    "conv2d_transpose_nchw",
    "conv3d_ncdhw",
    "conv3d_ndhwc",
    "conv3d_transpose_ncdhw",
    "cross_entropy_with_logits",
    "dense",
    "dequantize",
    "flatten",
    "gelu",
    "gelu_tanh",
    "global_pool",
    "group_conv1d_transpose_ncw",
    "group_conv2d_nchw",
    "group_conv2d_nhwc",
    "group_conv2d_transpose_nchw",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "nll_loss",
    "pad",
    "pixel_shuffle",
    "pool1d",
    "pool2d",
    "pool3d",
    "prelu",
    "quantize",
    "reflect_pad",
    "relu",
    "replicate_pad",
    "rms_norm",
    "selu",
    "silu",
    "softmax",
    "softplus",
    "upsampling",
]
