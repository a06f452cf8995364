"""Names the collective that each redistribution is."""

from __future__ import annotations

from treadle import tir
from treadle.distributed.placer import Placer, sharding_pass
from treadle.ir.transform import Pass
from treadle.relax.distributed import DTensorStructInfo
from treadle.relax.expr import Call, Expr, Function, Var
from treadle.relax.op import ccl, distributed
from treadle.relax.op.definition import operator_of
from treadle.relax.op.spreading import Placed, is_slice
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import UseDef


def LegalizeRedistribute() -> Pass:
    """A slice of an all-reduce becomes a reduce-scatter. A move to another mesh stays as it is."""
    return sharding_pass("LegalizeRedistribute", _Legalizer)


class _Legalizer(Placer):
    _flow: UseDef | None = None

    def visit_function(self, func: Function) -> Function:
        self._flow = self._flow or UseDef.of(func)
        return super().visit_function(func)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if isinstance(value, Call) and value.op is distributed.Redistribute.op:
            return _named(value)
        return self._scattered(value, var) or value

    def _scattered(self, value: Expr, var: Var) -> Call | None:
        assert self._flow is not None
        operator, info, user = operator_of(value), value.struct_info, self._flow.sole_user(var)
        if not (isinstance(value, Call) and isinstance(info, DTensorStructInfo) and user):
            return None
        if type(operator) is distributed.AllReduce:
            mesh_axes = list(operator.mesh_axes)
        elif isinstance(operator, ccl.AllReduce) and not operator.in_group:
            mesh_axes = list(range(len(info.device_mesh.shape)))
        else:
            return None
        move = operator_of(self._flow.values[user])
        if not isinstance(move, distributed.Redistribute) or move.device_mesh != info.device_mesh:
            return None
        if move.placement == info.placement or not is_slice(info.placement, move.placement):
            return None
        return distributed.reduce_scatter(*value.args, operator.op_type, mesh_axes, move.placement)


def _named(call: Call) -> Expr:
    [source], target = call.args, call.struct_info
    assert isinstance(target, DTensorStructInfo)
    assert isinstance(source.struct_info, TensorStructInfo | DTensorStructInfo)
    mesh, new = target.device_mesh, target.placement
    if source.struct_info == target:
        return source
    if getattr(source.struct_info, "device_mesh", mesh) != mesh:
        return call
    old = Placed.of(source.struct_info, mesh).actual
    assert old is not None
    if not is_slice(old, new):
        move = distributed.all_gather if is_slice(new, old) else distributed.all_to_all
        return move(source, mesh, new)
    if (
        isinstance(source.struct_info, DTensorStructInfo)
        and (axis := even_axis(target)) is not None
    ):
        return distributed.redistribute_replica_to_shard(source, mesh.shape[0], axis)
    return distributed.slice(source, mesh, new)


def even_axis(info: DTensorStructInfo) -> int | None:
    """The axis that a mesh of one axis cuts into equal parts."""
    match info.placement.axes, info.tensor_sinfo.extents:
        case [int(axis)], [*extents] if not info.placement.blocks[axis]:
            extent = extents[axis]
            if isinstance(extent, tir.IntImm) and extent.value % info.device_mesh.shape[0] == 0:
                return axis
    return None
