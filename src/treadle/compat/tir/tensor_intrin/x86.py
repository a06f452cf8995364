"""`tvm.tir.tensor_intrin.x86`."""

from treadle.schedule.intrinsics import dot_product

VNNI_DOT_16x4_INTRIN = dot_product("dot_16x4_vnni", ("uint8", "int8", "int32"), 16, 4)
AVX512_DOT_16x4_INTRIN = dot_product("dot_16x4_avx512", ("uint8", "int8", "int32"), 16, 4)
