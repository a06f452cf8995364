"""Storage and kernel calls as TVM's virtual machine spells them."""

from __future__ import annotations

from typing import Any

from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op import memory
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.memory import as_dtype, as_shape
from treadle.relax.struct_info import ObjectStructInfo, StructInfo, TupleStructInfo


@node("relax.vm.alloc_storage")
class AllocStorage(Operator):
    allocates = True

    def infer(self, size: Expr, device: Expr, dtype: Expr, scope: Expr) -> StructInfo:
        return ObjectStructInfo()


@node("relax.vm.alloc_tensor")
class AllocTensor(memory.AllocTensor):
    pass


@node("relax.vm.kill_object")
class KillObject(memory.Release):
    pass


@node("relax.vm.call_tir_dyn")
class CallTIRDyn(Operator):
    """Calls a kernel on a tuple of tensors, outputs too, that ends with a shape of its sizes."""

    is_pure = False

    def infer(self, func: Expr, args: TupleStructInfo) -> StructInfo:
        return TupleStructInfo([])


_alloc_storage, _alloc_tensor = define(AllocStorage), define(AllocTensor)
kill_object, call_tir_dyn = define(KillObject), define(CallTIRDyn)


def alloc_storage(
    shape: Any, runtime_device_index: Any, dtype: Any, storage_scope: Any = "global"
) -> Call:
    return _alloc_storage(as_shape(shape), runtime_device_index, as_dtype(dtype), storage_scope)


def alloc_tensor(
    storage: Expr, offset: Any, shape: Any, dtype: Any, runtime_device_ind: Any = 0
) -> Call:
    return _alloc_tensor(storage, offset, as_shape(shape), as_dtype(dtype), runtime_device_ind)
