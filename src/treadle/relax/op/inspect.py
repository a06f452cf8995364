"""Operators that read what describes a tensor, such as `x.ndim`, as primitive values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from treadle import tir
from treadle.dtype import INT32, INT64
from treadle.errors import BadIndexError, BadTypeError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, define
from treadle.relax.struct_info import PrimStructInfo, StructInfo, TensorStructInfo


@node()
class _OfDtype(Operator):
    attribute: ClassVar[str]
    result: ClassVar[str] = "uint8"

    def infer(self, data: TensorStructInfo) -> StructInfo:
        known = int(getattr(data.dtype, self.attribute)) if data.dtype else None
        return PrimStructInfo(self.result, known)


@node("relax.inspect.tensor_dtype_code")
class TensorDtypeCode(_OfDtype):
    attribute = "type_code"


@node("relax.inspect.tensor_dtype_bits")
class TensorDtypeBits(_OfDtype):
    attribute = "bits"


@node("relax.inspect.tensor_dtype_lanes")
class TensorDtypeLanes(_OfDtype):
    attribute = "lanes"
    result = "uint16"


@node("relax.inspect.tensor_ndim")
class TensorNdim(Operator):
    def infer(self, data: TensorStructInfo) -> StructInfo:
        return PrimStructInfo(INT32, None if data.ndim < 0 else data.ndim)


def _known_axis(data: TensorStructInfo, axis: PrimStructInfo) -> int | None:
    if not axis.dtype.is_int:
        raise BadTypeError(f"`axis` must be an integer, but is {axis.dtype}")
    if not isinstance(axis.value, tir.IntImm):
        return None
    if axis.value.value < 0 or axis.value.value >= data.ndim >= 0:
        raise BadIndexError(f"a tensor of {data} has no axis {axis.value.value}")
    return axis.value.value


@node("relax.inspect.tensor_shape_i")
class TensorShapeI(Operator):
    def infer(self, data: TensorStructInfo, axis: PrimStructInfo) -> StructInfo:
        known = _known_axis(data, axis)
        if known is None or data.extents is None:
            return PrimStructInfo(INT64)
        return PrimStructInfo(value=data.extents[known])


@node("relax.inspect.tensor_stride_i")
class TensorStrideI(Operator):
    """In elements. Tensors are dense, so this follows from the shape."""

    def infer(self, data: TensorStructInfo, axis: PrimStructInfo) -> StructInfo:
        known = _known_axis(data, axis)
        if known is None or data.extents is None:
            return PrimStructInfo(INT64)
        return PrimStructInfo(value=math.prod(data.extents[known + 1 :], start=tir.index(1)))


@node("relax.inspect.tensor_byte_offset")
class TensorByteOffset(Operator):
    """Where a view starts in the storage that it shares."""

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return PrimStructInfo("uint64")


@node("relax.inspect.tensor_elem_offset")
class TensorElemOffset(TensorByteOffset):
    pass


tensor_dtype_code, tensor_dtype_bits = define(TensorDtypeCode), define(TensorDtypeBits)
tensor_dtype_lanes, tensor_ndim = define(TensorDtypeLanes), define(TensorNdim)
tensor_shape_i, tensor_stride_i = define(TensorShapeI), define(TensorStrideI)
tensor_byte_offset, tensor_elem_offset = define(TensorByteOffset), define(TensorElemOffset)


@dataclass(frozen=True)
class DtypeOf:
    """What `x.dtype` gives."""

    tensor: Expr

    type_code = property(lambda self: tensor_dtype_code(self.tensor))
    bits = property(lambda self: tensor_dtype_bits(self.tensor))
    lanes = property(lambda self: tensor_dtype_lanes(self.tensor))


@dataclass(frozen=True)
class _ByAxis:
    read: Callable[..., Call]
    tensor: Expr

    def __getitem__(self, axis: Any) -> Call:
        return self.read(self.tensor, axis)

    __iter__ = None  # Python would index it for ever


def extents_of(tensor: Expr) -> _ByAxis:
    return _ByAxis(tensor_shape_i, tensor)


def strides_of(tensor: Expr) -> _ByAxis:
    return _ByAxis(tensor_stride_i, tensor)
