"""Operators that instruct the compiler: where a tensor lives, and what must stay at run time."""

from __future__ import annotations

from typing import Any

from treadle.errors import BadValueError
from treadle.ir.module import VDevice
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.memory import allocated, as_dtype, as_shape
from treadle.relax.struct_info import (
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)


@node("relax.builtin.alloc_tensor")
class AllocTensor(Operator):
    allocates = True

    def infer(self, shape: Expr, dtype: Expr, device: Expr, scope: Expr) -> StructInfo:
        return allocated(shape, dtype)


@node()
class Placement(Operator):
    """Its operand, with word of where or when that is computed."""

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data


@node("relax.builtin.stop_lift_params")
class StopLiftParams(Placement):
    """Its operand, which is to be computed at run time even if it depends only on weights."""


@node("relax.hint_on_device")
class HintOnDevice(Placement):
    device_type: int
    index: int
    memory_scope: str


@node("relax.to_vdevice")
class ToVDevice(Placement):
    """A copy of the tensor on another virtual device."""

    dst_vdevice: VDevice

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data.replace(vdevice=self.dst_vdevice)


@node("relax.builtin.write_inputs")
class WriteInputs(Operator):
    """Stores `values` in the first of `inputs`, and gives `results` as they were before.

    No other of `inputs` may share memory with those. Errors call them by their `names`.
    """

    is_pure = False

    def infer(
        self,
        names: TupleStructInfo,
        inputs: TupleStructInfo,
        values: TupleStructInfo,
        results: StructInfo,
    ) -> StructInfo:
        if not len(values.fields) <= len(inputs.fields) == len(names.fields):
            raise BadValueError("each input needs a name, and each value an input")
        return results


@node("relax.builtin.next_count")
class NextCount(Operator):
    """How often this counter has been read since the program was loaded, as an int64 scalar.

    It is pure so that it can stand in a dataflow block. `site` keeps two reads from being merged.
    """

    counter: str
    site: str

    def infer(self) -> StructInfo:
        return TensorStructInfo([], "int64")


@node("relax.builtin.write_rows")
class WriteRows(Operator):
    """`whole`, with `rows` in the place of its rows from `first` on. It is how a loop stacks them.

    No copy is made, so `whole` must come from `alloc_tensor`, and must not be read again.
    """

    def infer(
        self, whole: TensorStructInfo, first: PrimStructInfo, rows: TensorStructInfo
    ) -> StructInfo:
        if whole.ndim < 1 or (whole.ndim, whole.dtype) != (rows.ndim, rows.dtype):
            raise BadValueError("the tensor and its rows need one dtype, and one rank of 1 or more")
        if first.dtype != "int64":
            raise BadValueError(f"the position of a row is an int64, not {first.dtype}")
        return whole


@node("relax.builtin.after_writes")
class AfterWrites(Operator):
    """`result`. It counts as a use of `written`, so the writes in place that give that are kept."""

    def infer(self, written: TensorStructInfo, result: ShapeStructInfo) -> StructInfo:
        return result


after_writes = define(AfterWrites)
write_inputs, write_rows, next_count = define(WriteInputs), define(WriteRows), define(NextCount)
_alloc_tensor, _hint_on_device = define(AllocTensor), define(HintOnDevice)
stop_lift_params, to_vdevice = define(StopLiftParams), define(ToVDevice)


def alloc_tensor(
    shape: Any, dtype: Any, runtime_device_index: Any, storage_scope: Any = "global"
) -> Call:
    """A tensor with storage of its own, and no contents yet."""
    return _alloc_tensor(as_shape(shape), as_dtype(dtype), runtime_device_index, storage_scope)


def hint_on_device(data: Expr, dst_vdevice: Any, memory_scope: str = "global") -> Call:
    """Its operand, which is to be computed on this device."""
    return _hint_on_device(data, dst_vdevice.dlpack_device_type(), dst_vdevice.index, memory_scope)
