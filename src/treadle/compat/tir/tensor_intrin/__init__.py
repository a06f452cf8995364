"""`tvm.tir.tensor_intrin`: the integer dot products, by whatever instruction the target has."""

from ..._modules import lazy

__getattr__ = lazy(__name__)
