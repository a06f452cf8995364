"""`tvm.topi.image`."""

from treadle.te.topi.image import *
