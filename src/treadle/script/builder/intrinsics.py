"""The functions of `T` that make expressions: one for each data type, and the intrinsics."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import tir
from treadle.dtype import HANDLE, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import GlobalVar
from treadle.ir.type import PointerType, PrimType, TupleType, Type
from treadle.script.syntax import ITER_TYPE_NAMES
from treadle.tir import builtin, math, op

Build = Callable[..., tir.PrimExpr]


@dataclass(frozen=True)
class ScalarType:
    """`T.int32`: `T.int32()` is a new variable, and `T.int32(x)` a constant or a cast."""

    dtype: DataType

    def __call__(self, expr: Any = None, *, is_size_var: bool = False) -> tir.PrimExpr:
        if expr is None:
            return (tir.SizeVar if is_size_var else tir.Var)("", self.dtype)
        if isinstance(expr, str | int | float):
            return tir.const(float(expr) if isinstance(expr, str) else expr, self.dtype)
        return op.cast(expr, self.dtype)


def handle(
    dtype: str | None = None, storage_scope: str = "global", *, is_size_var: bool = False
) -> tir.Var:
    """A new variable that points to `dtype`, or to anything."""
    kind = HANDLE if dtype is None else PointerType(PrimType(DataType(dtype)), storage_scope)
    return (tir.SizeVar if is_size_var else tir.Var)("", kind)


class PointerAnnotation:
    """`T.Ptr`, which older scripts write for `T.handle`, also as `T.Ptr[T.int8, "shared"]`."""

    __call__ = staticmethod(handle)

    def __getitem__(self, key: Any) -> tir.Var:
        element, *scope = key if isinstance(key, tuple) else (key,)
        return handle(element.dtype if isinstance(element, ScalarType) else element, *scope)


def as_type(annotation: Any) -> Type:
    """The type that an annotation such as `T.int32` or `T.handle("int8")` stands for."""
    value = annotation() if callable(annotation) else annotation
    if isinstance(value, tir.Var):
        return value.type_annotation
    if not isinstance(value, Type | None):
        raise BadTypeError(f"expected a type such as T.int32, not {type(value).__name__}")
    return value or TupleType([])


def tuple_type(*fields: Any) -> Type:
    return TupleType([as_type(field) for field in fields])


def let(expr: tir.ExprLike, where: Mapping[tir.Var, tir.ExprLike]) -> tir.PrimExpr:
    """`expr`, with each variable of `where` bound to its value."""
    body = tir.convert(expr)
    for var, value in reversed(list(where.items())):
        body = tir.Let(var, tir.convert(value), body)
    return body


def iter_var(v: tir.Var | str, dom: Any, iter_type: str, thread_tag: str = "") -> tir.IterVar:
    if iter_type not in ITER_TYPE_NAMES:
        raise BadValueError(f"an iteration type is one of {ITER_TYPE_NAMES}, not {iter_type!r}")
    return tir.IterVar(dom, v, ITER_TYPE_NAMES.index(iter_type), thread_tag)


def comm_reducer(combiner: Callable[..., Any], identity: Sequence[Any]) -> tir.CommReducer:
    """A reducer of tuples. `combiner` takes the fields of one tuple, then those of the other."""
    neutral = [tir.convert(value) for value in identity]
    names = list(inspect.signature(combiner).parameters)
    if len(names) != 2 * len(neutral):
        raise BadValueError(f"the combiner must take {2 * len(neutral)} values, not {len(names)}")
    operands = [tir.Var(name, e.dtype) for name, e in zip(names, neutral * 2, strict=True)]
    result = combiner(*operands)
    results = result if isinstance(result, tuple | list) else [result]
    return tir.CommReducer(operands[: len(neutral)], operands[len(neutral) :], results, neutral)


def index_map(
    mapping: Callable[..., Any], *, inverse_index_map: Any = None, index_dtype: str = "int64"
) -> tir.IndexMap:
    return tir.IndexMap.from_func(mapping, None, inverse_index_map, index_dtype=index_dtype)


def call_function(callee: GlobalVar, *args: Any) -> tir.PrimExpr:
    """Call another PrimFunc of the module. The call has the type that the callee declares."""
    returned = getattr(callee.struct_info_, "ret", None)
    return tir.Call(DataType(getattr(returned, "dtype", "void")), callee, args)


def address_of(obj: Any) -> tir.PrimExpr:
    """The address of an element, or of a buffer's first element."""
    return builtin.address_of(obj[[0] * len(obj.shape)] if isinstance(obj, tir.Buffer) else obj)


def _with_dtype_keyword(function: Build) -> Build:
    """Accept `dtype=`, which scripts may give to any intrinsic: it is passed on or superfluous."""
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def build(*args: Any, **kwargs: Any) -> tir.PrimExpr:
        if "dtype" in kwargs and "dtype" not in parameters[1:]:
            dtype = kwargs.pop("dtype")
            args = (dtype, *args) if parameters[:1] == ["dtype"] else args
        return function(*args, **kwargs)

    return build


def _functions_of(module: Any) -> dict[str, Build]:
    return {
        name: _with_dtype_keyword(function)
        for name, function in vars(module).items()
        if inspect.isfunction(function)
        and not name.startswith("_")
        and inspect.get_annotations(function).get("return") == "PrimExpr"
    }


INTRINSICS: dict[str, Build] = {
    **tir.intrinsics.INTRINSICS,
    **_functions_of(op),
    **_functions_of(math),
    **_functions_of(builtin),
    "min": _with_dtype_keyword(op.minimum),
    "max": _with_dtype_keyword(op.maximum),
    "address_of": _with_dtype_keyword(address_of),
}
"""Every function of `T` that makes an expression from expressions. None has a side effect."""
