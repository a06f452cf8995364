"""The struct info of a tensor that is spread over a mesh of devices."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.module import GlobalInfo
from treadle.ir.node import node
from treadle.ir.type import Structural
from treadle.relax.struct_info import StructInfo, TensorStructInfo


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
    """What one axis of a mesh does with a tensor: split one of its axes, or copy it whole."""

    axis: int
    kind: PlacementKind

    def _finish(self) -> None:
        if self.kind is PlacementKind.SHARDING and self.axis < 0:
            raise BadValueError(f"a sharded axis is counted from 0, so cannot be {self.axis}")

    @staticmethod
    def sharding(axis: int) -> PlacementSpec:
        return PlacementSpec(axis, PlacementKind.SHARDING)

    @staticmethod
    def replica() -> PlacementSpec:
        return PlacementSpec(-1, PlacementKind.REPLICA)

    def __repr__(self) -> str:
        return f"S[{self.axis}]" if self.kind is PlacementKind.SHARDING else "R"


_SPEC = re.compile(r"R|S\[(\d+)\]")


@node("relax.distributed.Placement")
class Placement(Structural):
    """One spec for each axis of a mesh. As text, `"S[0], R"`."""

    dim_specs: Sequence[PlacementSpec]

    @staticmethod
    def from_text(text: str) -> Placement:
        compact = re.sub(r"\s", "", text)
        if _SPEC.sub("", compact).strip(","):
            raise BadValueError(f"a placement is a list of `R` and `S[axis]`, not {text!r}")
        axes = _SPEC.findall(compact)
        return Placement(
            [PlacementSpec.sharding(int(a)) if a else PlacementSpec.replica() for a in axes]
        )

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
