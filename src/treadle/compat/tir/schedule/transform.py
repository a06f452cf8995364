"""`tvm.tir.schedule.transform`."""

from treadle.schedule.intrinsics import tile_with_tensor_intrin
