"""`tvm.relax.frontend`: importers of models."""

from treadle.frontend.params import detach_params
