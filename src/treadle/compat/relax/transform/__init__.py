"""`tvm.relax.transform`."""

from treadle.ir.transform import FunctionPass
from treadle.passes import *
from treadle.passes.tvm_api import *
from treadle.passes.tvm_api.decorators import DataflowBlockPass, dataflowblock_pass, function_pass
from treadle.tuning.passes import (
    MetaScheduleApplyDatabase,
    MetaScheduleTuneIRMod,
    MetaScheduleTuneTIR,
)

from ..._modules import lazy

__getattr__ = lazy(__name__, Gradient="treadle.autodiff:Gradient")
