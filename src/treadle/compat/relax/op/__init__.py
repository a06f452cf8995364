"""`tvm.relax.op`: Relax's operators."""

from treadle.relax.op import *
from treadle.relax.op.vision import all_class_non_max_suppression

from ..._modules import ALIASES, lazy

_MODULES = "builtin ccl distributed grad image memory nn qdq sampling vision vm"
ALIASES.update({f"{__name__}.{part}": f"treadle.relax.op.{part}" for part in _MODULES.split()})
__getattr__ = lazy(__name__, register_gradient="treadle.autodiff:register_gradient")
