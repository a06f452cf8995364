"""`tvm.topi.nn`."""

from treadle.te.topi.nn import *

from .._modules import left_out

fast_softmax = softmax

globals().update(
    left_out(
        __name__,
        "batch_to_space_nd binary_dense bitserial_conv2d_nchw bitserial_conv2d_nhwc "
        "bitserial_dense conv2d_hwcn conv2d_NCHWc conv2d_NCHWc_int8 conv2d_winograd_nchw "
        "conv2d_winograd_nhwc correlation_nchw deformable_conv2d_nchw deformable_conv2d_nhwc "
        "dense_pack depth_to_space depthwise_conv2d_NCHWc dilate fifo_buffer "
        "group_conv3d_transpose_ncdhw lrn lstm mirror_pad pool_grad scale_shift_nchw "
        "scale_shift_nhwc simulated_dequantize simulated_quantize space_to_batch_nd "
        "space_to_depth upsampling3d",
    )
)
