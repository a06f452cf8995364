"""`tvm.topi.utils`."""

from operator import index as get_const_int

from treadle.arith.facts import simplify
from treadle.te.topi.shapes import get_const_tuple
from treadle.te.topi.shapes import size as prod
from treadle.tir.op import ceildiv as ceil_div
