"""`tvm.relax.frontend.nn.llm`: the paged key-value cache, and rotary embedding."""

from treadle.frontend.nn.llm import *

from ....._modules import left_out
from . import kv_cache, position_embedding

globals().update(left_out(__name__, "tree_attn"))
