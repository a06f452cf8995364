"""`tvm.relax.op`: Relax's operators."""

from treadle.relax.op import *

from ..._modules import ALIASES, lazy

ALIASES.update({f"{__name__}.nn": "treadle.relax.op.nn"})
ALIASES.update(
    {
        f"{__name__}.{part}": f"treadle.relax.op.{part}"
        for part in (
            "grad",
            "image",
        )
    }
)
__getattr__ = lazy(
    __name__,
    "base binary create datatype index linear_algebra manipulate search statistical unary",
    register_gradient="treadle.autodiff:register_gradient",
)
