"""`tvm.relax.frontend.nn`: models written as modules."""

from treadle.frontend.nn import *
from treadle.frontend.nn.op import *

from ...._modules import ALIASES

ALIASES.update({f"{__name__}.{part}": f"treadle.frontend.nn.{part}" for part in ("op", "spec")})
