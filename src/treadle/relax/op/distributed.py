"""The operators of tensors that are spread over a mesh. Scripts have them under `R.dist`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle import te, tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement
from treadle.relax.expr import Call, Expr
from treadle.relax.op import core
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import require_axes, require_rank, shape_info, tensor
from treadle.relax.op.spreading import is_slice
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.runtime.distributed import collectives
from treadle.te.topi import shapes
from treadle.te.topi.options import require_option

if TYPE_CHECKING:
    from treadle.relax.block_builder import BlockBuilder

__all__ = [
    "annotate_sharding",
    "call_tir_local_view",
    "redistribute",
    "redistribute_replica_to_shard",
]


@node("relax.dist.annotate_sharding")
class AnnotateSharding(Operator):
    """The same tensor, which `PropagateSharding` is to place like this."""

    device_mesh: DeviceMesh
    placement: Placement

    def infer(self, input: TensorStructInfo) -> StructInfo:
        return DTensorStructInfo(input, self.device_mesh, self.placement).tensor_sinfo


@node()
class Placing(Operator):
    """An operator that decides the placement of its result itself."""

    takes_dtensors = True


def _spread(x: StructInfo) -> DTensorStructInfo:
    if not isinstance(x, DTensorStructInfo):
        raise BadTypeError(f"it takes a DTensor, not {x}")
    return x


@node("relax.dist.redistribute")
class Redistribute(Placing):
    """The same tensor in another placement. Every device has all of a plain tensor."""

    device_mesh: DeviceMesh
    placement: Placement

    def infer(self, input: StructInfo) -> StructInfo:
        whole = input if isinstance(input, TensorStructInfo) else _spread(input).tensor_sinfo
        return DTensorStructInfo(whole, self.device_mesh, self.placement)


@node("relax.dist.slice")
class Slice(Redistribute):
    """A redistribution in which each device keeps a part of what it has."""


@node("relax.dist.all_gather")
class AllGather(Redistribute):
    """A redistribution in which each device adds to what it has."""


@node("relax.dist.all_to_all")
class AllToAll(Redistribute):
    """A redistribution in which each device both gives up and gains."""


@node("relax.dist.redistribute_replica_to_shard")
class ReplicaToShard(Placing):
    """Each worker keeps its own equal part of an axis."""

    num_workers: int
    axis: int

    def infer(self, input: StructInfo) -> StructInfo:
        whole = input if isinstance(input, TensorStructInfo) else _spread(input).tensor_sinfo
        require_axes(whole, self.axis)
        if whole.extents is None or self.num_workers < 1:
            raise BadValueError("it needs the extents of its input, and at least one worker")
        axis = shapes.normalize_axis(self.axis, whole.ndim)
        part, _ = self._part(whole.extents[axis])
        if not isinstance(input, DTensorStructInfo):
            return tensor(shapes.replaced(whole.extents, axis, part), whole.dtype, whole)
        if list(input.device_mesh.shape) != [self.num_workers] or input.placement.blocks:
            raise BadValueError(f"it takes a tensor that is `R` on a mesh ({self.num_workers},)")
        return input.replace(placement=f"S[{axis}]")

    def _part(self, extent: tir.PrimExpr) -> tuple[tir.PrimExpr, shapes.Checks]:
        message = f"the extent %d does not divide among {self.num_workers} workers"
        checks = shapes.require(extent % self.num_workers == 0, message, extent)
        return shapes.simplified(extent // self.num_workers), checks

    def expand(self, builder: BlockBuilder, input: Expr) -> Expr:
        worker = emit_worker_id(builder)

        def own_part(x: te.Tensor) -> te.Tensor:
            axis = shapes.normalize_axis(self.axis, len(x.shape))
            part, checks = self._part(x.shape[axis])
            message = f"there is no worker %d among {self.num_workers}"
            return te.tabulate(
                shapes.replaced(x.shape, axis, part),
                lambda i: x(*shapes.replaced(i, axis, worker * part + i[axis])),
                "own_part",
                [*checks, *shapes.require(worker < self.num_workers, message, worker)],
            )

        return builder.call_te(own_part, input)


def emit_worker_id(builder: BlockBuilder) -> tir.Var:
    """A size that holds the position of the worker which runs the function."""
    worker = tir.SizeVar("worker_id", "int64")
    asked = core.call_pure_packed(collectives.WORKER_ID, sinfo_args=ShapeStructInfo())
    builder.match_cast(builder.emit(asked), ShapeStructInfo([worker]))
    return worker


@node("relax.dist.all_reduce")
class AllReduce(Placing):
    """Combines the partial results that the devices along some axes of the mesh hold."""

    op_type: str
    mesh_axes: Sequence[int]

    def infer(self, input: StructInfo) -> StructInfo:
        require_option("op_type", self.op_type, collectives.REDUCTIONS)
        whole = [n for n, axis in enumerate(_spread(input).placement.axes) if axis is None]
        if not set(self.mesh_axes) <= set(whole):
            raise BadValueError(f"it reduces along some of the mesh's axes {whole}")
        return input


@node("relax.dist.reduce_scatter")
class ReduceScatter(AllReduce):
    """An all-reduce of which each device gets only a part."""

    placement: Placement

    def infer(self, input: StructInfo) -> StructInfo:
        source = _spread(super().infer(input))
        result = source.replace(placement=self.placement)
        if not is_slice(source.placement, result.placement):
            raise BadValueError(f"`{self.placement}` is not a part of `{source.placement}`")
        return result


@node("relax.dist.to_tensor")
class ToTensor(Placing):
    """A `DTensor` that every device has whole, as a plain tensor."""

    def infer(self, input: StructInfo) -> StructInfo:
        if _spread(input).placement.blocks:
            raise BadValueError("the tensor is split: redistribute it first")
        return _spread(input).tensor_sinfo


@node("relax.dist.call_tir_local_view")
class CallTIRLocalView(core.DestinationPassing):
    """Calls a kernel that is written for one device's parts of the tensors."""


