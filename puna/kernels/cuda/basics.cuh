// Integer types, a thread's place, and plain arithmetic.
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
inline u32 bit_field(u32 word, u32 index, int width) { return word >> index * width & (1 << width) - 1; }
inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
inline float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
inline float4 four(float a) { return {a, a, a, a}; }
inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Integers that are in the order of the floats, with one zero and not two.
inline u32 to_ordered(float x) {
  const u32 bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
inline float from_ordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }
