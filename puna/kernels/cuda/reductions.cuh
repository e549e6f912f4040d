// Sums and maxima over lanes and over blocks. Every thread that takes part gets the result.
#pragma once
#include "ptx.cuh"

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

// Combining with zero must change nothing.
template <class T, class Combine>
inline T across_block(T value, Combine combine) {
  __shared__ T of_warp[32];
  value = across_lanes(value, combine);
  __syncthreads();  // the last call's readers are done
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : T{}, combine);
}
template <class T>
inline T block_sum(T value) {
  return across_block(value, [](T a, T b) { return a + b; });
}
inline u64 block_max(u64 value) {
  return across_block(value, [](u64 a, u64 b) { return max(a, b); });
}
