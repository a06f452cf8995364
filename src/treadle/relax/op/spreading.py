"""How one call runs on a mesh: each axis of the mesh splits one of the call's factors, or none.

That choice settles where every operand must lie and where every result will. Struct-info inference,
propagation and lowering all make it here, so they agree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.errors import BadTypeError
from treadle.relax.distributed import (
    DeviceMesh,
    DTensorStructInfo,
    Placement,
    PlacementSpec,
    is_spread,
    tensors_of,
    unspread,
    with_tensors,
)
from treadle.relax.expr import Call, Var
from treadle.relax.op.definition import Operator
from treadle.relax.op.factors import Factor, common_divisor, operator_factors
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.topi import shapes

_LONG = 128
"""What a symbolic extent counts as, in a cost."""


@dataclass(frozen=True)
class Placed:
    """A tensor, where it is, and where it would best be. None is anywhere, at no cost."""

    whole: TensorStructInfo
    actual: Placement | None = None
    wished: Placement | None = None

    @classmethod
    def of(cls, info: TensorStructInfo | DTensorStructInfo, mesh: DeviceMesh) -> Placed:
        """Every device has all of a plain tensor."""
        if isinstance(info, TensorStructInfo):
            return cls(info, Placement.replicated(mesh))
        return cls(info.tensor_sinfo, info.placement)


@dataclass(frozen=True)
class Plan:
    factors: Sequence[Factor | None]
    """What each axis of the mesh splits."""
    operands: Sequence[Placement]
    results: Sequence[Placement]

    @property
    def reductions(self) -> dict[int, str]:
        """The axes of the mesh along which the results are partial, and how they combine."""
        return {n: f.reduction for n, f in enumerate(self.factors) if f and f.reduction}


def cheapest_plan(
    mesh: DeviceMesh,
    factors: Sequence[Factor],
    operands: Sequence[Placed],
    results: Sequence[Placed],
) -> Plan:
    """One that takes the operands where they are, or else the one that communicates least."""
    tensors = [*operands, *results]

    def merit(plan: Plan) -> tuple[bool, float, int]:
        before = zip(operands, plan.operands, strict=True)
        moved = sum(traffic(mesh, x.whole, x.actual or new, new) for x, new in before)
        later = 0.0
        for x, new in zip(results, plan.results, strict=True):
            summing = math.prod(mesh.shape[axis] for axis in plan.reductions)
            later += 2 * (1 - 1 / summing) * whole_bytes(x.whole) * _share(mesh, new)
            later += traffic(mesh, x.whole, new, x.wished or new)
        pairs = zip(tensors, [*plan.operands, *plan.results], strict=True)
        return moved > 0, moved + later, sum(x.wished not in (None, new) for x, new in pairs)

    options = [[*_in_use(factors, tensors, axis), None] for axis in range(len(mesh.shape))]
    plans = (_plan(mesh, chosen, operands, results) for chosen in itertools.product(*options))
    return min(filter(None, plans), key=merit)


def _placed_axes(
    factor: Factor, tensors: Sequence[Placed]
) -> Iterator[tuple[Placed, int, Placement]]:
    """Each tensor that has the factor, its axis, and a placement: the actual ones come first."""
    having = [(x, axis) for x, axis in zip(tensors, factor.axes, strict=True) if axis is not None]
    yield from ((x, axis, x.actual) for x, axis in having if x.actual)
    yield from ((x, axis, x.wished) for x, axis in having if x.wished)


def _in_use(factors: Sequence[Factor], tensors: Sequence[Placed], mesh_axis: int) -> list[Factor]:
    return [
        factor
        for factor in factors
        if any(p.axes[mesh_axis] == axis for _, axis, p in _placed_axes(factor, tensors))
    ]


def _plan(
    mesh: DeviceMesh,
    chosen: Sequence[Factor | None],
    operands: Sequence[Placed],
    results: Sequence[Placed],
) -> Plan | None:
    tensors = [*operands, *results]
    specs = [[PlacementSpec.replica()] * len(chosen) for _ in tensors]
    for factor in filter(None, dict.fromkeys(chosen)):
        mesh_axes = [n for n, other in enumerate(chosen) if other is factor]
        parts = math.prod(mesh.shape[n] for n in mesh_axes)
        in_use = (
            _block_count(_extent(x, axis), placement.blocks[axis], parts)
            for x, axis, placement in _placed_axes(factor, tensors)
            if placement.splitting(axis) == mesh_axes
        )
        fitting = (n for n in in_use if shapes.equal(common_divisor(n, factor.size), n))
        count = next((n for n in [*fitting, factor.size] if has_enough(n, parts)), None)
        if count is None:
            return None
        for row, x, axis in zip(specs, tensors, factor.axes, strict=True):
            for n in mesh_axes if axis is not None else ():
                assert axis is not None
                row[n] = split(axis, _extent(x, axis), count, parts)
    placements = list(map(Placement, specs))
    return Plan(chosen, placements[: len(operands)], placements[len(operands) :])


def _extent(tensor: Placed, axis: int) -> tir.PrimExpr:
    assert tensor.whole.extents is not None
    return tensor.whole.extents[axis]


def has_enough(count: tir.PrimExpr, parts: int) -> bool:
    """Whether so many pieces of work may leave no device idle."""
    return not isinstance(count, tir.IntImm) or count.value >= parts


def split(axis: int, extent: tir.PrimExpr, count: tir.PrimExpr, parts: int) -> PlacementSpec:
    """The spec that shares out `count` blocks. It names them only if that moves a cut."""
    if not isinstance(count, tir.IntImm) or count.value % parts == 0 or shapes.equal(count, extent):
        return PlacementSpec.sharding(axis)
    return PlacementSpec.sharding(axis, count.value)


def _block_count(extent: tir.PrimExpr, blocks: int, parts: int) -> tir.PrimExpr:
    """The inverse of `split`, with as few blocks as give the same cuts."""
    if blocks:
        return tir.index(blocks)
    return tir.index(parts) if shapes.equal(extent % parts, shapes.ZERO) else extent


def is_slice(source: Placement, target: Placement) -> bool:
    """Whether each device has all that `target` gives it."""
    return all(
        target.splitting(axis)[: len(own := source.splitting(axis))] == own
        and target.blocks[axis] == blocks
        for axis, blocks in source.blocks.items()
    )


def traffic(
    mesh: DeviceMesh, whole: TensorStructInfo, source: Placement, target: Placement
) -> float:
    """About how many bytes a device receives in a redistribution."""
    if is_slice(source, target):
        return 0
    present = math.prod(
        size ** -len({a, b} - {None})
        for size, a, b in zip(mesh.shape, source.axes, target.axes, strict=True)
    )
    return max(1.0, whole_bytes(whole) * (_share(mesh, target) - float(present)))


def _share(mesh: DeviceMesh, placement: Placement) -> float:
    pairs = zip(mesh.shape, placement.axes, strict=True)
    return 1 / math.prod(size for size, axis in pairs if axis is not None)


def whole_bytes(whole: TensorStructInfo) -> int:
    extents = [n.value if isinstance(n, tir.IntImm) else _LONG for n in whole.extents or ()]
    return math.prod(extents) * (whole.dtype.itemsize if whole.dtype else 1)


def mesh_of(*infos: StructInfo) -> DeviceMesh:
    """The one mesh that the `DTensor`s among these lie on."""
    first, *others = (x.device_mesh for x in tensors_of(*infos) if isinstance(x, DTensorStructInfo))
    if other := next((mesh for mesh in others if mesh != first), None):
        raise BadTypeError(
            f"the tensors of one call lie on one mesh, but these are on the devices "
            f"{first.device_ids} and {other.device_ids}: redistribute some first"
        )
    return first


def operator_plan(call: Call, result: StructInfo) -> Plan:
    """That of an operator on `DTensor`s, whose result as a whole has this struct info."""
    infos = [arg.struct_info for arg in call.args]
    mesh = mesh_of(*infos)
    operands = [Placed.of(x, mesh) for x in tensors_of(*infos)]
    results = [Placed(Placed.of(x, mesh).whole) for x in tensors_of(result)]
    return cheapest_plan(mesh, operator_factors(call, result), operands, results)


def infer_spread(operator: Operator, call: Call) -> StructInfo:
    """The struct info of an operator's result, where an operand is a `DTensor`."""
    args = [Var("x", unspread(x.struct_info)) if is_spread(x.struct_info) else x for x in call.args]
    result = operator.infer_call(Call(call.op, args, call.attrs, call.sinfo_args))
    mesh = mesh_of(*(arg.struct_info for arg in call.args))
    return spread(result, mesh, operator_plan(call, result).results)


def spread(info: StructInfo, mesh: DeviceMesh, placements: Sequence[Placement]) -> StructInfo:
    """`info` with each of its tensors in one of these placements."""
    pairs = zip(tensors_of(info), placements, strict=True)
    return with_tensors(
        info, (DTensorStructInfo(Placed.of(x, mesh).whole, mesh, p) for x, p in pairs)
    )
