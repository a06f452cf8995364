"""`tvm.script.ir_builder.tir`."""

from treadle.script.builder.prim_funcs import PrimFuncFrame
from treadle.script.tir import __getattr__

from ..tir import *

prim_func = PrimFuncFrame  # type: ignore[assignment]
