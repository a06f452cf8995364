"""`tvm.script.ir`."""

from treadle.script.ir import *