def call_tir_local_view(gvar: Expr, args: Any, out_sinfo: Any, tir_vars: Any = None) -> Call:
    """As `call_tir`. `out_sinfo` describes the whole outputs."""
    return CallTIRLocalView().apply(gvar, args, out_sinfo, tir_vars)


@node("relax.dist.call_local_view")
class CallLocalView(core.Declared):
    """Applies an operator to one device's parts, and leaves its results for an all-reduce."""

    operator: Operator


@node("relax.dist.window")
class Window(Operator):
    """The box of this shape that starts at `begin`."""

    fusion = OpPatternKind.INJECTIVE

    def infer(self, x: TensorStructInfo, begin: ShapeStructInfo, shape: Expr) -> StructInfo:
        for ndim in begin.ndim, shape_info(shape).ndim:
            require_rank(x, ndim, "x")
        return tensor(shape, x.dtype, x)

    def lower(self, x: te.Tensor, begin: shapes.Shape, shape: shapes.Shape) -> te.Tensor:
        checks, message = [], "a window of %d at %d leaves an axis of %d"
        for start, length, extent in zip(begin, shape, x.shape, strict=True):
            fits = tir.op.all(start >= 0, start + length <= extent)
            checks += shapes.require(fits, message, length, start, extent, given=x.shape)
        return te.tabulate(shape, lambda i: x(*map(tir.op.add, i, begin)), "window", checks)


annotate_sharding = define(AnnotateSharding)
redistribute = define(Redistribute)
redistribute_replica_to_shard = define(ReplicaToShard)
slice = define(Slice)
all_gather = define(AllGather)
all_to_all = define(AllToAll)
all_reduce = define(AllReduce)
reduce_scatter = define(ReduceScatter)
to_tensor = define(ToTensor)
window = define(Window)
define(CallTIRLocalView)
define(CallLocalView)
