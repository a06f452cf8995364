"""Python's values, and TensorIR's, as Relax sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import tir
from treadle.analysis.effects import is_pure_function
from treadle.dtype import INT32, DataType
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


def const(value: Any, dtype: str | None = None) -> Constant:
    """A constant tensor, from a copy of `value`.

    Python's floats become float32, and its integers int32 where they fit.
    """
    if isinstance(value, Tensor) and dtype in (None, value.dtype):
        return Constant(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise BadValueError(f"a constant has one length along each axis: {error}") from None
    if array.dtype.kind in "OSU":
        raise BadValueError(f"a constant is made from numbers, not from {type(value).__name__}")
    is_python = isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic)
    if is_python and dtype is None:
        dtype = "int32" if array.dtype == np.int64 and _fits(array, INT32) else None
        dtype = "float32" if array.dtype == np.float64 else dtype
    if dtype is None:
        return Constant(tensor(array))
    kind = DataType(dtype)
    if is_python and kind.is_int and array.dtype.kind in "iu" and not _fits(array, kind):
        worst = array.max() if int(array.max()) > kind.limits[1] else array.min()
        raise BadValueError(f"{worst} is outside the range of {kind}")
    return Constant(tensor(array.astype(kind.numpy)))


def _fits(integers: NDArray[Any], dtype: DataType) -> bool:
    low, high = dtype.limits
    return low <= int(integers.min(initial=0)) and int(integers.max(initial=0)) <= high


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


to_struct_info = StructInfo.of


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
    sizes = definable_sizes(*(p.struct_info_ for p in map(to_expr, params) if p.struct_info_))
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
