"""`tvm.script.ir_builder.relax`."""

from treadle.script.builder.bindings import FunctionFrame
from treadle.script.relax import *
from treadle.script.relax import __getattr__

function = FunctionFrame  # type: ignore[assignment]
