"""`tvm.relax.testing`."""

from ..._modules import ALIASES, lazy

ALIASES.update({f"{__name__}.{part}": f"treadle.testing.relax_{part}" for part in ("nn", "vm")})
__getattr__ = lazy(__name__)
