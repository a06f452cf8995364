"""`tvm.target`."""

from treadle.target.target import Target, TargetKind

from .._modules import lazy

__getattr__ = lazy(__name__, "target")
