"""`tvm.topi`: tensor operations written as tensor expressions."""

from treadle.te.topi import *

from .._modules import ALIASES, lazy

ALIASES.update(
    {f"{__name__}.{part}": f"treadle.te.topi.{part}" for part in ("image", "nn", "vision")}
)
__getattr__ = lazy(__name__, "broadcast math reduction scan scatter tensor transform")
