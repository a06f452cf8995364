"""`tvm.relax.transform`."""

from treadle.ir.transform import FunctionPass
from treadle.passes import *
from treadle.passes.decorators import DataflowBlockPass, dataflowblock_pass, function_pass

from ..._modules import lazy

__getattr__ = lazy(__name__, "transform", Gradient="treadle.autodiff:Gradient")
