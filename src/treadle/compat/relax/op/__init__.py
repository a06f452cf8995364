"""`tvm.relax.op`: Relax's operators."""

from treadle.relax.op import *

from ..._modules import ALIASES, lazy

_MODULES = "ccl grad image nn qdq sampling vision"
ALIASES.update({f"{__name__}.{part}": f"treadle.relax.op.{part}" for part in _MODULES.split()})
__getattr__ = lazy(
    __name__,
    "base binary create datatype index linear_algebra manipulate mask search set sorting "
    "statistical ternary unary",
    register_gradient="treadle.autodiff:register_gradient",
)
