"""`tvm.ir`."""

from enum import IntEnum
from typing import Any

from treadle.ir.attrs import Attrs, DictAttrs
from treadle.ir.containers import Array, Map
from treadle.ir.expr import BaseExpr, BaseFunc, EnvFunc, GlobalVar, Op, RelaxExpr, register_op_attr
from treadle.ir.module import DummyGlobalInfo, GlobalInfo, IRModule, VDevice
from treadle.ir.names import NameSupply
from treadle.ir.node import Node
from treadle.ir.serialization import load_json, make_node, save_json
from treadle.ir.span import SequentialSpan, SourceName, Span
from treadle.ir.structural import (
    AccessPath,
    assert_structural_equal,
    first_mismatch,
    structural_hash,
)
from treadle.ir.type import FuncType, PointerType, PrimType, TupleType, Type
from treadle.tir import PrimExpr, Range


class CallingConv(IntEnum):
    DEFAULT = 0
    C_PACKED_FUNC = 1
    DEVICE_KERNEL_LAUNCH = 2


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    return first_mismatch(lhs, rhs, map_free_vars) is None


def get_first_structural_mismatch(
    lhs: Any, rhs: Any, map_free_vars: bool = False, skip_tensor_content: bool = False
) -> tuple[AccessPath, AccessPath] | None:
    mismatch = first_mismatch(lhs, rhs, map_free_vars, skip_tensor_content)
    return None if mismatch is None else (mismatch.lhs_path, mismatch.rhs_path)
