"""`tvm.relax.frontend.torch`."""

from treadle.frontend.torch import from_exported_program, from_fx
