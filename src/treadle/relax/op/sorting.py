"""Operators that rest on order. Equal elements keep theirs, and NaN is the greatest value."""

from __future__ import annotations

from typing import Any

from treadle import te
from treadle.dtype import INT32, INT64, DataType
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import extents, require_axes, require_rank, tensor
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi import shapes, sorting
from treadle.te.topi.options import require_option


@node("relax.sort")
class Sort(Operator):
    """The elements along an axis, in order."""

    axis: int = -1
    descending: bool = False

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_axes(x, self.axis)
        return x

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.sort(x, self.axis, not self.descending)

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        order = x.argsort(self.axis, self.descending, INT64)
        return g.routed_back(x, lambda data: data.gather_elements(order, self.axis))


@node("relax.argsort")
class Argsort(Operator):
    """The position that each element of the sorted axis came from."""

    axis: int = -1
    descending: bool = False
    dtype: DataType = INT32

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_axes(data, self.axis)
        return data.replace(dtype=self.dtype)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.argsort(data, None, self.axis, not self.descending, self.dtype)


@node("relax.topk")
class TopK(Operator):
    """The `k` largest or smallest elements of an axis in order, their positions, or both.

    A `k` below 1, or above a constant extent, takes them all.
    """

    k: int = 1
    axis: int = -1
    ret_type: str = "both"
    largest: bool = True
    dtype: DataType = INT32

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_option("ret_type", self.ret_type, sorting.TOPK_RESULTS)
        require_axes(data, self.axis)
        if (shape := extents(data)) is None:
            values = tensor(data.ndim, data.dtype, data)
        else:
            count, _ = sorting.top_count(shape[self.axis], self.k)
            values = tensor(shapes.replaced(shape, self.axis % data.ndim, count), data.dtype, data)
        results = {"values": values, "indices": values.replace(dtype=self.dtype)}
        return results.get(self.ret_type, TupleStructInfo(list(results.values())))

    def lower(self, data: te.Tensor) -> Any:
        return topi.topk(data, self.k, self.axis, self.ret_type, not self.largest, self.dtype)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        if self.ret_type == "both":
            g, order = g.fields[0], y.fields[1]
        else:
            order = call(self.replace(ret_type="indices", dtype=INT64), data)
        return g.routed_back(data, lambda x: x.gather_elements(order, self.axis))


@node("relax.bucketize")
class Bucketize(Operator):
    """How many of the sorted `boundaries` lie below each element, or with `right` not above it."""

    out_int32: bool = False
    right: bool = False

    @property
    def dtype(self) -> DataType:
        return INT32 if self.out_int32 else INT64

    def infer(self, input_tensor: TensorStructInfo, boundaries: TensorStructInfo) -> StructInfo:
        require_rank(boundaries, 1, "boundaries")
        return input_tensor.replace(dtype=self.dtype)

    def lower(self, input_tensor: te.Tensor, boundaries: te.Tensor) -> te.Tensor:
        return topi.searchsorted(boundaries, input_tensor, self.right, self.dtype)


sort = define(Sort)
argsort = define(Argsort)
topk = define(TopK)
bucketize = define(Bucketize)
