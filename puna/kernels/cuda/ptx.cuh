// Named wrappers for the PTX that every generation has, with stand-ins where Turing lacks an instruction.
//
// ARCH is the generation whose instructions may be used: 75, 80 or 90. It can be older than the one being
// compiled for. A pair of f16 travels as a u32, so that no toolkit header is needed.
#pragma once
#include "basics.cuh"

// Keeps the compiler from moving the work on these registers past a wait or an asynchronous instruction.
template <int COUNT>
inline void pin(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

// Arithmetic

inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// As f16, or as bf16 if BRAIN.
template <bool BRAIN = false>
inline u32 pack_halves(float low, float high) {
  u32 pair;
  if constexpr (BRAIN && ARCH >= 80) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else if constexpr (BRAIN) {
    const auto rounded = [](float x) {
      const u32 bits = __float_as_uint(x);
      return x == x ? bits + 0x7fff + (bits >> 16 & 1) >> 16 : 0x7fff;
    };
    pair = rounded(low) | rounded(high) << 16;
  } else if constexpr (ARCH >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
  return pair;
}
template <bool BRAIN = false>
inline uint2 pack_halves(float4 v) {
  return {pack_halves<BRAIN>(v.x, v.y), pack_halves<BRAIN>(v.z, v.w)};
}

// __byte_perm without its masking: a selector with its fourth bit set gives its byte's top bit, eight times.
inline u32 permute(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

inline u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The i-th pair of bytes as f16, over a power of two and less `zero`: exactly, by way of the mantissa of
// 1024.
inline u32 raise_bytes(u32 word, int i, float divisor, float zero) {
  const float offset = -1024 / divisor - zero;
  return fma_halves(__byte_perm(0x64, word, i ? 0x0706 : 0x0504), pack_halves(1 / divisor, 1 / divisor),
                    pack_halves(offset, offset));
}

// pair * (the low half of `line`) + (its high half)
inline u32 apply_line(u32 pair, u32 line) {
  asm("{.reg .f16 l, h; .reg .b32 ll, hh; mov.b32 {l, h}, %1; mov.b32 ll, {l, l}; mov.b32 hh, {h, h};"
      "fma.rn.f16x2 %0, %0, ll, hh;}"
      : "+r"(pair)
      : "r"(line));
  return pair;
}

// Unlike fmaxf, this keeps a NaN.
inline float max_or_nan(float a, float b) {
#if ARCH >= 80
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline int sum_signed_bytes(u32 bytes) {
  asm("dp4a.s32.s32 %0, %0, 0x01010101, 0;" : "+r"(bytes));
  return bytes;
}

// Memory

inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Adds without waiting for the old values. Nothing else may add to them in this kernel, or the order would
// vary.
inline void add_in_memory(float* at, float first, float second) {
#if ARCH >= 90
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(first), "f"(second) : "memory");
#else
  atomicAdd(at, first), atomicAdd(at + 1, second);
#endif
}

// Starts copying 16 bytes to shared memory, or zeros if not `valid`. Turing copies at once.
inline void copy_async(void* to, const void* from, bool valid = true) {
#if ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  *(uint4*)to = valid ? __ldcg((const uint4*)from) : uint4{};
#endif
}
inline void commit_copies() {
  if constexpr (ARCH >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int STILL_PENDING>
inline void await_copies() {
  if constexpr (ARCH >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Counts this thread in, after all that it and those it has just synchronized with wrote. True for the last
// of `expected` arrivals, which sees what the others wrote and leaves the counter at zero again.
inline bool arrives_last(u32* counter, int expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return before == expected - 1;
}

// Whether all the others have arrived. Then this thread has too, as the last.
inline bool others_arrived(u32* counter, int expected) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  if (count == expected - 1) *counter = 0;
  return count == expected - 1;
}

// Dependent launch: a kernel starts while its predecessors still run. Until await_predecessor it writes
// nothing to global memory, and reads only what no kernel of this step writes.

inline void release_successor() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
inline void await_predecessor() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}
