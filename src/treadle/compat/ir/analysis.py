"""`tvm.ir.analysis`."""

from treadle.relax.call_graph import collect_call_map
