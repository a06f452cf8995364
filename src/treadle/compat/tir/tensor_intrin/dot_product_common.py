"""`tvm.tir.tensor_intrin.dot_product_common`."""

from treadle.schedule.intrinsics import dot_product

SCOPES = ("shared", "shared", "local")
DP4A_S8S8S32_INTRIN = dot_product("dp4a_s8s8s32", ("int8", "int8", "int32"), None, 4, SCOPES)
DP4A_U8S8S32_INTRIN = dot_product("dp4a_u8s8s32", ("uint8", "int8", "int32"), None, 4, SCOPES)
DP4A_S8U8S32_INTRIN = dot_product("dp4a_s8u8s32", ("int8", "uint8", "int32"), None, 4, SCOPES)
DP4A_U8U8U32_INTRIN = dot_product("dp4a_u8u8u32", ("uint8", "uint8", "uint32"), None, 4, SCOPES)
