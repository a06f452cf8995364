"""What a language model's modules need: the paged key-value cache, and rotary embedding."""

from treadle.frontend.nn.llm.kv_cache import AttnKind, PagedKVCache, RopeMode, TIRPagedKVCache
from treadle.frontend.nn.llm.position_embedding import llama_rope

__all__ = ["AttnKind", "PagedKVCache", "RopeMode", "TIRPagedKVCache", "llama_rope"]
