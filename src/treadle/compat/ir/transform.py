"""`tvm.ir.transform` and `tvm.transform`."""

from treadle.ir.transform import (
    ModulePass,
    Pass,
    PassContext,
    PassInfo,
    PrintIR,
    Sequential,
    module_pass,
)
