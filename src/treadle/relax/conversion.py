"""Python's values, and TensorIR's, as Relax sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import tir
from treadle.analysis.effects import is_pure_function
from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import GlobalVar
from treadle.ir.type import PrimType
from treadle.relax.expr import Call, Constant, Expr, Function, PrimValue, StringImm, Tuple, Var
from treadle.relax.sizes import definable_sizes, erase_to_well_defined
from treadle.relax.struct_info import (
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.relax.subtyping import is_base_of
from treadle.runtime.tensor import Tensor, tensor

_PYTHON_DTYPES = {"int64": "int32", "float64": "float32"}


def const(value: Any, dtype: str | None = None) -> Constant:
    """A constant tensor, from a copy of `value`. Python's numbers become int32 and float32."""
    if isinstance(value, Tensor) and dtype in (None, value.dtype):
        return Constant(value)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise BadValueError(f"a constant is made from numbers, not from {type(value).__name__}")
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        dtype = _PYTHON_DTYPES.get(array.dtype.name)
    return Constant(tensor(array if dtype is None else array.astype(DataType(dtype).numpy)))


def coerce_expr(value: Any) -> Any:
    """The expression that `value` stands for, or `value` itself if there is none."""
    if isinstance(value, tir.StringImm):
        return StringImm(value.value)
    if isinstance(value, int | float | tir.PrimExpr):
        return PrimValue(value)
    if isinstance(value, str):
        return StringImm(value)
    return Tuple(value) if isinstance(value, list | tuple) else value


def to_expr(value: Any) -> Expr:
    """An expression, from one, or from a number, a string, a `PrimExpr` or a sequence of them."""
    if not isinstance(expr := value if isinstance(value, Expr) else coerce_expr(value), Expr):
        raise BadTypeError(f"expected a Relax expression, not {type(value).__name__}")
    return expr


def to_struct_info(value: Any) -> StructInfo:
    if not isinstance(info := StructInfo.coerce(value), StructInfo):
        raise BadTypeError(f"expected struct info, not {type(value).__name__}")
    return info


def get_shape_of(expr: Expr) -> Expr:
    """The shape of a tensor, as its struct info has it."""
    if not isinstance(info := expr.struct_info, TensorStructInfo) or info.shape is None:
        raise BadTypeError(f"expected a tensor of known shape, not a value of {info}")
    return info.shape


def call_global(var: GlobalVar, *args: Any) -> Call | tir.PrimExpr:
    """`var(*args)`, in the IR that the arguments belong to."""
    if args and not any(isinstance(arg, Expr) for arg in args):
        return tir.builtin.call_tir(var, *args)
    return Call(var, args)


def as_function(expr: Expr) -> Function:
    return Function([], expr)


def return_struct_info(
    params: Sequence[Var], body: Expr, declared: StructInfo | None
) -> StructInfo:
    """What a function returns: what its body gives, unless what it declares says more."""
    declared = None if declared is None else to_struct_info(declared)
    if (given := to_expr(body).struct_info_) is None:
        if declared is None:
            raise BadValueError("a function needs `ret_struct_info`, or else a normalised body")
        return declared
    sizes = definable_sizes(*(p.struct_info_ for p in params if p.struct_info_ is not None))
    visible = erase_to_well_defined(given, {size: size for size in sizes})
    return visible if declared is None or is_base_of(declared, visible) else declared


def prim_func_struct_info(func: tir.PrimFunc) -> FuncStructInfo:
    def describe(param: tir.Var) -> StructInfo:
        if (buffer := func.buffer_map.get(param)) is not None:
            return TensorStructInfo([n.astype("int64") for n in buffer.shape], buffer.dtype)
        return ObjectStructInfo() if param.dtype.is_handle else PrimStructInfo(param.dtype)

    returns = func.ret_type
    result = PrimStructInfo(returns.dtype) if isinstance(returns, PrimType) else TupleStructInfo([])
    return FuncStructInfo(list(map(describe, func.params)), result, is_pure_function(func))
