"""Explicit storage: the operators that a memory plan is written in."""

from __future__ import annotations

from typing import Any

from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.expr import Call, DataTypeImm, Expr, ShapeExpr
from treadle.relax.op.definition import Operator, define
from treadle.relax.struct_info import (
    ObjectStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)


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
