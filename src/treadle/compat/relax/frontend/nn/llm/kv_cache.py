"""`tvm.relax.frontend.nn.llm.kv_cache`, without FlashInfer or the generators of TVM's kernels."""

from treadle.frontend.nn.llm import AttnKind, PagedKVCache, RopeMode, TIRPagedKVCache
from treadle.frontend.nn.llm.encoder_attention import sequence_prefill

_attention_sequence_prefill = sequence_prefill
