// A warp's matmul on the tensor cores: c[16 x 8] += a[16 x k] b[k x 8].
//
// Lane 4g + t holds rows g and g + 8 of a, column g of b, and in c the columns 2t and 2t + 1 of row g, then
// those of row g + 8.
#pragma once
#include "ptx.cuh"

#define MMA_HALVES(instructions)                       \
  asm(instructions                                     \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <bool BRAIN = false>
inline void mma_halves(float* c, uint4 a, u32 b0, u32 b1) {
  if constexpr (BRAIN) {
    MMA_HALVES(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};");
  } else if constexpr (ARCH >= 80) {
    MMA_HALVES(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};");
  } else {
    MMA_HALVES(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};");
  }
}

// Floats rounded to 11 bits, k = 8, from sm_80. Lane 4g + t holds k = t and k = t + 4.
inline void mma_floats(float* c, float4 a, float b0, float b1) {
  const auto rounded = [](float x) { return __float_as_uint(x) + 0x1000; };  // the instruction truncates
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(rounded(a.x)), "r"(rounded(a.y)), "r"(rounded(a.z)), "r"(rounded(a.w)), "r"(rounded(b0)),
        "r"(rounded(b1)));
}

// Unsigned bytes times signed bytes, k = 16.
inline void mma_bytes(int* c, uint2 a, u32 b) {
#if ARCH >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%4}, {%6}, {%0,%1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%2,%3}, {%5}, {%6}, {%2,%3};"
#endif
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(b));
}

// The same with k = 32.
inline void mma_bytes(int* c, uint2 a0, uint2 a1, u32 b0, u32 b1) {
#if ARCH >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0.x), "r"(a0.y), "r"(a1.x), "r"(a1.y), "r"(b0), "r"(b1));
#else
  mma_bytes(c, a0, b0);
  mma_bytes(c, a1, b1);
#endif
}

// Four 8 x 8 matrices of f16 from shared memory; lanes 8i to 8i + 7 point at the rows of the i-th.
template <bool TRANSPOSED = false>
inline uint4 load_matrices(const void* row) {
  uint4 m;
#define LDMATRIX(how)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                           \
               : "r"(shared_address(row))                                             \
               : "memory")
  if constexpr (TRANSPOSED)
    LDMATRIX(".trans");
  else
    LDMATRIX("");
  return m;
}
