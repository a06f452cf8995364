"""`tvm.relax.distributed`."""

from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement, PlacementSpec

device_mesh = DeviceMesh
