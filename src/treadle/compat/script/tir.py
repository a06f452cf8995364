"""`tvm.script.tir`, with the names that TVM 0.24 and 0.25 give to blocks."""

from treadle.script.tir import *
from treadle.script.tir import (  # type: ignore[attr-defined]
    __getattr__,
    alloc_buffer,
    block,
    block_attr,
    handle,
)
from treadle.tir import Var

sblock, sblock_attr, sblock_alloc_buffer = block, block_attr, alloc_buffer
buffer_decl, buffer_var = Buffer, handle


def var(dtype: str, name: str = "") -> Var:
    return Var(name, dtype)
