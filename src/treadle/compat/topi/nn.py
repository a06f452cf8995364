"""`tvm.topi.nn`."""

from treadle.te.topi.nn import *
from treadle.te.topi.nn.convolution import get_pad_tuple
from treadle.te.topi.nn.padding import dilate

fast_softmax = softmax
