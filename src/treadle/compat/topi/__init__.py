"""`tvm.topi`: tensor operations written as tensor expressions."""

from treadle.te.topi import *

from .._modules import ALIASES

del image, nn  # noqa: F821  (TVM's modules of these names hold more than ours)


ALIASES[f"{__name__}.vision"] = "treadle.te.topi.vision"
