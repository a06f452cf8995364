"""`tvm.relax.frontend.nn.llm`: the paged key-value cache, and rotary embedding."""

from treadle.frontend.nn.llm import *

from . import kv_cache, position_embedding
