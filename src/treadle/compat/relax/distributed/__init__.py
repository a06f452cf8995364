"""`tvm.relax.distributed`."""

from treadle.distributed.predicates import (
    is_dist_ir_func,
    is_sharding_annotated_func,
    sinfo_compatible_with_dist_ir,
    sinfo_compatible_with_relax,
)
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement, PlacementSpec

device_mesh = DeviceMesh
