// What Treadle's CUDA C asks of its compiler, for g++. `libcuda.cpp` runs the threads.

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes)

struct Index { unsigned x, y, z; };
enum Scope { BLOCK, WARP };

extern "C" {
extern Index blockIdx, threadIdx;
extern unsigned char pool[];

// Waits for the other threads of the block, or of the warp.
void meet(Scope scope);
// What each lane of the warp has passed. It lasts until this thread calls again.
const unsigned (*exchange(const unsigned (&own)[6]))[6];
unsigned lane_number();
void fault();
}

inline void __syncthreads() { meet(BLOCK); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned long __cvta_generic_to_shared(const void* at) { return (unsigned char*)at - pool; }
inline int atomicCAS(int* at, int expected, int wanted) {
  return __sync_val_compare_and_swap(at, expected, wanted);
}

#define UNARY(name) extern "C" double name(double) noexcept; extern "C" float name##f(float) noexcept;
#define BINARY(name) \
  extern "C" double name(double, double) noexcept; extern "C" float name##f(float, float) noexcept;
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(exp) UNARY(exp10) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor)
UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(nearbyint) UNARY(rint) UNARY(round)
UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc) UNARY(erfc) UNARY(lgamma)
BINARY(atan2) BINARY(copysign) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(hypot)
BINARY(nextafter) BINARY(pow)
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double ldexp(double x, int power) { return __builtin_ldexp(x, power); }
inline float ldexpf(float x, int power) { return __builtin_ldexpf(x, power); }
inline bool isnan(double x) { return x != x; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

// Instructions, as the PTX ISA defines them. Each is named with _ in place of each dot.
namespace ptx {
using u16 = unsigned short;
using u32 = unsigned;

inline float f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline float bf16(u16 bits) { return __builtin_bit_cast(float, (u32)bits << 16); }
inline void cvt_f32_f16(float& y, u16 x) { y = f16(x); }
inline void cvt_rn_f16_f32(u16& y, float x) { y = __builtin_bit_cast(u16, (_Float16)x); }
inline void cvt_rn_f16_f64(u16& y, double x) { y = __builtin_bit_cast(u16, (_Float16)x); }

// Lane 8m + r gives row r of matrix m. Lane l gets elements 2(l % 4) and the next of row l / 4.
template <bool is_transposed>
void ldmatrix(u32& x0, u32& x1, u32& x2, u32& x3, u32 address) {
  if (address % 16) fault();
  const auto rows = exchange({address});
  const u32 group = lane_number() / 4, first = lane_number() % 4 * 2;
  u32* const results[] = {&x0, &x1, &x2, &x3};
  for (u32 m = 0; m < 4; ++m) {
    const auto at = [&](u32 row, u32 column) -> u32 {
      return ((const u16*)(pool + rows[8 * m + row][0]))[column];
    };
    *results[m] = is_transposed ? at(first, group) | at(first + 1, group) << 16
                                : at(group, first) | at(group, first + 1) << 16;
  }
}
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = ldmatrix<true>;

// A's two registers are its upper and its lower eight rows.
template <float (*value)(u16)>
void mma8(float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 b0, float c0, float c1,
          float c2, float c3) {
  const auto held = exchange({a0, a1, b0});
  float sums[] = {c0, c1, c2, c3};
  for (u32 i = 0; i < 4; ++i) {
    const u32 group = lane_number() / 4, column = lane_number() % 4 * 2 + i % 2;
    for (u32 k = 0; k < 8; ++k) {
      const u32 a = held[4 * group + k / 2][i / 2], b = held[4 * column + k / 2][2];
      sums[i] += value(a >> k % 2 * 16) * value(b >> k % 2 * 16);
    }
  }
  d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32 = mma8<f16>;

// A's four registers are its quarters, down first, and B's two are the halves of its depth.
template <float (*value)(u16)>
void mma(float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1,
         float c0, float c1, float c2, float c3) {
  const auto held = exchange({a0, a1, a2, a3, b0, b1});
  float sums[] = {c0, c1, c2, c3};
  for (u32 i = 0; i < 4; ++i) {
    const u32 group = lane_number() / 4, column = lane_number() % 4 * 2 + i % 2;
    for (u32 k = 0; k < 16; ++k) {
      const u32 a = held[4 * group + k % 8 / 2][k / 8 * 2 + i / 2];
      const u32 b = held[4 * column + k % 8 / 2][4 + k / 8];
      sums[i] += value(a >> k % 2 * 16) * value(b >> k % 2 * 16);
    }
  }
  d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<f16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<bf16>;
}  // namespace ptx

// Reads a kernel's arguments as the driver does: each from its own address.
template <class... Parameters>
void unpack(void (*kernel)(Parameters...), void** at) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... given) { kernel(given...); }
  };
  InOrder{kernel, *(Parameters*)*at++...};
}
