"""`tvm.topi.image`."""

from treadle.te.topi.image import *

from .._modules import lazy, left_out

globals().update(left_out(__name__, "affine_grid crop_and_resize dilation2d_nchw dilation2d_nhwc"))
__getattr__ = lazy(__name__, "grid_sample resize")
