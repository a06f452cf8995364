"""`tvm.tir.tensor_intrin`: the integer dot products, each as a kernel for any CPU."""

from ..._modules import lazy

__getattr__ = lazy(__name__)
