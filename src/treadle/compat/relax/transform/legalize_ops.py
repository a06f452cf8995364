"""`tvm.relax.transform.legalize_ops`."""

from treadle.passes.legalize_ops import register_legalize

from ..._modules import lazy

__path__: list[str] = []
__getattr__ = lazy(__name__, "common")
