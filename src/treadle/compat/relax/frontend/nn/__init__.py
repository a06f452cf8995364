"""`tvm.relax.frontend.nn`: models written as modules."""

from treadle.frontend.nn import *
from treadle.frontend.nn.op import *

from ...._modules import ALIASES, lazy, left_out

ALIASES.update({f"{__name__}.{part}": f"treadle.frontend.nn.{part}" for part in ("op", "spec")})
globals().update(left_out(__name__, "ExternModule ObjectModule SourceModule add_extern"))
__getattr__ = lazy(__name__, "core modules visitor")
