"""The struct info of a tensor that is spread over a mesh of devices."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

from treadle import tir
from treadle.arith import Facts
from treadle.errors import BadValueError
from treadle.ir.module import GlobalInfo
from treadle.ir.node import node
from treadle.ir.type import Structural
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo


@node("relax.distributed.DeviceMesh")
class DeviceMesh(GlobalInfo):
    """Devices, laid out in row-major order on a grid of this shape."""

    shape: Sequence[int]
    device_ids: Sequence[int]
    device_range: tir.Range | None

    def __init__(self, shape: Sequence[int], device_ids: Sequence[int] | tir.Range) -> None:
        if not isinstance(device_ids, tir.Range):
            self._initialise(shape, device_ids, None)
            return
        first, count = device_ids.min, device_ids.extent
        if not (isinstance(first, tir.IntImm) and isinstance(count, tir.IntImm)):
            raise BadValueError(f"a mesh takes a constant range of devices, not {device_ids}")
        self._initialise(shape, range(first.value, first.value + count.value), device_ids)

    def _finish(self) -> None:
        if min(self.shape, default=1) < 1:
            raise BadValueError(f"a mesh has positive extents, not {self.shape}")
        if (size := math.prod(self.shape)) != len(self.device_ids):
            raise BadValueError(
                f"a mesh of shape {self.shape} has {size} devices, not {len(self.device_ids)}"
            )
        if len(set(self.device_ids)) != size:
            raise BadValueError(f"a device has one place in a mesh, unlike in {self.device_ids}")


class PlacementKind(IntEnum):
    SHARDING = 0
    REPLICA = 1


@node("relax.distributed.PlacementSpec")
class PlacementSpec(Structural):
    """What one axis of a mesh does with a tensor: split one of its axes, or copy it whole.

    A split axis is cut between any two positions, or only between its equal `blocks` if it has any.
    """

    axis: int
    kind: PlacementKind
    blocks: int = 0

    def _finish(self) -> None:
        if self.kind is PlacementKind.SHARDING and self.axis < 0:
            raise BadValueError(f"a sharded axis is counted from 0, so cannot be {self.axis}")

    @staticmethod
    def sharding(axis: int, blocks: int = 0) -> PlacementSpec:
        return PlacementSpec(axis, PlacementKind.SHARDING, blocks)

    @staticmethod
    def replica() -> PlacementSpec:
        return PlacementSpec(-1, PlacementKind.REPLICA)

    def __repr__(self) -> str:
        if self.kind is PlacementKind.REPLICA:
            return "R"
        return f"S[{self.axis}]/{self.blocks}" if self.blocks else f"S[{self.axis}]"


_SPEC = re.compile(r"R|S\[(\d{1,9})\](?:/([1-9]\d{0,17}))?")


@node("relax.distributed.Placement")
class Placement(Structural):
    """One spec for each axis of a mesh. As text, `"S[0], R"`."""

    dim_specs: Sequence[PlacementSpec]

    @staticmethod
    def from_text(text: str) -> Placement:
        compact = re.sub(r"\s", "", text)
        if _SPEC.sub("", compact).strip(","):
            raise BadValueError(f"a placement is a list of `R` and `S[axis]`, not {text!r}")
        return Placement(
            [
                PlacementSpec.sharding(int(axis), int(blocks or 0))
                if axis
                else PlacementSpec.replica()
                for axis, blocks in _SPEC.findall(compact)
            ]
        )

    @staticmethod
    def replicated(mesh: DeviceMesh) -> Placement:
        return Placement([PlacementSpec.replica()] * len(mesh.shape))

    @property
    def axes(self) -> list[int | None]:
        """For each axis of the mesh, the axis of the tensor that it splits."""
        return [x.axis if x.kind is PlacementKind.SHARDING else None for x in self.dim_specs]

    def splitting(self, axis: int) -> list[int]:
        """The axes of the mesh that split this axis of the tensor."""
        return [n for n, split in enumerate(self.axes) if split == axis]

    @property
    def blocks(self) -> dict[int, int]:
        """The axes that are split, with the blocks of each."""
        return {x.axis: x.blocks for x in self.dim_specs if x.kind is PlacementKind.SHARDING}

    @classmethod
    def coerce(cls, value: Any) -> Any:
        return cls.from_text(value) if isinstance(value, str) else value

    def __repr__(self) -> str:
        return ", ".join(map(repr, self.dim_specs))


@node("relax.DTensorStructInfo")
class DTensorStructInfo(StructInfo):
    """`tensor_sinfo` describes the whole tensor, not one device's part of it."""

    tensor_sinfo: TensorStructInfo
    device_mesh: DeviceMesh
    placement: Placement

    def _finish(self) -> None:
        specs, ndim = self.placement.dim_specs, self.tensor_sinfo.ndim
        if len(specs) != len(self.device_mesh.shape):
            raise BadValueError(
                f"a placement has one entry for each axis of the mesh {self.device_mesh.shape}, "
                f"but `{self.placement}` has {len(specs)}"
            )
        for spec in specs:
            if spec.kind is PlacementKind.SHARDING and spec.axis >= ndim:
                raise BadValueError(f"a tensor with ndim={ndim} has no axis {spec.axis} to shard")
            if spec.kind is PlacementKind.SHARDING:
                self._check_blocks(spec)

    def _check_blocks(self, spec: PlacementSpec) -> None:
        if spec.blocks != self.placement.blocks[spec.axis]:
            raise BadValueError(f"`{self.placement}` gives axis {spec.axis} two kinds of blocks")
        extents = self.tensor_sinfo.extents
        if spec.blocks and not (extents and Facts().equal(extents[spec.axis] % spec.blocks, 0)):
            raise BadValueError(
                f"axis {spec.axis} of {self.tensor_sinfo} is not known to have {spec.blocks} "
                "equal blocks"
            )


def is_spread(info: StructInfo | None) -> bool:
    """Whether a value is a `DTensor`, or a tuple with one somewhere inside."""
    if type(info) is TupleStructInfo:
        return any(map(is_spread, info.fields))
    return type(info) is DTensorStructInfo


def unspread(info: StructInfo) -> StructInfo:
    """The struct info that a value has as a whole."""
    if isinstance(info, TupleStructInfo):
        return info.map_children(unspread)
    return info.tensor_sinfo if isinstance(info, DTensorStructInfo) else info


def tensors_of(*infos: StructInfo) -> list[TensorStructInfo | DTensorStructInfo]:
    """The tensors of either kind, in order, with tuples flattened."""
    found: list[TensorStructInfo | DTensorStructInfo] = []
    for info in infos:
        if isinstance(info, TupleStructInfo):
            found += tensors_of(*info.fields)
        elif isinstance(info, TensorStructInfo | DTensorStructInfo):
            found.append(info)
    return found


def with_tensors(info: StructInfo, tensors: Iterator[StructInfo]) -> StructInfo:
    """`info` with the next of `tensors` in place of each of its own."""
    if isinstance(info, TupleStructInfo):
        return TupleStructInfo([with_tensors(field, tensors) for field in info.fields])
    return next(tensors) if isinstance(info, TensorStructInfo | DTensorStructInfo) else info
