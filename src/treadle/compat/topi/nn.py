"""`tvm.topi.nn`."""

from treadle.te.topi.nn import *
from treadle.te.topi.nn.convolution import get_pad_tuple
from treadle.te.topi.nn.padding import dilate

from .._modules import lazy, left_out

fast_softmax = softmax

globals().update(
    left_out(
        __name__,
        "batch_to_space_nd binary_dense bitserial_conv2d_nchw bitserial_conv2d_nhwc "
        "bitserial_dense conv2d_hwcn conv2d_NCHWc conv2d_NCHWc_int8 conv2d_winograd_nchw "
        "conv2d_winograd_nhwc correlation_nchw deformable_conv2d_nchw deformable_conv2d_nhwc "
        "dense_pack depth_to_space depthwise_conv2d_NCHWc fifo_buffer "
        "group_conv3d_transpose_ncdhw lrn lstm mirror_pad pool_grad scale_shift_nchw "
        "scale_shift_nhwc simulated_dequantize simulated_quantize space_to_batch_nd "
        "space_to_depth upsampling3d",
    )
)
__getattr__ = lazy(
    __name__,
    "batch_matmul batch_norm conv1d conv1d_transpose conv2d conv2d_transpose conv3d "
    "conv3d_transpose dense depthwise_conv2d elemwise flatten group_norm instance_norm layer_norm "
    "dilate loss pad pixel_shuffle pooling rms_norm softmax upsampling utils",
)
