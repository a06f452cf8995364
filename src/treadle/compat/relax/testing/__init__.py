"""`tvm.relax.testing`."""

from treadle.testing.relax_nn import *

from ..._modules import ALIASES

ALIASES.update({f"{__name__}.{part}": f"treadle.testing.relax_{part}" for part in ("nn", "vm")})
