"""`tvm.relax.frontend.nn.llm.position_embedding`, without the generators of TVM's kernels."""

from treadle.frontend.nn.llm import llama_rope
