"""`tvm.relax.frontend.common`: what importers share."""

from treadle.frontend.padding import autopad
from treadle.frontend.params import detach_params
