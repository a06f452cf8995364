"""All that differs between CUDA C and OpenCL C."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    kind: str
    header: str
    """Defines the integer types `i8` to `u64`."""
    kernel: str
    bounds: str
    """Tells the compiler a block's number of threads."""
    helper: str
    restrict: str
    spaces: Mapping[str, str]
    """The qualifier of a pointer into each kind of memory."""
    indices: Mapping[str, str]
    barrier: str
    long_suffix: str
    float_suffix: str
    """Of the name of a mathematical function on float32."""
    bodies: Mapping[str, str]
    """Of the helpers that cannot be written once for both."""


def _integers(widest: str) -> str:
    names = {8: "char", 16: "short", 32: "int", 64: widest}
    return "\n".join(
        f"typedef {'signed ' * (bits == 8)}{name} i{bits};\ntypedef unsigned {name} u{bits};"
        for bits, name in names.items()
    )


CUDA = Dialect(
    kind="cuda",
    header=_integers("long long"),
    kernel='extern "C" __global__ void',
    bounds="__launch_bounds__({}) ",
    helper="static __device__ __forceinline__",
    restrict="__restrict__",
    spaces={"global": "", "shared": "", "local": ""},
    indices={f"{level}.{x}": f"{level}.{x}" for level in ("blockIdx", "threadIdx") for x in "xyz"},
    barrier="__syncthreads();",
    long_suffix="LL",
    float_suffix="f",
    bodies={
        "float16_value": 'float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(a)); return y;',
        "float16_bits": 'u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(a)); return y;',
        "float16_nearest": 'u16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(a)); return y;',
        "claim": "return atomicCAS(a, 0, b) == 0;",
        "ones": "return __popcll(a);",
        "leading_zeros": "return __clzll((i64)a);",
    },
)

# Without the unions, a compiler may assume that a `half` and a `u16` never share their memory.
_TO_HALF = "union { u16 bits; } y; vstore_half_rte(a, 0, (half*)&y); return y.bits;"

OPENCL = Dialect(
    kind="opencl",
    header=_integers("long"),
    kernel="__kernel void",
    bounds="",
    helper="static inline",
    restrict="restrict",
    spaces={"global": "__global ", "shared": "__local ", "local": ""},
    indices={
        f"{level}.{x}": f"{function}({axis})"
        for level, function in [("blockIdx", "get_group_id"), ("threadIdx", "get_local_id")]
        for axis, x in enumerate("xyz")
    },
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    long_suffix="L",
    float_suffix="",
    bodies={
        "float16_value": "union { u16 bits; } x = {a}; return vload_half(0, (const half*)&x);",
        "float16_bits": _TO_HALF,
        "float16_nearest": _TO_HALF,
        "claim": "return atomic_cmpxchg(a, 0, b) == 0;",
        "ones": "return popcount(a);",
        "leading_zeros": "return clz(a);",
    },
)

DIALECTS = {dialect.kind: dialect for dialect in (CUDA, OPENCL)}
