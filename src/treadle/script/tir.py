"""`T`: the vocabulary of TensorIR. Data types and intrinsics are found when first asked for."""

# ruff: noqa: F401

from typing import Any

from treadle import tir as _nodes
from treadle.dtype import DataType
from treadle.errors import BadValueError
from treadle.script.builder.blocks import BlockFrame as block
from treadle.script.builder.blocks import Init as init
from treadle.script.builder.blocks import (
    alloc_buffer,
    axis,
    block_attr,
    match_buffer,
    reads,
    where,
    writes,
)
from treadle.script.builder.frames import MetaVar as meta_var
from treadle.script.builder.intrinsics import (
    INTRINSICS,
    PointerAnnotation,
    ScalarType,
    comm_reducer,
    handle,
    index_map,
    iter_var,
)
from treadle.script.builder.intrinsics import let as Let
from treadle.script.builder.intrinsics import tuple_type as Tuple
from treadle.script.builder.prim_funcs import (
    BufferAnnotation,
    arg,
    buffer,
    decl_buffer,
    env_thread,
    func_attr,
    func_name,
    func_ret,
    launch_thread,
)
from treadle.script.builder.statements import (
    Assert,
    Else,
    If,
    LetStmt,
    Then,
    While,
    allocate,
    allocate_const,
    attr,
    buffer_store,
    evaluate,
    grid,
    parallel,
    realize,
    serial,
    thread_binding,
    unroll,
    vectorized,
)
from treadle.script.parser.decorators import FunctionDecorator
from treadle.script.parser.tir import TIRParser
from treadle.target import Target as target

prim_func = FunctionDecorator(
    "T.prim_func",
    {"private": False, "check_well_formed": True, "name": None, "root_block": True},
    TIRParser,
)
macro = FunctionDecorator("T.macro", {"hygienic": True}, TIRParser, is_macro=True)

Buffer, ptr, Ptr, boolean = (
    BufferAnnotation(),
    handle,
    PointerAnnotation(),
    ScalarType(DataType("bool")),
)
llvm_lookup_intrinsic_id = str  # LLVM's intrinsics go by their names here
ramp, broadcast = _nodes.Ramp, _nodes.Broadcast


def __getattr__(name: str) -> Any:
    found = INTRINSICS.get(name) or (name[0].isupper() and getattr(_nodes, name, None))
    try:
        return globals().setdefault(name, found or ScalarType(DataType(name)))
    except BadValueError:
        raise AttributeError(f"there is no T.{name}") from None
