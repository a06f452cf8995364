"""`tvm.tir.ir_builder`."""

from treadle.tir.ir_builder import BufferVar, IRBuilder, create
