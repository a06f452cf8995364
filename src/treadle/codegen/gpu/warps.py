"""The helper behind `WARP_PRODUCT`: tensor cores, or its plain meaning where there are none."""

from __future__ import annotations

from string import Template

from treadle.codegen.gpu.prelude import Prelude
from treadle.lowering.gpu.intrinsics import WarpTile
from treadle.target.gpu import AMPERE, capability

_PLAIN = """for (i32 at = 0; at < $rows * $columns / 32; ++at) {
    const i32 i = at / ($columns / 2), j = at / 4 % ($columns / 8), e = at % 4;
    const i32 row = 16 * i + 8 * (e / 2) + lane / 4, column = 8 * j + 2 * (lane % 4) + e % 2;
    for (i32 k = 0; k < 16; ++k) sums[at] += $value(a[row * a_stride + k]) * $value(b[$b_index]);
  }"""

# `ldmatrix.x4` loads four matrices of 8×8, and lanes 8q to 8q + 7 give the rows of the qth.
# For `a` they are the four quarters of 16×16, down first. For `b` they are both halves of the depth
# of one tile of 8 columns, and then of the next.
_ON_TENSOR_CORES = """u32 x[$rows / 16][4], y[4];
  #pragma unroll
  for (i32 i = 0; i < $rows / 16; ++i)
    $load_a(x[i], a + (16 * i + lane % 16) * a_stride + lane / 16 * 8);
  #pragma unroll
  for (i32 j = 0; j < $columns / 16; ++j) {
    $load_b(y, b + $b_row);
    #pragma unroll
    for (i32 i = 0; i < $rows / 16; ++i) {
      $multiply(sums + (i * ($columns / 8) + 2 * j) * 4, x[i], y);
      $multiply(sums + (i * ($columns / 8) + 2 * j + 1) * 4, x[i], y + 2);
    }
  }"""

_LOAD = """asm volatile("ldmatrix.sync.aligned.m8n8.x4$how.shared.b16 {%0, %1, %2, %3}, [%4];"
    : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
    : "r"((u32)__cvta_generic_to_shared(row)) : "memory");"""

_MULTIPLY = """asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.$type.$type.f32 "
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));"""

# Turing takes half of that depth at a time, from the same registers.
_MULTIPLY_BY_HALVES = """#pragma unroll
  for (i32 k = 0; k < 2; ++k)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.$type.$type.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));"""


def warp_product(prelude: Prelude, tile: WarpTile) -> str:
    dtype, rows, columns, is_transposed = tile

    def load(how: str) -> str:
        body = Template(_LOAD).substitute(how=how)
        name = f"load_matrices{how.replace('.', '_')}"
        return prelude.function(name, "void", "u32* x, const u16* row", body)

    is_turing = bool(prelude.arch) and capability(prelude.arch) < AMPERE
    if prelude.dialect.kind == "cuda" and (dtype == "float16" or not is_turing):
        short = "f16" if dtype == "float16" else "bf16"
        multiply = Template(_MULTIPLY_BY_HALVES if is_turing else _MULTIPLY).substitute(type=short)
        operands = "float* c, const u32* a, const u32* b"
        body = Template(_ON_TENSOR_CORES).safe_substitute(
            load_a=load(""),
            load_b=load("" if is_transposed else ".trans"),
            multiply=prelude.function(f"multiply_{short}", "void", operands, multiply),
            b_row="(16 * j + lane / 16 * 8 + lane % 8) * b_stride + lane / 8 % 2 * 8"
            if is_transposed
            else "lane % 16 * b_stride + 16 * j + lane / 16 * 8",
        )
    else:
        body = Template(_PLAIN).safe_substitute(
            value=prelude.value_of(dtype),
            b_index="column * b_stride + k" if is_transposed else "k * b_stride + column",
        )
    operand = f"{prelude.dialect.spaces['shared']}const u16*"
    return prelude.function(
        f"warp_product_{dtype}_{rows}x{columns}{'t' * is_transposed}",
        "void",
        f"float* sums, i32 lane, {operand} a, i32 a_stride, {operand} b, i32 b_stride",
        Template(body).substitute(rows=rows, columns=columns),
    )
