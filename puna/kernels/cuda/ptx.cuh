// Named wrappers for the PTX that every generation has, with stand-ins where Turing lacks an instruction.
//
// ARCH is the generation whose instructions may be used: 75, 80 or 90. It can be older than the one being
// compiled for. A pair of f16 travels as a u32, so that no toolkit header is needed.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = ~0u;

inline int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that a warp's lanes agree.
inline int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int lesser(int a, int b) { return a < b ? a : b; }
inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Combines the lanes whose ids differ only in the bits from FROM up to, but not including, TO.
template <int FROM = 1, int TO = 32, class T, class Combine>
inline T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = FROM; bit < TO; bit *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}
template <int FROM = 1, int TO = 32, class T>
inline T lane_sum(T value) {
  return across_lanes<FROM, TO>(value, [](T a, T b) { return a + b; });
}
template <int FROM = 1, int TO = 32, class T>
inline T lane_max(T value) {
  return across_lanes<FROM, TO>(value, [](T a, T b) { return max(a, b); });
}

inline u32 warp_max(u32 value) {
#if ARCH >= 80
  return __reduce_max_sync(ALL_LANES, value);
#else
  return lane_max(value);
#endif
}

// Every thread of the block gets the result. A kernel calls this once for each kind of Combine.
template <class Combine>
inline float across_block(float value, Combine combine) {
  __shared__ float of_warp[32];
  value = across_lanes(value, combine);
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0.f, combine);
}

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

// As f16, or as bf16 if BRAIN, which needs sm_80.
template <bool BRAIN = false>
inline u32 pack_halves(float low, float high) {
  u32 pair;
  if constexpr (BRAIN) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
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

inline float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
inline float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
inline float4 four(float a) { return {a, a, a, a}; }
inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Tensor cores: c[16 x 8] += a[16 x k] b[k x 8]. Lane 4g + t holds rows g and g + 8 of a, column g of b,
// and in c the columns 2t and 2t + 1 of row g, then those of row g + 8.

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
