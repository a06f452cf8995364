"""`tvm.script.ir_builder.ir`."""

from treadle.script.builder.modules import ModuleFrame

from ..ir import *

ir_module = ModuleFrame  # type: ignore[assignment]
