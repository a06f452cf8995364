"""`R`: the vocabulary of Relax. Its operators are those of `treadle.relax.op`."""

# ruff: noqa: F401

import builtins
from typing import Any

from treadle.ir.late import late
from treadle.relax import (
    Call,
    ExternFunc,
    ShapeExpr,
    TupleGetItem,
    const,
    op,
)
from treadle.relax import DataTypeImm as dtype
from treadle.relax import PrimValue as prim_value
from treadle.relax import StringImm as str
from treadle.relax.distributed import DeviceMesh as device_mesh
from treadle.runtime.device import cpu, device
from treadle.script.builder.annotations import DTensor, Object, Prim, Shape, Tensor, Tuple
from treadle.script.builder.annotations import Function as Callable
from treadle.script.builder.bindings import DataflowFrame as dataflow
from treadle.script.builder.bindings import (
    Else,
    If,
    Then,
    arg,
    emit,
    emit_match_cast,
    emit_te,
    emit_var_binding,
    func_attr,
    func_name,
    func_ret_struct_info,
    func_ret_value,
    output,
)
from treadle.script.builder.bindings import EmitAs as emit_as
from treadle.script.builder.bindings import MatchCast as match_cast
from treadle.script.builder.calls import (
    call_op,
    call_packed,
    dist,
    emit_with_sinfo,
    op_attrs,
    shape,
    to_vdevice,
)
from treadle.script.builder.calls import tuple_of as tuple
from treadle.script.parser.decorators import FunctionDecorator
from treadle.script.parser.modules import ModuleDecorator
from treadle.script.parser.relax import RelaxParser
from treadle.tir import Range

function = FunctionDecorator(
    "R.function",
    {
        "pure": True,
        "private": False,
        "check_well_formed": True,
        "name": None,
        "exact_result": False,
    },
    RelaxParser,
)
macro = FunctionDecorator("R.macro", {"hygienic": True}, RelaxParser, is_macro=True)
rewriter = ModuleDecorator(
    "R.rewriter",
    {"check_well_formed": True},
    late("treadle.relax.dpl.rewriting:PatternMatchingRewriter.from_module"),
)
distributed = dist


def __getattr__(name: builtins.str) -> Any:
    if name.startswith("_") or not hasattr(op, name):
        raise AttributeError(f"there is no R.{name}")
    return getattr(op, name)
