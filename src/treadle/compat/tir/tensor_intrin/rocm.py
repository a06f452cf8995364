"""`tvm.tir.tensor_intrin.rocm`."""

from treadle.schedule.intrinsics import dot_product

from .dot_product_common import SCOPES

AMDGPU_SDOT4_INTRIN = dot_product("sdot4", ("int8", "int8", "int32"), None, 4, SCOPES)
