"""`tvm.script.ir_builder`: `I`, `T` and `R` with frames in place of the decorators."""

from treadle.script.builder.frames import IRBuilder
