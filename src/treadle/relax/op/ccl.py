"""Collectives, in which every worker of a distributed program takes part."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle import tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr, PrimValue, ShapeExpr
from treadle.relax.op.core import call_dps_packed
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import require_axes, tensor
from treadle.relax.op.manipulate import permute_dims, reshape
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.runtime.distributed import collectives
from treadle.te.topi import shapes
from treadle.te.topi.options import require_option

if TYPE_CHECKING:
    from treadle.relax.block_builder import BlockBuilder

__all__ = ["allgather", "allreduce", "broadcast_from_worker0", "scatter_from_worker0"]


def _require_workers(count: int) -> None:
    if count < 1:
        raise BadValueError(f"`num_workers` must be positive, not {count}")


def _call(name: str, result: StructInfo, *args: Expr, in_group: bool = False) -> Call:
    return call_dps_packed(name, [*args, PrimValue(in_group)], result)


def _info(x: Expr) -> TensorStructInfo:
    if not isinstance(x.struct_info, TensorStructInfo):
        raise BadTypeError(
            f"LowerDistIR comes before the lowering of a collective on {x.struct_info}"
        )
    return x.struct_info


@node("relax.ccl.allreduce")
class AllReduce(Operator):
    """Every worker gets the elementwise reduction of all workers' tensors."""

    op_type: str = "sum"
    in_group: bool = True

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_option("op_type", self.op_type, collectives.REDUCTIONS)
        return x

    def expand(self, builder: BlockBuilder, x: Expr) -> Expr:
        kind = ShapeExpr([collectives.REDUCTIONS.index(self.op_type)])
        return _call(collectives.ALLREDUCE, _info(x), x, kind, in_group=self.in_group)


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

    def expand(self, builder: BlockBuilder, x: Expr) -> Expr:
        return _call(collectives.ALLGATHER, self.infer(_info(x)), x, in_group=self.in_group)


@node("relax.ccl.broadcast_from_worker0")
class BroadcastFromWorker0(Operator):
    """Every worker gets the first worker's tensor."""

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x

    def expand(self, builder: BlockBuilder, x: Expr) -> Expr:
        return _call(collectives.BROADCAST, _info(x), x)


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

    def expand(self, builder: BlockBuilder, x: Expr) -> Expr:
        result = self.infer(_info(x))
        assert isinstance(result, TensorStructInfo)
        if axis := shapes.normalize_axis(self.axis, result.ndim):  # each part must be contiguous
            apart = shapes.inserted(result.extents or (), [axis], [tir.index(self.num_workers)])
            order = [axis, *shapes.without(range(len(apart)), [axis])]
            x = builder.emit(permute_dims(builder.emit(reshape(x, ShapeExpr(apart))), order))
        return _call(collectives.SCATTER, result, x)


allreduce = define(AllReduce)
allgather = define(AllGather)
broadcast_from_worker0 = define(BroadcastFromWorker0)
scatter_from_worker0 = define(ScatterFromWorker0)
