"""`tvm.script.tir`, with the names that TVM 0.24 and 0.25 give to blocks."""

from treadle.script.tir import *
from treadle.script.tir import __getattr__, alloc_buffer, block, block_attr  # type: ignore[attr-defined]

sblock, sblock_attr, sblock_alloc_buffer = block, block_attr, alloc_buffer
