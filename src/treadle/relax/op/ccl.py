"""Collectives, in which every worker of a distributed program takes part."""

from __future__ import annotations

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import require_axes, tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.topi import shapes
from treadle.te.topi.options import require_option

__all__ = ["allgather", "allreduce", "broadcast_from_worker0", "scatter_from_worker0"]


def _require_workers(count: int) -> None:
    if count < 1:
        raise BadValueError(f"`num_workers` must be positive, not {count}")


@node("relax.ccl.allreduce")
class AllReduce(Operator):
    """Every worker gets the elementwise reduction of all workers' tensors."""

    op_type: str = "sum"
    in_group: bool = True

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_option("op_type", self.op_type, ["sum", "prod", "min", "max", "avg"])
        return x


@node("relax.ccl.allgather")
class AllGather(Operator):
    """Every worker gets all workers' tensors, joined along the first axis."""

    num_workers: int
    in_group: bool = True

    def infer(self, x: TensorStructInfo) -> StructInfo:
        _require_workers(self.num_workers)
        require_axes(x, 0)
        if x.extents is None:
            return tensor(x.ndim, x.dtype, x)
        return tensor([x.extents[0] * self.num_workers, *x.extents[1:]], x.dtype, x)


@node("relax.ccl.broadcast_from_worker0")
class BroadcastFromWorker0(Operator):
    """Every worker gets the first worker's tensor."""

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x


@node("relax.ccl.scatter_from_worker0")
class ScatterFromWorker0(Operator):
    """The first worker's tensor is cut into equal parts along `axis`, and each worker gets one."""

    num_workers: int
    axis: int = 0

    def infer(self, x: TensorStructInfo) -> StructInfo:
        _require_workers(self.num_workers)
        require_axes(x, self.axis)
        if x.extents is None:
            return tensor(x.ndim, x.dtype, x)
        axis = shapes.normalize_axis(self.axis, x.ndim)
        whole, message = x.extents[axis], f"%d does not divide among {self.num_workers} workers"
        shapes.require(whole % self.num_workers == 0, f"the extent {message}", whole)
        part = tir.op.div(whole, self.num_workers)
        return tensor(shapes.replaced(x.extents, axis, part), x.dtype, x)


allreduce = define(AllReduce)
allgather = define(AllGather)
broadcast_from_worker0 = define(BroadcastFromWorker0)
scatter_from_worker0 = define(ScatterFromWorker0)
