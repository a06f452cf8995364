"""`tvm.relax.binding_rewrite`."""

from treadle.relax.binding_rewrite import DataflowBlockRewrite
