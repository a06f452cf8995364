"""`tvm.tir.tensor_intrin.hexagon`."""

from treadle.schedule.intrinsics import dot_product

VRMPY_u8u8i32_INTRIN = dot_product("dot_32x4_u8u8i32_vrmpy", ("uint8", "uint8", "int32"), 32, 4)
VRMPY_u8i8i32_INTRIN = dot_product("dot_32x4_u8i8i32_vrmpy", ("uint8", "int8", "int32"), 32, 4)
VDMPY_i16i16i32_INTRIN = dot_product(
    "dot_product_32x2_i16i16i32_vdmpy", ("int16", "int16", "int32"), 32, 2
)
