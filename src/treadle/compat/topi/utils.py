"""`tvm.topi.utils`."""

from treadle.te.topi.shapes import get_const_tuple
from treadle.te.topi.shapes import size as prod
from treadle.tir.op import ceildiv as ceil_div
