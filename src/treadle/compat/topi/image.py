"""`tvm.topi.image`."""

from treadle.te.topi.image import *

from .._modules import left_out

globals().update(left_out(__name__, "affine_grid crop_and_resize dilation2d_nchw dilation2d_nhwc"))
