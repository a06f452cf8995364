"""`tvm.relax.frontend`: importers of models."""

from treadle.frontend.params import detach_params

from ..._modules import lazy

__getattr__ = lazy(__name__)
