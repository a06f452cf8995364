"""Explicit storage: the operators that a memory plan is written in, and views."""

from __future__ import annotations

import math
from typing import Any

from treadle import tir
from treadle.arith import Facts
from treadle.dtype import INT64, VOID
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Call, DataTypeImm, Expr, ExternFunc, PrimValue, ShapeExpr, Tuple
from treadle.relax.op.definition import Operator, define
from treadle.relax.struct_info import (
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.relax.subtyping import DERIVATIONS
from treadle.runtime.builtins import CREATE_VIEW

_INFER_VIEW = "tvm.relax.struct_info.infer_view_sinfo"


def as_shape(shape: Any) -> Expr:
    return shape if isinstance(shape, Expr) else ShapeExpr(shape)


def as_dtype(dtype: Any) -> Expr:
    return dtype if isinstance(dtype, Expr) else DataTypeImm(dtype)


def allocated(shape: Expr, dtype: Expr) -> TensorStructInfo:
    """The struct info of a new tensor, from the operands that describe it."""
    if not isinstance(dtype, DataTypeImm):
        raise BadTypeError(f"`dtype` must be a constant dtype, not a value of {dtype.struct_info}")
    if isinstance(shape, ShapeExpr):
        return TensorStructInfo(shape, dtype.value)
    described = TensorStructInfo(shape, dtype.value)
    return described.replace(
        shape=None if described.extents is None else as_shape(described.extents)
    )


@node("relax.memory.alloc_storage")
class AllocStorage(Operator):
    allocates = True

    def infer(self, size: Expr, device: Expr, scope: Expr, dtype: Expr) -> StructInfo:
        return ObjectStructInfo()


@node("relax.memory.alloc_tensor")
class AllocTensor(Operator):
    allocates = True

    def infer(
        self, storage: Expr, offset: Expr, shape: Expr, dtype: Expr, device: Expr
    ) -> StructInfo:
        return allocated(shape, dtype)


@node()
class Release(Operator):
    """Says that its operand is not used again."""

    is_pure = False

    def infer(self, value: Expr) -> StructInfo:
        return TupleStructInfo([])


@node("relax.memory.kill_storage")
class KillStorage(Release):
    pass


@node("relax.memory.kill_tensor")
class KillTensor(Release):
    pass


def _is_given(operand: Expr) -> bool:
    return operand.struct_info != TupleStructInfo([])


@node("relax.memory.view")
class View(Operator):
    """A tensor that shares bytes of `data`. An empty tuple stands for what does not change."""

    def infer(self, data: TensorStructInfo, shape: Expr, dtype: Expr, offset: Expr) -> StructInfo:
        for name, operand, kind in [
            ("shape", shape, ShapeStructInfo),
            ("dtype", dtype, ObjectStructInfo),
            ("relative_byte_offset", offset, PrimStructInfo),
        ]:
            if _is_given(operand) and not isinstance(operand.struct_info, kind):
                raise BadTypeError(f"`{name}` must have {kind.__name__}, not {operand.struct_info}")
        result = data
        if _is_given(dtype):
            result = data.replace(dtype=dtype.value if isinstance(dtype, DataTypeImm) else VOID)
        if _is_given(shape):
            result = TensorStructInfo(shape, result.dtype, data.vdevice)
        start = offset.struct_info
        if isinstance(start, PrimStructInfo) and start.dtype is not INT64:
            raise BadTypeError(f"`relative_byte_offset` must be int64, not {start.dtype}")
        known = start.value if isinstance(start, PrimStructInfo) else tir.index(0)
        if known is not None and _overruns(data, result, known, result is data):
            raise BadValueError(f"{result} from byte {known} on does not lie within {data}")
        return result


def _overruns(
    data: TensorStructInfo, view: TensorStructInfo, start: tir.PrimExpr, is_same: bool
) -> bool:
    """Whether a view is sure to leave its source. What is not sure is checked when it runs."""
    facts = Facts()
    if facts.prove(start < 0) or (is_same and facts.prove(start > 0)):
        return True
    if data.extents is None or view.extents is None:
        return False
    if not (data.dtype and view.dtype):  # only the numbers of elements can be compared
        units, start = (1, 1), tir.index(0)
        if data.dtype or view.dtype:
            return False
    else:
        units = data.dtype.itemsize, view.dtype.itemsize
    room, size = (
        math.prod(extents, start=tir.index(unit))
        for extents, unit in zip((data.extents, view.extents), units, strict=True)
    )
    return facts.prove(start + size > room)


def as_runtime_call(call: Call) -> Call:
    """A view as a call of the runtime's function, with what it leaves unchanged spelled out."""
    data, shape, dtype, offset = call.args
    info = call.struct_info
    assert isinstance(info, TensorStructInfo)
    rule = FuncStructInfo.opaque_func(derive_func=_INFER_VIEW, purity=True)
    return ExternFunc(CREATE_VIEW, rule)(
        data,
        shape if info.shape is None else info.shape,
        DataTypeImm(info.dtype) if info.dtype else dtype,
        offset if _is_given(offset) else PrimValue(0),
    )


@node("relax.memory.ensure_zero_offset")
class EnsureZeroOffset(Operator):
    """Its operand, or a copy if that is a view which starts inside its storage."""

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data


_view, ensure_zero_offset = define(View), define(EnsureZeroOffset)
DERIVATIONS[_INFER_VIEW] = View().infer_call
_alloc_storage, _alloc_tensor = define(AllocStorage), define(AllocTensor)
kill_storage, kill_tensor = define(KillStorage), define(KillTensor)


def alloc_storage(size: Any, virtual_device_index: Any, storage_scope: Any, dtype: Any) -> Call:
    """Storage of `size`, a shape with one extent, bytes."""
    return _alloc_storage(as_shape(size), virtual_device_index, storage_scope, as_dtype(dtype))


def alloc_tensor(
    storage: Expr, offset: Any, shape: Any, dtype: Any, runtime_device_ind: Any = 0
) -> Call:
    """A tensor that lies in `storage`, from `offset` bytes on."""
    return _alloc_tensor(storage, offset, as_shape(shape), as_dtype(dtype), runtime_device_ind)


def view(
    data: Expr, shape: Any = None, dtype: Any = None, relative_byte_offset: Any = None
) -> Call:
    """Some of the bytes of `data`, with no copy, as a tensor of this shape and dtype."""
    return _view(
        data,
        Tuple([]) if shape is None else as_shape(shape),
        Tuple([]) if dtype is None else as_dtype(dtype),
        Tuple([]) if relative_byte_offset is None else relative_byte_offset,
    )
