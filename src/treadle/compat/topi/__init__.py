"""`tvm.topi`: tensor operations written as tensor expressions."""

from treadle.te.topi import *

from .._modules import ALIASES, lazy

ALIASES.update({f"{__name__}.nn": "treadle.te.topi.nn"})
__getattr__ = lazy(__name__, "broadcast math reduction tensor transform")
