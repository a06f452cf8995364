"""`tvm.tir.tensor_intrin.arm_cpu`."""

from treadle.schedule.intrinsics import dot_product

from .dot_product_common import (
    DP4A_S8S8S32_INTRIN,
    DP4A_S8U8S32_INTRIN,
    DP4A_U8S8S32_INTRIN,
    DP4A_U8U8U32_INTRIN,
)

ARM_DOT_4x4_i8_NEON_INTRIN = dot_product("dot_4x4_i8i8s32_neon", ("int8", "int8", "int32"), 4, 4)
ARM_DOT_4x4_i8_SDOT_INTRIN = dot_product("dot_4x4_i8i8s32_sdot", ("int8", "int8", "int32"), 4, 4)
