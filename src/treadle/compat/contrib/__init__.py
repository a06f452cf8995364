"""`tvm.contrib`."""

from .._modules import lazy

__getattr__ = lazy(__name__)
