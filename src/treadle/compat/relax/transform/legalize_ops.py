"""`tvm.relax.transform.legalize_ops`."""

from treadle.passes.legalize_ops import register_legalize
